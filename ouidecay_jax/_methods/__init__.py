"""One module for each decay method: its signal and its controller."""
