"""What each role needs of a device's memory, worked out before it loads a model."""
