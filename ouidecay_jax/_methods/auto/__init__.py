"""Automatic decay: held-out feedback, within limits on each layer's norm."""
