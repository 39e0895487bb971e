"""Layer-wise adaptive weight decay for optax and Flax."""

import lazy_loader

# The names of `__init__.pyi` load on first use, so that `ouidecay --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
