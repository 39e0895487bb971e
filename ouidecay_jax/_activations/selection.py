"""Which layers `capture` watches."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from ouidecay_jax._activations.dataflow import DataFlow
from ouidecay_jax._activations.values import EMBEDDING, LayerCall
from ouidecay_jax._tree import format_path, iter_prefixes, parse_path

Selection = str | Sequence[str] | Callable[[str], bool]

# A shallower model has too few hidden layers to compare, so its first and last are watched too.
_MINIMUM_DEPTH = 4


def matches_pattern(pattern: str, layer: str) -> bool:
    """Whether a glob pattern matches the layer's path or that of an enclosing module."""
    prefixes = iter_prefixes(parse_path([layer]))
    return any(fnmatchcase(format_path(prefix), pattern) for prefix in prefixes)


def check_patterns(selection: Selection | None, layers: Sequence[str]) -> None:
    for pattern in _list_patterns(selection):
        if not any(matches_pattern(pattern, layer) for layer in layers):
            raise ValueError(
                f"The pattern {pattern!r} matches no layer that was called. The layers include "
                f"{list(dict.fromkeys(layers))[:8]}."
            )


def is_selected(layer: str, layers: Selection | None, exclude: Selection) -> bool:
    return (layers is None or _selects(layers, layer)) and not _selects(exclude, layer)


def find_boundary_layers(calls: Sequence[LayerCall], flow: DataFlow) -> set[str]:
    """The model's first and last layer. An embedding before the first call takes its place."""
    tables = {table.layer for table in flow.tables}
    slice_counts = {
        call.layer: math.prod(flow.graph.sizes[loop.dimension] for loop in call.stack_axes)
        for call in calls
        if call.layer not in tables
    }
    if sum(slice_counts.values()) < _MINIMUM_DEPTH:
        return set()
    ends = [calls[-1]] if calls[0].data.sources & EMBEDDING else [calls[0], calls[-1]]
    return {call.layer for call in ends if not call.stack_axes}


def _list_patterns(selection: Selection | None) -> Sequence[str]:
    if selection is None or callable(selection):
        return ()
    return (selection,) if isinstance(selection, str) else selection


def _selects(selection: Selection, layer: str) -> bool:
    if callable(selection):
        return selection(layer)
    return any(matches_pattern(pattern, layer) for pattern in _list_patterns(selection))
