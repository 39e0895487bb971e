"""How parameters group into layers with a multiplier each."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax._tree.masks import Mask, apply_mask, find_matrices
from ouidecay_jax._tree.paths import (
    Path,
    flatten_with_paths,
    format_path,
    is_masked,
    iter_prefixes,
    parse_path,
)

Stacks = Mapping[str, int | tuple[int, ...] | None] | None


def parse_stacks(stacks: Stacks) -> Callable[[Path], tuple[int, ...] | None]:
    """Looks up the axes that `stacks` declares for a path: `None` if it says nothing of it."""
    if not isinstance(stacks, Mapping | None):
        raise TypeError(f"`stacks` maps paths to axes, as in {{'blocks': 0}}; got {stacks!r}.")
    declared = {
        parse_path([name]): ()
        if axes is None
        else (axes,)
        if isinstance(axes, int)
        else tuple(axes)
        for name, axes in (stacks or {}).items()
    }
    return lambda path: next(
        (declared[prefix] for prefix in iter_prefixes(path) if prefix in declared), None
    )


@dataclasses.dataclass(frozen=True)
class Parameter:
    path: Path
    shape: tuple[int, ...]
    stack_axes: tuple[int, ...]
    matrix: bool
    decayed: bool
    layer: Path

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.stack_axes)

    @property
    def layer_names(self) -> list[str]:
        """The name of its multiplier, or of each slice's."""
        if not self.stack_axes:
            return [format_path(self.layer)]
        return [format_path((*self.layer, str(i))) for i in range(math.prod(self.stack_shape))]

    def move_stack_axes_first(self, values: jax.Array) -> jax.Array:
        """Moves the stack's axes to the front, where they flatten in the order of `layer_names`."""
        return jnp.moveaxis(values, self.stack_axes, range(len(self.stack_axes)))


class Layout:
    """The static facts about a parameter tree. `init` and `update` each derive them afresh.

    Attributes:
        parameters: one for each of `jax.tree.leaves(params)`.
        layer_indices: the index of each layer, or slice of a stack, in the state's vectors.
        parameters_by_prefix: the parameters at or below each path. Empty where optax has
            masked them all.
    """

    def __init__(self, params: Any, mask: Mask, stacks: Stacks = None) -> None:
        leaves = flatten_with_paths(params)
        self.get_stack_axes = parse_stacks(stacks)
        shapes = {path: np.shape(leaf) for path, leaf in leaves if not is_masked(leaf)}
        if len(shapes) != len(jax.tree.leaves(params)):
            raise ValueError("Two leaves of `params` have the same path. Rename one of them.")
        axes = {path: self._normalize_stack_axes(path, shape) for path, shape in shapes.items()}
        matrix = find_matrices({path: len(shapes[path]) - len(axes[path]) for path in shapes})
        decayed = matrix if mask is None else apply_mask(mask, params, list(shapes))
        if shapes and not any(decayed.values()):
            raise ValueError(
                "No parameter would be decayed: `mask` selects none. The default takes leaves "
                "with two or more axes that are not named as biases or scales."
            )

        layer = _assign_layers(matrix, axes)
        self.parameters = [
            Parameter(path, shapes[path], axes[path], matrix[path], decayed[path], layer[path])
            for path in shapes
        ]
        names = {name for p in self.parameters if p.decayed for name in p.layer_names}
        self.layer_indices = {name: index for index, name in enumerate(sorted(names))}
        self.parameters_by_prefix: dict[Path, list[Parameter]] = {
            prefix: [] for path, _ in leaves for prefix in iter_prefixes(path)
        }
        for parameter in self.parameters:
            for prefix in iter_prefixes(parameter.path):
                self.parameters_by_prefix[prefix].append(parameter)
        for name in stacks or {}:
            if leaves and parse_path([name]) not in self.parameters_by_prefix:
                raise ValueError(f"`stacks` names {name!r}, but no parameter has that path.")

    def get_layer_indices(self, parameter: Parameter) -> np.ndarray:
        return np.array([self.layer_indices[name] for name in parameter.layer_names])

    def _normalize_stack_axes(self, path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
        axes = self.get_stack_axes(path) or ()
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(
                f"`stacks` gives the axes {axes} to {format_path(path)!r}, whose shape is {shape}."
            )
        return tuple(axis % len(shape) for axis in axes)


def _assign_layers(matrix: dict[Path, bool], axes: dict[Path, tuple[int, ...]]) -> dict[Path, Path]:
    """A leaf goes by its module's name, unless that would lump it with another layer."""
    matrices = Counter(prefix for path in matrix if matrix[path] for prefix in iter_prefixes(path))
    stackings = defaultdict(set)
    for path in matrix:
        stackings[path[:-1]].add(len(axes[path]))

    def layer(path: Path) -> Path:
        module = path[:-1]
        if not module or len(stackings[module]) > 1:
            return path
        if (*module, "kernel") in matrix:
            return module if path[-1] == "kernel" or not matrix[path] else path
        return module if matrices[module] <= 1 else path

    return {path: layer(path) for path in matrix}
