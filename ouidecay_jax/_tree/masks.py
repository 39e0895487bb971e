"""Which parameters are decayed."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from ouidecay_jax._tree.paths import (
    Leaf,
    Path,
    flatten_with_paths,
    format_path,
    is_masked,
    iter_prefixes,
    list_leaves,
)

Mask = Any | Callable[[Any], Any] | None

_BIAS_OR_SCALE = re.compile(r"(.*_)?(bias|biases|scale|offset|gamma|beta)(_?\d+)?")


def find_matrices(ranks: dict[Path, int], leaves: Sequence[Leaf]) -> dict[Path, bool]:
    """Which parameters have two axes or more, by `ranks`, and are not named as a bias or scale."""
    unwrapped = {leaf.path: leaf.unwrapped_path for leaf in leaves if leaf.path in ranks}
    paths = set(unwrapped.values())

    def is_bias_or_scale(path: Path) -> bool:
        name = format_path(path[-1:])
        # `b` is a bias beside a `w`, as in Haiku, but a matrix beside an `a`, as in LoRA.
        beside_w = name[:1] == "b" and any((*path[:-1], w + name[1:]) in paths for w in "wW")
        return beside_w or bool(_BIAS_OR_SCALE.fullmatch(name))

    return {path: ranks[path] >= 2 and not is_bias_or_scale(unwrapped[path]) for path in ranks}


def default_mask(params: optax.Params) -> Any:
    """Selects the leaves that are decayed by default: the matrices.

    A leaf needs two axes or more. It must not be named `bias`, `scale`, `offset`, `gamma` or
    `beta`, with any prefix as in `out_bias`, or `b` beside a `w`. A wrapper around one array, such
    as Haliax's `NamedArray`, does not hide that name.

    Pass it as `mask` to `optax.adamw` for a baseline that decays the same parameters.

    Args:
        params: any tree of parameters.

    Returns:
        A tree of booleans with the structure of `params`.

    Examples:
        >>> default_mask({"kernel": np.ones((3, 4, 4)), "bias": np.ones((3, 4))})
        {'bias': False, 'kernel': True}
    """
    leaves = [leaf for leaf in list_leaves(params) if not is_masked(leaf.value)]
    is_matrix = find_matrices({leaf.path: np.ndim(leaf.value) for leaf in leaves}, leaves)
    return jax.tree.unflatten(jax.tree.structure(params), [is_matrix[leaf.path] for leaf in leaves])


def check_mask(mask: Mask) -> None:
    if isinstance(mask, bool | np.generic | np.ndarray | jax.Array):
        raise TypeError(
            "`mask` is a single value, not a tree of booleans or a function that returns one. "
            "`optax.inject_hyperparams` does this to a function, which it takes for a schedule: "
            "give it `static_args=('mask',)`. To decay every leaf, pass `mask=lambda _: True`."
        )


def apply_mask(mask: Mask, params: Any, paths: list[Path], name: str = "mask") -> dict[Path, bool]:
    # An Equinox module full of booleans is callable too, but is no function.
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)
    # Matched by path, since NNX boxes the parameters in `init` and not in `update`.
    flags = dict(flatten_with_paths(mask))
    decayed = {}
    for path in paths:
        flag = next((flags[prefix] for prefix in iter_prefixes(path) if prefix in flags), None)
        if flag is None:
            raise ValueError(
                f"`{name}` has no entry for {format_path(path)!r}. Give it the structure of "
                "`params`, or of a prefix of it."
            )
        decayed[path] = bool(flag)
    return decayed
