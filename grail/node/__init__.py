"""What every role runs inside: its connections, start-up checks and supervision. Private."""
