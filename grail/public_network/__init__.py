"""Readers of the public grail network's files: checkpoints, deltas and v5 submissions."""
