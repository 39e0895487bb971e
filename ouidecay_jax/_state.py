"""The state of a layer-wise decay."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ouidecay_jax._decay import require_params
from ouidecay_jax._tree import Layout, Mask, Stacks, format_path


class DecayState(NamedTuple):
    """The state of a layer-wise decay. Its vectors follow `sorted(layers)`.

    One vector for all layers, not a scalar for each, keeps the cost of a step flat in depth.

    Attributes:
        steps_done: int32. Optimizer steps so far.
        refreshes: int32. How often the multipliers have been set.
        skipped_refreshes: int32. How often a window was non-finite.
        window_steps: int32. Steps measured since the last refresh.
        window_sum: float32 vector. Each layer's signal, summed over those steps.
        signal: float32 vector. The mean signal behind the present multipliers.
        multiplier: float32 vector. Each layer's factor on the base decay.
        watched: bool vector. Which layers have a `signal`.
        base_decay: float32. The base decay of the latest step.
        layers: the names of the decayed layers, as keys without values.
        undecayed: the names of the other parameters, likewise.
    """

    steps_done: jax.Array
    refreshes: jax.Array
    skipped_refreshes: jax.Array
    window_steps: jax.Array
    window_sum: jax.Array
    signal: jax.Array
    multiplier: jax.Array
    watched: jax.Array
    base_decay: jax.Array
    layers: dict[str, None]
    undecayed: dict[str, None]


def init_decay_state(layout: Layout, base_decay: ArrayLike) -> DecayState:
    layer_count = len(layout.layer_indices)
    undecayed = sorted(format_path(p.path) for p in layout.parameters if not p.decayed)
    state = DecayState(
        steps_done=jnp.zeros((), jnp.int32),
        refreshes=jnp.zeros((), jnp.int32),
        skipped_refreshes=jnp.zeros((), jnp.int32),
        window_steps=jnp.zeros((), jnp.int32),
        window_sum=jnp.zeros(layer_count, jnp.float32),
        signal=jnp.zeros(layer_count, jnp.float32),
        multiplier=jnp.ones(layer_count, jnp.float32),
        watched=jnp.zeros(layer_count, bool),
        base_decay=jnp.array(base_decay, jnp.float32),
        layers=dict.fromkeys(layout.layer_indices),
        undecayed=dict.fromkeys(undecayed),
    )
    if layout.parameters:
        return state
    return state._replace(layers=_UNKNOWN_NAMES, undecayed=_UNKNOWN_NAMES)


def build_layout(params: optax.Params, state: DecayState, mask: Mask, stacks: Stacks) -> Layout:
    """The layout of `params`. Raises unless `state` has the same layers."""
    require_params(params)
    layout = Layout(params, mask, stacks)
    if mismatched_layers := set(_get_keys(state.layers)) ^ set(layout.layer_indices):
        raise ValueError(
            f"The optimizer's state and `params` disagree on the layer {min(mismatched_layers)!r}. "
            "Make the state with `init` on these parameters, with the same `mask` and `stacks`."
        )
    shape = np.shape(jax.tree.leaves(state.multiplier)[0])
    if shape != (len(layout.layer_indices),):
        raise ValueError(
            f"The optimizer's state has multipliers of shape {shape}, but `params` has "
            f"{len(layout.layer_indices)} decayed layers. Restore it with the `mask` and `stacks` "
            "of its run, or through `migrate_state`."
        )
    return layout


def reuse_donated_buffer(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new`, in the donated buffer of `old`. `jit` drops a donation that nothing reads."""
    return jax.lax.select(True, new, jnp.asarray(old, new.dtype))


# `optax.tree.map_params` calls `init` on a placeholder, and gives its result the structure of that
# template, which cannot know the layers' names. So the template takes them from the real state
# when `jax.tree.map` compares the two nodes' metadata.
_UNKNOWN_NAMES: Any = object()
_KEYS = tuple(map(jax.tree_util.GetAttrKey, DecayState._fields))


def _get_keys(names: Any) -> tuple[str, ...]:
    return tuple(names) if isinstance(names, Mapping) else ()


class _Metadata:
    def __init__(self, state: DecayState) -> None:
        self.is_template = state.layers is _UNKNOWN_NAMES
        self.names = (_get_keys(state.layers), _get_keys(state.undecayed))

    def __eq__(self, other: Any) -> bool:
        if self.is_template:
            self.names = other.names
        elif other.is_template:
            other.names = self.names
        return True  # The children's keys already distinguish two real states.

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return ""

    def unflatten(self, children: Iterable[Any]) -> DecayState:
        state = DecayState._make(children)
        if not self.is_template:
            return state
        layers, undecayed = map(dict.fromkeys, self.names)
        return state._replace(layers=layers, undecayed=undecayed)


jax.tree_util.register_pytree_with_keys(
    DecayState,
    lambda state: (list(zip(_KEYS, state, strict=True)), _Metadata(state)),
    _Metadata.unflatten,
    lambda state: (tuple(state), _Metadata(state)),
)
