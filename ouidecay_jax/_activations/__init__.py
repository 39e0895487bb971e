"""From a forward pass to each layer's OUI."""
