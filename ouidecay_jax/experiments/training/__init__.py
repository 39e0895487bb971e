"""One run: its step, epochs, checkpoints and directory."""
