"""What an ordinary step keeps of a layer's output, and how a measuring step counts it."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ouidecay_jax._activations.metric import oui_from_counts

INACTIVE, ACTIVE, NON_FINITE, PADDING = np.arange(4, dtype=np.int8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sample:
    """A layer's output, reduced to one byte per sample and channel.

    Attributes:
        codes: int8, `(..., 1, batch, channels)`. `scan` and `vmap` add the leading axes. The axis
            of size 1 shows whether they put theirs in front, even if batch and depth are equal.
        captured: whether `capture` made it, and so knows that the layer exists.
        stack_axes: for a captured stack of layers, each choice of axes that fits its kernel.
    """

    codes: jax.Array
    captured: bool = dataclasses.field(default=False, metadata={"static": True})
    stack_axes: tuple[tuple[int, ...], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )


def _hash_rows(rows: int) -> np.ndarray:
    """A fixed pseudo-random int32 for each row. Changing it would change every user's run."""
    state = np.arange(1, rows + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(odd)
    return (state >> np.uint64(33)).astype(np.int32)


def _fit_to_positions(valid: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Gives a mask over samples or tokens the shape `(batch, positions)`."""
    valid = valid.astype(bool).any(range(len(shape), valid.ndim))
    if valid.ndim == 0 or valid.shape != shape[: valid.ndim]:
        raise ValueError(
            f"`valid` has shape {valid.shape}, but this layer's samples and positions have shape "
            f"{shape}. Pass a mask that matches their leading axes, or to `capture` a function "
            "from a layer's path to its mask."
        )
    valid = jnp.expand_dims(valid, range(valid.ndim, len(shape)))
    return jnp.broadcast_to(valid, shape).reshape(shape[0], -1)


@jax.jit
def sample(preactivations: ArrayLike, valid: ArrayLike | None = None) -> Sample:
    """Reduces a layer's output to what OUIDecay reads: each sample's signs at one position.

    Raw arrays go through this anyway. Call it yourself to mark padding, or to sow something small
    from inside `remat` or `scan`.

    Args:
        preactivations: `(batch, ..., channels)`.
        valid: true for real data and false for padding, shaped `(batch,)` or `(batch, tokens)`.
            The position is drawn among the real ones; a sample with none is not counted.

    Examples:
        >>> sample(jnp.ones((8, 32, 32, 16))).codes.shape
        (1, 8, 16)
    """
    values = jnp.atleast_2d(jax.lax.stop_gradient(preactivations))
    if jnp.iscomplexobj(values):
        raise TypeError("OUI reads the sign of pre-activations, and complex ones have none.")
    if values.size == 0:
        raise ValueError(
            f"Pre-activations of shape {values.shape} have an empty batch or no units."
        )
    batch, *space, channels = values.shape
    positions = math.prod(space)
    position: ArrayLike = _hash_rows(batch) % positions
    if valid is not None:
        valid = _fit_to_positions(jnp.asarray(valid), values.shape[:-1])
        valid_counts = valid.cumsum(1, dtype=jnp.int32)
        rank = _hash_rows(batch) % jnp.maximum(valid_counts[:, -1], 1)
        position = (valid_counts > rank[:, None]).argmax(1)
    if space:
        values = jnp.take_along_axis(
            values.reshape(batch, positions, channels),
            jnp.reshape(position, (batch, 1, 1)),
            axis=1,
            mode="promise_in_bounds",
        )[:, 0]
    codes = jnp.where(jnp.isfinite(values), (values > 0).astype(jnp.int8), NON_FINITE)
    if valid is not None:
        codes = jnp.where(jnp.any(valid, 1, keepdims=True), codes, PADDING)
    return Sample(codes[None])


@functools.partial(jax.jit, static_argnums=1)
def _count_codes(codes: jax.Array, stack_rank: int) -> tuple[jax.Array, ...]:
    """For each channel, how many samples are active, how many finite, and how many real."""
    flags = (codes == ACTIVE, codes < NON_FINITE, codes != PADDING)
    # As three sums, XLA would first write out each operand, at twelve bytes for each code.
    return jax.lax.reduce(
        tuple(flag.astype(jnp.int32) for flag in flags),
        (np.int32(0),) * len(flags),
        lambda left, right: tuple(map(jnp.add, left, right)),
        range(stack_rank, codes.ndim - 1),
    )


def count_oui(
    readings: Sequence[tuple[jax.Array, int]], axis_names: tuple[Hashable, ...]
) -> tuple[jax.Array, list[np.ndarray]]:
    """The OUI of each reading; NaN if it met a non-finite value or under two real samples.

    Args:
        readings: a sample's codes, and how many of its leading axes run over layers. Any others,
            such as the time steps of a recurrent cell, join the batch.
        axis_names: the mapped axes over which the batch is split.

    Returns:
        One vector with all the values, and the indices that each reading has in it.
    """
    # Readings of one type share their operations, so a deep model compiles no more of them.
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, (codes, stack_rank) in enumerate(readings):
        groups[jax.typeof(codes), stack_rank].append(index)

    value_indices: dict[int, np.ndarray] = {}
    values, start = [], 0
    for (_, stack_rank), members in groups.items():
        layer_counts = [_count_codes(readings[index][0], stack_rank) for index in members]
        counts = tuple(map(jnp.stack, zip(*layer_counts, strict=True)))
        # Counts add up over devices. OUI does not: its mean over shards is too low.
        active, finite, real = jax.lax.psum(counts, axis_names)
        batch = real[..., 0]
        value = oui_from_counts(active, batch)
        values.append(jnp.where((finite == real).all(-1) & (batch >= 2), value, jnp.nan).ravel())
        indices = start + np.arange(value.size).reshape(len(members), -1)
        value_indices.update(zip(members, indices, strict=True))
        start += value.size
    return jnp.concatenate(values), [value_indices[index] for index in range(len(readings))]
