"""What the Linen and NNX `capture` share: choosing layers, and checking that none went missing."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
from jax.typing import ArrayLike

from ouidecay_jax._activations.sampling import Sample, sample
from ouidecay_jax._tree import format_path, iter_prefixes, parse_path

Selection = str | Sequence[str] | Callable[[str], bool]
Valid = ArrayLike | Callable[[str], ArrayLike | None] | None
Shape = tuple[int, ...]


class ActivationRecorder:
    """Follows one forward pass. It keeps paths and shapes only, so it leaks no tracer."""

    def __init__(self, layers: Selection | None, exclude: Selection, valid: Valid) -> None:
        self._layers, self._exclude, self._valid = layers, exclude, valid
        self.calls: list[str] = []
        self._slice_shapes: dict[str, Shape] = {}
        self._errors: dict[str, Exception] = {}

    def read(self, path: str, kernel_shape: Shape, output: Any) -> Sample | None:
        """Notes a call of a module that owns a kernel, and samples its output if it is chosen."""
        if not isinstance(output, jax.Array) or len(kernel_shape) < 2:
            return None
        self.calls.append(path)
        self._slice_shapes[path] = kernel_shape
        if not self._is_selected(path):
            return None
        try:
            return sample(output, self._valid(path) if callable(self._valid) else self._valid)
        except (TypeError, ValueError) as error:
            # It matters only if the layer is watched, and the last one is not yet known.
            self._errors[path] = error
            return None

    def finish(
        self,
        samples: Mapping[str, Sequence[Sample]],
        kernel_shapes: Mapping[str, Shape],
        error_hint: str,
    ) -> dict[str, tuple[Sample, ...]]:
        """The watched layers' samples. `error_hint` says how to get them out of a transform."""
        if unseen := {path for path in samples if samples[path]} - set(self.calls):
            raise ValueError(
                f"The layer {min(unseen)!r} ran from a trace that was cached before this call, so "
                "`capture` cannot tell what it read. Put `jit` around `capture`, not inside it."
            )
        for selection in (self._layers, self._exclude):
            for pattern in _get_patterns(selection):
                if not any(_matches(pattern, path) for path in self.calls):
                    raise ValueError(
                        f"The pattern {pattern!r} matches no layer that was called. The layers "
                        f"include {list(self._slice_shapes)[:8]}."
                    )
        whole = {path: kernel_shapes.get(path, shape) for path, shape in self._slice_shapes.items()}
        stack_axes = {path: _stack_axes(whole[path], self._slice_shapes[path]) for path in whole}
        depth = sum(
            math.prod(whole[path][axis] for axis in candidate_axes[0]) if candidate_axes else 1
            for path, candidate_axes in stack_axes.items()
        )
        ends = {self.calls[0], self.calls[-1]} if self._layers is None and depth >= 4 else set()

        watched = {}
        for path, candidate_axes in stack_axes.items():
            if not self._is_selected(path) or (path in ends and not candidate_axes):
                continue
            if path in self._errors:
                error = self._errors[path]
                raise type(error)(f"Cannot read the layer {path!r}: {error}") from error
            if not samples.get(path):
                raise ValueError(
                    f"The layer {path!r} ran inside a transform that dropped what `capture` read "
                    f"from it. {error_hint} Or leave it at base decay: "
                    f"`capture(..., exclude={path!r})`."
                )
            watched[path] = tuple(Sample(s.codes, True, candidate_axes) for s in samples[path])
        return watched

    def _is_selected(self, path: str) -> bool:
        included = self._layers is None or _selects(self._layers, path)
        return included and not _selects(self._exclude, path)


def _get_patterns(selection: Selection | None) -> Sequence[str]:
    if selection is None or callable(selection):
        return ()
    return (selection,) if isinstance(selection, str) else selection


def _matches(pattern: str, path: str) -> bool:
    return any(fnmatchcase(format_path(at), pattern) for at in iter_prefixes(parse_path([path])))


def _selects(selection: Selection, path: str) -> bool:
    if callable(selection):
        return selection(path)
    return any(_matches(pattern, path) for pattern in _get_patterns(selection))


def _stack_axes(whole: Shape, one_slice: Shape) -> tuple[Shape, ...]:
    """Each choice of axes whose removal turns the stored kernel into the one the layer saw."""
    extra = len(whole) - len(one_slice)
    if extra <= 0:
        return ()
    return tuple(
        axes
        for axes in itertools.permutations(range(len(whole)), extra)
        if tuple(size for axis, size in enumerate(whole) if axis not in axes) == one_slice
    )
