"""How a measuring step turns samples into OUI."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax._activations.metric import check_batch, oui_from_counts
from ouidecay_jax._activations.sampling import ACTIVE, NON_FINITE, PADDING


class LayerMeasurement(NamedTuple):
    """The samples of one layer, or of one stack of layers, in the form that is counted.

    Attributes:
        name: the layer's path.
        codes: an array for each call, of shape `(*stack, ..., units)`. The axes in between, such
            as the time steps of a recurrent cell, all hold samples.
        stack_rank: the number of axes that run over the stack.
    """

    name: str
    codes: list[jax.Array]
    stack_rank: int

    @property
    def slice_count(self) -> int:
        return math.prod(self.codes[0].shape[: self.stack_rank])


def build_measure_fn(
    layers: Sequence[LayerMeasurement], axis_names: tuple[Hashable, ...]
) -> Callable[[], jax.Array]:
    """A function that returns the OUI of each layer or slice: the mean over its calls."""
    replica_count = math.prod(jax.lax.axis_size(name) for name in axis_names)
    readings, targets, count = [], [], 0
    for layer in layers:
        for codes in layer.codes:
            batch_size = math.prod(codes.shape[layer.stack_rank : -1]) * replica_count
            check_batch(batch_size, f"The layer {layer.name!r}")
            readings.append((codes, layer.stack_rank))
            targets.append(count + np.arange(layer.slice_count))
        count += layer.slice_count

    def measure() -> jax.Array:
        values, sources = _count_oui(readings, axis_names)
        source, target = np.concatenate(sources), np.concatenate(targets)
        if len(target) == count:
            return values[source]
        total = jax.ops.segment_sum(values[source], target, count)
        return total / np.bincount(target).astype(np.float32)

    return measure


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


def _count_oui(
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
