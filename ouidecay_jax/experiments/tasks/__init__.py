"""Tasks, each with its data, preprocessing, model and loss, and the presets of `--recipe`."""
