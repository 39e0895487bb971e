"""Reads every accepted form of `intermediates` into one: each layer's values, by path."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ouidecay_jax._activations.sampling import Sample
from ouidecay_jax._tree import Layout, Path, format_key, format_path, parse_path

Value = Sample | jax.Array | np.ndarray


def parse_intermediates(intermediates: Any, layout: Layout | None) -> dict[Path, list[Value]]:
    """Each layer's values, one for each call. `layout` settles what a tree alone leaves open."""
    if intermediates is None:
        raise ValueError(
            "OUIDecay got no `intermediates`, so it cannot measure any layer. Call "
            "`tx.update(grads, state, params, intermediates=...)` with what `capture` returned, or "
            "use `ouidecay_jax.linen.TrainState`. If you do, a wrapper has dropped the keyword. "
            "`optax.chain(clip, MultiSteps(tx))` does: write `MultiSteps(optax.chain(clip, tx))`."
        )
    if isinstance(intermediates, Mapping) and "intermediates" in intermediates:
        intermediates = intermediates["intermediates"]
    layers = defaultdict(list)
    for path, value in _walk((), intermediates, layout):
        if not path:
            raise ValueError(
                "`intermediates` holds a value that belongs to the whole model, not to a layer. A "
                "sown value belongs to the module that holds it, so write `layer.sow("
                "'intermediates', 'preactivation', y)`, or pass a `{layer: array}` dict."
            )
        if not isinstance(value, Sample) and value.ndim < 2:
            raise ValueError(
                f"`intermediates` holds an array of shape {value.shape} for {format_path(path)!r}, "
                "where pre-activations of shape (batch, ..., units) belong. Remove it."
            )
        layers[path].append(value)
    if not layers:
        raise ValueError(
            "`intermediates` is empty, so OUIDecay cannot measure any layer. Use `capture`, or if "
            "the model sows for itself, apply it with `mutable=['intermediates']`."
        )
    return layers


def _walk(path: Path, node: Any, layout: Layout | None) -> Iterator[tuple[Path, Value]]:
    if path[-1:] == ("__call__",):
        yield from _module_outputs(path[:-1], node, layout)
    elif isinstance(node, Value):
        sown = path[-1:] == ("preactivation",) and not (
            layout and path in layout.parameters_by_prefix
        )
        yield (path[:-1] if sown else path), node
    elif _holds_calls(path, node, layout):
        captured = all(isinstance(value, Sample) and value.captured for value in node)
        names_layer = (
            captured or (path in layout.parameters_by_prefix if layout else False) or len(path) == 1
        )
        for value in node:
            yield (path if names_layer else path[:-1]), value
    elif jax.tree_util.all_leaves([node]):
        raise TypeError(
            f"`intermediates` holds a {type(node).__name__} at {format_path(path)!r}, where an "
            "array of pre-activations belongs."
        )
    else:
        for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            boxed = key == jax.tree_util.GetAttrKey("value")
            yield from _walk(path if boxed else parse_path((*path, format_key(key))), child, layout)


def _holds_calls(path: Path, node: Any, layout: Layout | None) -> bool:
    """Tells a tuple from `sow`, a value for each call, from a sequence that follows `params`."""
    if not path or type(node) not in (tuple, list) or not all(isinstance(x, Value) for x in node):
        return False
    if any(isinstance(value, Sample) and value.captured for value in node):
        return True
    if layout is None:
        return isinstance(node, tuple)
    return not any((*path, str(index)) in layout.parameters_by_prefix for index in range(len(node)))


def _module_outputs(
    module: Path, calls: Any, layout: Layout | None
) -> Iterator[tuple[Path, Value]]:
    """Flax's `capture_intermediates` records every module. Those that own a kernel count."""
    if module and (layout is None or (*module, "kernel") in layout.parameters_by_prefix):
        for value in getattr(calls, "get_value", lambda: calls)():
            if isinstance(value, Value) and (isinstance(value, Sample) or value.ndim >= 2):
                yield module, value
