"""Reading, splitting and augmenting examples."""
