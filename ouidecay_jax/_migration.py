"""Opens optimizer states that an earlier release stored."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ouidecay_jax._methods.auto.state import ControllerState
from ouidecay_jax._state import DecayState
from ouidecay_jax._tree import format_key


def migrate_state(
    stored: Any, tx: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """Converts a stored optimizer state of any released format to the current one.

    Automatic decay's format 1 needs it, and so does a state with a layer that the default mask no
    longer selects. Other states pass through unchanged.

    Args:
        stored: the optimizer's state as restored without a template, such as a part of what
            `flax.serialization.msgpack_restore` or Orbax's `restore(path)` returns.
        tx: the optimizer, with all its wrappers.
        params: the parameters, as `tx.init` takes them.

    Returns:
        The stored values, in the structure of `tx.init(params)`.

    Raises:
        ValueError: if `stored` is not the state of such an optimizer for such parameters.

    Examples:
        >>> import ouidecay_jax as od
        >>> from flax import serialization
        >>> tx, params = od.auto_adamw(0.1, total_steps=50), {"kernel": jnp.ones((2, 2))}
        >>> stored = serialization.msgpack_restore(serialization.to_bytes(tx.init(params)))
        >>> od.metrics(od.migrate_state(stored, tx, params))["ouidecay/step"]
        0
    """
    template = tx.init(params)
    values = {_format_keys(keys): leaf for keys, leaf in jax.tree.leaves_with_path(stored)}
    for prefix, state in _list_states(template, DecayState):
        _drop_undecayed_layers(values, prefix, state, stored)
    # Format 1 has no `controller`. With the initial one, the next step takes the reference norms.
    for prefix, state in _list_states(template, ControllerState):
        initial = {f"{prefix}{field}": value for field, value in state._asdict().items()}
        if values.keys().isdisjoint(initial):
            values |= {path: jax.tree.leaves(value)[0] for path, value in initial.items()}

    def restore_leaf(keys: tuple[Any, ...], expected: jax.Array) -> jax.Array:
        path = _format_keys(keys)
        if path not in values:
            raise ValueError(
                f"`stored` has no entry {path!r}. Pass the optimizer's state alone, not the whole "
                "checkpoint, and build `tx` as it was built for that run."
            )
        actual = values.pop(path)
        if np.shape(actual) != np.shape(expected):
            raise ValueError(
                f"`stored` has shape {np.shape(actual)} at {path!r}, where `tx.init(params)` has "
                f"{np.shape(expected)}. Use that run's `params`, `mask` and `stacks`."
            )
        return jnp.asarray(actual)

    state = jax.tree.map_with_path(restore_leaf, template)
    if values:
        raise ValueError(
            f"`stored` has the entry {min(values)!r}, which `tx.init(params)` lacks. Build `tx` as "
            "it was built for that run."
        )
    return state


def _format_keys(keys: tuple[Any, ...]) -> str:
    # Checkpointers keep or drop the `value` of a box around a parameter.
    return "/".join(map(format_key, keys)).removesuffix("/value")


def _list_states(tree: Any, state_type: type) -> list[tuple[str, Any]]:
    """Each node of `state_type`, with the prefix of its fields' paths."""
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, state_type))
    return [
        ("".join(f"{format_key(key)}/" for key in keys), node)
        for keys, node in nodes
        if isinstance(node, state_type)
    ]


def _drop_undecayed_layers(
    values: dict[str, Any], prefix: str, state: DecayState, stored: Any
) -> None:
    """Keeps the vectors' entries for `state.layers`, as 0.1.0 also decayed some wrapped biases."""
    paths = (
        _format_keys(keys) for keys, _ in jax.tree.leaves_with_path(stored, lambda x: x is None)
    )
    layers_prefix = f"{prefix}layers/"
    names = sorted(p.removeprefix(layers_prefix) for p in paths if p.startswith(layers_prefix))
    if set(state.layers) < set(names):
        indices = np.flatnonzero([name in state.layers for name in names])
        for field in ("window_sum", "signal", "multiplier", "watched"):
            values[prefix + field] = values[prefix + field][..., indices]
