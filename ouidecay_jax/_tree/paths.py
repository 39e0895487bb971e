"""One path format for the nodes of a tree, whichever library built the tree."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import optax

Path = tuple[str, ...]


def parse_path(parts: Iterable[Any]) -> Path:
    """Splits at slashes, and drops Linen's "params" level, which users keep or not as they like."""
    pieces = [piece for part in parts for piece in str(part).split("/") if piece]
    return (*(piece for piece in pieces[:-1] if piece != "params"), *pieces[-1:])


def format_key(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def flatten_with_paths(tree: Any) -> list[tuple[Path, Any]]:
    """The leaves in `jax.tree.leaves` order, including optax's placeholders for masked ones."""
    leaves = []
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_masked):
        # The box that partitioning and NNX put around a parameter.
        boxed = keys[-1:] == (jax.tree_util.GetAttrKey("value"),)
        leaves.append((parse_path(map(format_key, keys[:-1] if boxed else keys)), leaf))
    return leaves


def is_masked(leaf: Any) -> bool:
    return isinstance(leaf, optax.MaskedNode)


def iter_prefixes(path: Path) -> Iterator[Path]:
    """`path` itself, then each shorter prefix down to the root."""
    return (path[:length] for length in range(len(path), -1, -1))


def format_path(path: Path) -> str:
    return "/".join(path)


def natural_sort_key(name: str) -> list[Any]:
    """A sort key that puts `Dense_2` before `Dense_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]
