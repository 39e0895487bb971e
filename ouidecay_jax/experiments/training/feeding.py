"""Transfers batches to the devices."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ouidecay_jax.experiments.data.dataset import Split, Stream
from ouidecay_jax.experiments.tasks.base import Batch


@functools.cache
def get_sharding(*axes: str) -> NamedSharding:
    """Replicated over all devices, or with "batch", split over them."""
    return NamedSharding(jax.sharding.Mesh(jax.devices(), ("batch",)), PartitionSpec(*axes))


def replicate(tree: Any) -> Any:
    """Puts a copy on every device. Every process must pass the same values."""
    return jax.make_array_from_process_local_data(get_sharding(), tree)


class Feed:
    """A split that stays on the devices if it is in memory, and is sent batch by batch if not."""

    def __init__(self, split: Split) -> None:
        self._split = split if isinstance(split, Stream) else replicate(split)

    def iterate_batches(self, rows: np.ndarray) -> Iterator[tuple[Batch, jax.Array | None]]:
        """The `examples` and `rows` of `select_batch`, for each row of indices."""
        if isinstance(self._split, Stream):
            local_rows = np.split(rows, jax.process_count(), axis=1)[jax.process_index()]
            for batch in self._split.iterate_batches(local_rows):
                yield jax.make_array_from_process_local_data(get_sharding("batch"), batch), None
        else:
            yield from [(self._split, replicate(rows.astype(np.int32)))] * len(rows)


def select_batch(examples: Batch, rows: jax.Array | None, row: Any) -> Batch:
    """Under `jit`: `examples` is one batch, or a whole split that `rows[row]` indexes."""
    if rows is not None:
        indices = rows[row] if len(rows) > 1 else rows[0]  # An epoch's partial batch comes alone.
        examples = {name: values[indices] for name, values in examples.items()}
    return jax.lax.with_sharding_constraint(examples, get_sharding("batch"))
