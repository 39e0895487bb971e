"""What the decay is doing, read from an optimizer's state."""
