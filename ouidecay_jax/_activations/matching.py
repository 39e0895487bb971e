"""Matches activations to the layers whose decay they govern."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ouidecay_jax._activations.counting import LayerMeasurement, build_measure_fn
from ouidecay_jax._activations.handwritten import convert_handwritten
from ouidecay_jax._activations.intermediates import Value, is_captured, parse_intermediates
from ouidecay_jax._activations.sampling import Sample
from ouidecay_jax._activations.stacks import arrange_stack
from ouidecay_jax._devices import AxisName, resolve_batch_axes
from ouidecay_jax._tree import (
    Layout,
    Parameter,
    Path,
    Stacks,
    format_path,
    iter_prefixes,
    natural_sort_key,
    parse_stacks,
)

_CallKey = tuple[Path, int]
"""A path in `intermediates`, and the index of one of its values."""


def layer_oui(
    intermediates: Any,
    params: optax.Params | None = None,
    *,
    axis_name: AxisName = None,
    stacks: Stacks = None,
) -> dict[str, jax.Array]:
    """Each layer's OUI on one batch, read as training reads it.

    Args:
        intermediates: any tree that `update` takes.
        params: narrows a `capture_intermediates` tree to the modules that own a kernel, and lets
            the shapes of hand-written values be checked.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: as for `add_oui_decay`. The stacks that `capture` read from a `scan` need none.

    Returns:
        `{"path/to/layer": OUI}`, with `path/0`, `path/1` and so on for the slices of a stack. NaN
        stands for a non-finite activation.

    Raises:
        ValueError: if `intermediates` is empty, has a batch of one, or does not fit `stacks`.
        TypeError: if it holds something other than arrays and samples.

    Examples:
        >>> float(layer_oui({"block": {"dense": jnp.array([[1.0], [-1.0]])}})["block/dense"])
        1.0
    """
    layout = None if params is None else Layout(params, lambda _: True, stacks)
    layers = parse_intermediates(intermediates, layout)
    get_stack_axes = parse_stacks(stacks)
    names, measurements = [], []
    for path in sorted(layers, key=_sort_key):
        name, declared = format_path(path), get_stack_axes(path)
        parameters = layout.parameters_by_prefix.get(path, []) if layout else []
        samples = [_to_sample(path, value, parameters, declared) for value in layers[path]]
        stack_axes = declared or (samples[0].source.stack_axes if samples[0].source else ())
        measurements.append(_arrange(name, samples, stack_axes, None))
        indices = range(measurements[-1].slice_count)
        names += [f"{name}/{index}" for index in indices] if stack_axes else [name]
    measure = build_measure_fn(measurements, resolve_batch_axes(axis_name, list(layers.values())))
    return dict(zip(names, jnp.unstack(measure()), strict=True))


def match_activations(
    layout: Layout, intermediates: Any, axis_name: AxisName
) -> tuple[list[list[int]], Callable[[], jax.Array]]:
    """Matches `intermediates` to the layers of `layout`.

    Returns:
        For each watched layer, the state indices that it governs; and a function that returns
        the vector of those layers' OUI.
    """
    layers = parse_intermediates(intermediates, layout)
    for path, values in layers.items():
        if path not in layout.parameters_by_prefix and not all(map(is_captured, values)):
            raise ValueError(
                f"`intermediates` names the layer {format_path(path)!r}, which matches no "
                "parameter. Its paths must follow `params`, whose layers include "
                f"{list(layout.layer_indices)[:5]}."
            )
    groups = _group_parameters(layout, layers)
    layer_indices: list[list[int]] = []
    measurements = []
    for keys, parameters in groups:
        samples = [
            _to_sample(
                path,
                layers[path][index],
                layout.parameters_by_prefix.get(path, []),
                layout.get_stack_axes(path),
            )
            for path, index in keys
        ]
        name, first = format_path(keys[0][0]), parameters[0]
        measurements.append(_arrange(name, samples, first.stack_axes, first.stack_shape))
        layer_indices += np.stack(list(map(layout.get_layer_indices, parameters)), 1).tolist()
    if len(layer_indices) < 2:
        raise ValueError(
            f"OUIDecay compares layers, so it needs at least two watched layers with decayed "
            f"parameters, but has {len(layer_indices)}. `intermediates` names "
            f"{[format_path(path) for path in layers][:5]}, and this optimizer decays "
            f"{list(layout.layer_indices)[:5]}. Watch more layers, unmask some, or make the paths "
            "agree."
        )
    axes = resolve_batch_axes(axis_name, [layers[path] for keys, _ in groups for path, _ in keys])
    return layer_indices, build_measure_fn(measurements, axes)


def _sort_key(path: Path) -> list[Any]:
    return natural_sort_key(format_path(path))


def _to_sample(
    path: Path, value: Value, parameters: list[Parameter], declared: tuple[int, ...] | None
) -> Sample:
    if isinstance(value, Sample) and value.source:
        return value
    return convert_handwritten(path, value, parameters, declared)


def _arrange(
    name: str,
    samples: list[Sample],
    stack_axes: tuple[int, ...],
    stack_shape: tuple[int, ...] | None,
) -> LayerMeasurement:
    codes = [
        arrange_stack(name, jnp.asarray(sample.codes), sample.source, stack_axes, stack_shape)
        for sample in samples
        if sample.source
    ]
    return LayerMeasurement(name, codes, len(stack_axes))


def _group_parameters(
    layout: Layout, layers: dict[Path, list[Value]]
) -> list[tuple[tuple[_CallKey, ...], list[Parameter]]]:
    """Groups the decayed layers, each as its primary parameter, by the calls that govern them."""
    layer_of = {parameter.path: parameter.layer for parameter in layout.parameters}
    calls_by_layer: dict[Path, list[_CallKey]] = defaultdict(list)
    for path, values in layers.items():
        for index, value in enumerate(values):
            for layer in {layer_of[p] for p in _resolve_parameters(path, value) if p in layer_of}:
                calls_by_layer[layer].append((path, index))

    def find_enclosing_calls(parameter: Parameter) -> list[_CallKey]:
        for path in iter_prefixes(parameter.path):
            # `capture` reads one layer; a hand-written value may stand for a whole block.
            values = layers.get(path, [])
            if values and (path == parameter.path[:-1] or not all(map(is_captured, values))):
                return [(path, index) for index in range(len(values))]
        return []

    # Leaves that share a multiplier follow their matrix.
    by_rank = sorted(layout.parameters, key=lambda parameter: parameter.matrix)
    groups = defaultdict(list)
    for layer, parameter in {p.layer: p for p in by_rank if p.decayed}.items():
        if keys := calls_by_layer[layer] or find_enclosing_calls(parameter):
            groups[tuple(keys), parameter.stack_shape].append(parameter)
    ordered = sorted(groups, key=lambda group: _sort_key(group[0][0][0]))
    return [(group[0], groups[group]) for group in ordered]


def _resolve_parameters(path: Path, value: Value) -> list[Path]:
    """The paths of a captured sample's matrices, if the user has moved it to `path`."""
    if not isinstance(value, Sample) or value.source is None:
        return []
    old, new = value.source.layer, path
    while old and old[-1:] == new[-1:]:
        old, new = old[:-1], new[:-1]
    return [(*new, *p[len(old) :]) for p in value.source.parameters if p[: len(old)] == old]
