"""Every use of a private or unstable name of JAX or Flax. `tests/test_compat.py` covers each.

Flax is not imported here, because the core of the library must load without it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax

_unique_hashes = itertools.count()


def uses_argument(traced: jax.stages.Traced) -> bool:
    """Whether any operation of a traced function reads a leaf of its arguments."""
    jaxpr = traced.jaxpr
    # Tracers that the function closes over precede its arguments.
    first_argument = len(jaxpr.invars) - len(jax.tree.leaves(traced.args_info))
    arguments = set(map(id, jaxpr.invars[first_argument:]))
    return any(id(operand) in arguments for equation in jaxpr.eqns for operand in equation.invars)


class _UniqueHash:
    def __hash__(self) -> int:
        return next(_unique_hashes)


def disable_linen_trace_cache(module: Any) -> None:
    """Makes `nn.jit` retrace below a bound Linen module: its cache key hashes the scope's flags."""
    flags = module.scope.flags
    module.scope.flags = type(flags)({**flags, "ouidecay_uncached": _UniqueHash()})


def make_unique_collection_name() -> str:
    """A new collection name. `nn.jit`'s cache key also hashes the mutable collections."""
    return f"ouidecay_uncached_{next(_unique_hashes)}"


def patch_nnx_module(module: Any, subclass: type, **attributes: Any) -> Callable[[], None]:
    """Gives an NNX module another class and more attributes. Returns a function that undoes it."""
    original_class, original_nodes = type(module), vars(module).get("_pytree__nodes")
    object.__setattr__(module, "__class__", subclass)  # type: ignore[arg-type]
    for name, value in attributes.items():
        setattr(module, name, value)

    def restore() -> None:
        object.__setattr__(module, "__class__", original_class)  # type: ignore[arg-type]
        for name in attributes:
            vars(module).pop(name, None)
        # NNX lists a module's data attributes here, and compares the list as part of its graphdef.
        if original_nodes is not None:
            vars(module)["_pytree__nodes"] = original_nodes

    return restore
