"""What any process needs: threads, child processes, signals and files."""
