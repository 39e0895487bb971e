"""A training and a validation split, each in memory or streamed."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ouidecay_jax.experiments.errors import InputError

Arrays = dict[str, np.ndarray]


def iterate_prefetched[T](
    load_batch: Callable[[np.ndarray], T], rows: Iterable[np.ndarray]
) -> Iterator[T]:
    """Loads the batch at each row of indices, ahead of time and on several threads."""
    import grain

    options = grain.ReadOptions(os.cpu_count() or 1, prefetch_buffer_size=os.cpu_count() or 1)
    return iter(grain.MapDataset.source(list(rows)).map(load_batch).to_iter_dataset(options))


@dataclasses.dataclass(frozen=True)
class Stream:
    """A split that is decoded as it is read.

    Attributes:
        size: the number of examples.
        load_example: returns the arrays of the example at an index.
        hash_example: returns a digest of that example, without decoding it.
    """

    size: int
    load_example: Callable[[int], Arrays]
    hash_example: Callable[[int], bytes]

    def iterate_batches(self, rows: Iterable[np.ndarray]) -> Iterator[Arrays]:
        return iterate_prefetched(self.load_batch, rows)

    def load_batch(self, indices: np.ndarray) -> Arrays:
        examples = [self.load_example(int(index)) for index in indices]
        return {name: np.stack([each[name] for each in examples]) for name in examples[0]}

    def load_all(self) -> Arrays:
        arrays: Arrays = {}
        rows = np.array_split(np.arange(self.size), -(-self.size // 256))
        for indices, batch in zip(rows, self.iterate_batches(rows), strict=True):
            for name, values in batch.items():
                arrays.setdefault(name, np.empty((self.size, *values.shape[1:]), values.dtype))
                arrays[name][indices] = values
        return arrays


Split = Arrays | Stream


def count_examples(split: Split) -> int:
    return split.size if isinstance(split, Stream) else len(split["targets"])


def take_examples(split: Split, indices: np.ndarray) -> Arrays:
    if isinstance(split, Stream):
        return split.load_batch(indices)
    return {name: values[indices] for name, values in split.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Examples with `inputs` and `targets`.

    Attributes:
        output_count: the number of outputs that a model needs.
        class_names: by label, if the targets are labels of images.
        description: the splits and classes that were found in a directory.
    """

    train: Split
    validation: Split
    output_count: int
    class_names: tuple[str, ...] = ()
    description: str = ""

    @functools.cached_property
    def probe(self) -> Arrays:
        """Up to 512 evenly spaced training examples."""
        size = count_examples(self.train)
        return take_examples(self.train, np.linspace(0, size - 1, min(size, 512), dtype=int))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """The sizes and a digest of `probe`, which enter the name of a run's directory."""
        digest = hashlib.sha256(self.probe["inputs"].tobytes() + self.probe["targets"].tobytes())
        sizes = {"train": count_examples(self.train), "validation": count_examples(self.validation)}
        return {**sizes, "outputs": self.output_count, "digest": digest.hexdigest()[:16]}

    @functools.cached_property
    def content_digest(self) -> str:
        """Covers the class names and every example of both splits."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for split in (self.train, self.validation):
            if isinstance(split, Stream):
                with ThreadPoolExecutor() as pool:
                    digest.update(b"".join(pool.map(split.hash_example, range(split.size))))
            else:
                for name in ("inputs", "targets"):
                    digest.update(np.ascontiguousarray(split[name]).data)
        return digest.hexdigest()[:16]


def shuffle_indices(size: int) -> np.ndarray:
    # NumPy keeps the streams of RandomState fixed, and not those of its newer generators.
    return np.random.RandomState(0).permutation(size)


def split_indices(labels: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices: `fraction` of each class validates, but never all of it."""
    order = shuffle_indices(len(labels))
    is_validation = np.zeros(len(order), bool)
    for label, count in enumerate(np.bincount(labels)):
        validation_count = min(max(round(fraction * count), 1), count - 1)
        is_validation[np.flatnonzero(labels[order] == label)[:validation_count]] = True
    if not is_validation.any():
        raise InputError("Each class has one image, which leaves none for validation. Add more.")
    return order[~is_validation], order[is_validation]


def split_examples(
    examples: Arrays, train_size: int | None, val_size: int | None
) -> tuple[Arrays, Arrays]:
    """A quarter of `examples` validates. The sizes truncate the two splits."""
    train, validation = split_indices(np.zeros(count_examples(examples), int), 0.25)
    return take_examples(examples, train[:train_size]), take_examples(
        examples, validation[:val_size]
    )
