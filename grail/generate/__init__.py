"""Inference engines, and the one scheduler of groups above them. Private."""
