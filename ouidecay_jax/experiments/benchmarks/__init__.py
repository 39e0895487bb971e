"""`ouidecay bench`: what adaptive decay adds to a training step."""
