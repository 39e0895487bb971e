"""Finds the decay's state inside any wrappers."""

from typing import Any

import jax
import numpy as np

from ouidecay_jax._methods.auto.state import AutoDecayState
from ouidecay_jax._state import DecayState
from ouidecay_jax._tree import natural_sort_key


def find_decay_states(opt_state: Any) -> list[DecayState]:
    if not (states := _find_states(opt_state, DecayState)):
        raise ValueError(
            "This holds no state of a layer-wise decay. Pass the state that `tx.update` returned, "
            "a `TrainState` or an `nnx.Optimizer`. Restore a checkpoint onto `tx.init(params)`."
        )
    return states


def fetch_states(opt_state: Any) -> tuple[list[DecayState], list[AutoDecayState]]:
    """One replica of each state on the host. The first list includes automatic decay's."""
    states = (find_decay_states(opt_state), _find_states(opt_state, AutoDecayState))
    decay_states, auto_states = jax.device_get(states)
    return (
        [_select_replica(state, state.steps_done.ndim) for state in decay_states],
        [_select_replica(state, state.level.ndim) for state in auto_states],
    )


def list_layers(states: list[DecayState]) -> list[tuple[str, int, DecayState]]:
    """Each layer's name, index and state, in the natural order of the names."""
    layers: dict[str, tuple[str, int, DecayState]] = {}
    for state in states:
        for index, name in enumerate(sorted(state.layers)):
            if name in layers:
                raise ValueError(f"Two decays act on {name!r}. Pass the state of one of them.")
            layers[name] = (name, index, state)
    return [layers[name] for name in sorted(layers, key=natural_sort_key)]


def _find_states(opt_state: Any, state_type: type) -> list[Any]:
    # `nnx.Optimizer` and `TrainState` hold it under this name.
    opt_state = getattr(opt_state, "opt_state", opt_state)
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, state_type))
    return [_unbox_arrays(node) for node in nodes if isinstance(node, state_type)]


def _unbox_arrays(node: Any) -> Any:
    """NNX boxes each array in a Variable."""
    if isinstance(node, tuple):
        return type(node)(*map(_unbox_arrays, node))
    return node if isinstance(node, dict) else jax.tree.leaves(node)[0]


def _select_replica(state: Any, mapped_axis_count: int) -> Any:
    replica = jax.tree.map(lambda leaf: leaf[(0,) * mapped_axis_count], state)
    is_equal = jax.tree.map(
        lambda a, b: np.array_equal(a, np.broadcast_to(b, a.shape), equal_nan=True), state, replica
    )
    if not jax.tree.all(is_equal):
        raise ValueError(
            "This state holds several runs that differ. Pick one with "
            "`jax.tree.map(lambda x: x[i], opt_state)`."
        )
    return replica
