"""Derives the batch axis of a model's inputs, and the role of each axis of a layer's output."""

import enum
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ouidecay_jax._activations.dataflow import DataFlow
from ouidecay_jax._activations.spans import Span, factor_axis
from ouidecay_jax._activations.values import FIRST_INPUT, LayerCall, Loop, Value

BatchAxis = int | Literal["auto"] | None


class Role(enum.Enum):
    BATCH = enum.auto()
    POSITION = enum.auto()
    UNIT = enum.auto()
    HEAD = enum.auto()  # An axis of the weight that counts as positions, though not for `valid`.
    STACK = enum.auto()  # A loop over the slices of the weight.
    REPEAT = enum.auto()  # A loop over neither the weight nor the inputs.


class Factor(NamedTuple):
    """An axis, or one factor of an axis that a reshape has merged.

    Attributes:
        size: its size.
        role: what it indexes.
        array_axis: the axis of the array that it is a factor of.
        parameter_axis: the axis of the layer's matrix that it indexes, if any.
        batch_stride: its stride in the batch, if it is a factor of the batch.
    """

    size: int
    role: Role
    array_axis: int = 0
    parameter_axis: int | None = None
    batch_stride: int = 0


class _Mixing(enum.IntEnum):
    """How far the model is from treating the elements along an axis independently."""

    NONE = 0
    MAPPED = 1
    POOLED = 2
    CARRIED = 3
    MIXED = 4


class _InputAxis(NamedTuple):
    input_index: int
    axis: int
    root: int
    size: int
    spans: dict[int, list[Span]]


class InputAxes:
    """Where the axes of the model's inputs occur in its forward pass.

    Attributes:
        batch: the batch axes. Inputs that have no axis in common, such as the nodes and the edges
            of a graph, each have their own.
        is_single_sample: whether the inputs hold one sample.
    """

    def __init__(self, flow: DataFlow, inputs: Sequence[Value], batch_axis: BatchAxis) -> None:
        self._flow, self._graph = flow, flow.graph
        self._shapes = [tuple(self._graph.sizes[d] for d in value.dimensions) for value in inputs]
        propagate = functools.cache(lambda root: self._graph.propagate(root, root))
        axes = [
            _InputAxis(index, axis, root, self._graph.sizes[root], propagate(root))
            for index, value in enumerate(inputs)
            if self._list_calls(index)
            for axis, root in enumerate(map(self._graph.find_root, value.dimensions))
        ]
        self._sample_axes = [axis for axis in axes if not self._occurs(axis, flow.features)]
        self.batch: list[_InputAxis] = []
        if batch_axis == "auto":
            self.batch = self._derive_batch(axes)
        elif batch_axis is not None:
            self.batch = [a for a in axes if a.axis == batch_axis]
            self.batch.sort(key=lambda axis: -math.prod(self._shapes[axis.input_index]))
            if not self.batch:
                raise ValueError(
                    f"`batch_axis` is {batch_axis}, but the inputs have the shapes {self._shapes}."
                )
        self.is_single_sample = self.batch[0].size == 1 if self.batch else bool(axes)
        self.is_single_sample |= batch_axis is None

    def get_spans(self, axis: _InputAxis, dimension: int) -> list[Span]:
        return axis.spans.get(self._graph.find_root(dimension), [])

    def find_batch(self, dimensions: Sequence[int]) -> _InputAxis | None:
        return next((axis for axis in self.batch if self._occurs(axis, dimensions)), None)

    def indexes_inputs(self, dimension: int) -> bool:
        return any(self._occurs(axis, [dimension]) for axis in self._sample_axes)

    def _occurs(self, axis: _InputAxis, dimensions: Sequence[int]) -> bool:
        return any(self.get_spans(axis, dimension) for dimension in dimensions)

    def _list_calls(self, input_index: int) -> list[LayerCall]:
        return [call for call in self._flow.calls if call.data.sources & FIRST_INPUT << input_index]

    def _derive_batch(self, axes: list[_InputAxis]) -> list[_InputAxis]:
        """The batch axis is the first of those along which the model mixes least."""
        best: dict[int, tuple[_Mixing, _InputAxis]] = {}
        candidate_roots = defaultdict(set)
        for axis in self._sample_axes:
            mixing = self._classify(axis)
            if mixing is None or (axis.size == 1 and axis.axis > 0):
                continue
            candidate_roots[axis.input_index].add(axis.root)
            if axis.input_index not in best or mixing < best[axis.input_index][0]:
                best[axis.input_index] = mixing, axis
        # An input's only candidate holds its samples even if they are mixed, like a graph's nodes.
        mixed = {index for index, (mixing, _) in best.items() if mixing is _Mixing.MIXED}
        ambiguous = {index for index in mixed if len(candidate_roots[index]) > 1}
        if ambiguous and len(mixed) == len(best):
            raise ValueError(
                f"Cannot derive the batch axis of the inputs, whose shapes are {self._shapes}: "
                "the model mixes elements along every axis. Pass `capture(..., batch_axis=0)` "
                "with the axis that holds the samples, or `batch_axis=None` for one sample."
            )

        def rank(axis: _InputAxis) -> tuple[int, ...]:
            size = math.prod(self._shapes[axis.input_index])
            return axis.input_index in mixed, axis.size == 1, -size

        batch: list[_InputAxis] = []
        covered: list[_InputAxis] = []
        for axis in sorted((best[index][1] for index in best if index not in ambiguous), key=rank):
            is_covered = any(other.spans.get(axis.root) for other in covered)
            if not is_covered and (axis.size > 1 or not batch):
                batch.append(axis)
                # An axis that shares an output with the batch holds positions, in any input.
                outputs = map(_list_dimensions, self._flow.calls)
                shared = [d for output in outputs if self._occurs(axis, output) for d in output]
                covered += [other for other in axes if self._occurs(other, shared)]
        return batch

    def _classify(self, axis: _InputAxis) -> _Mixing | None:
        """`None` for an axis that a layer convolves, or that no layer's output has."""
        calls = self._list_calls(axis.input_index)
        occurs = [self._occurs(axis, _list_dimensions(call)) for call in calls]
        if (axis.size > 1 and not any(occurs)) or self._occurs(axis, self._flow.convolved):
            return None
        # What follows the last layer, such as a contrastive loss, does not count.
        events = functools.reduce(operator.or_, (call.data.mixing for call in calls))
        if self._occurs(axis, [d for bit, d in enumerate(self._flow.mixed) if events >> bit & 1]):
            return _Mixing.MIXED
        loops = [
            loop for loop in self._flow.loops if axis.root == self._graph.find_root(loop.dimension)
        ]
        if any(loop.has_carry for loop in loops):
            return _Mixing.CARRIED
        if axis.size > 1 and not all(occurs):
            return _Mixing.POOLED
        return _Mixing.MAPPED if loops else _Mixing.NONE


def _list_dimensions(call: LayerCall) -> list[int]:
    return [*(loop.dimension for loop in call.loops), *call.output.dimensions]


def has_batch(call: LayerCall, inputs: InputAxes) -> bool:
    return inputs.find_batch(_list_dimensions(call)) is not None


def assign_loop_roles(call: LayerCall, flow: DataFlow, inputs: InputAxes) -> list[Factor]:
    """The role of each `scan` around a call."""
    batch, stack_axes = inputs.find_batch(_list_dimensions(call)), call.stack_axes

    def assign_role(loop: Loop) -> Factor:
        size = flow.graph.sizes[loop.dimension]
        if loop in stack_axes:
            return Factor(size, Role.STACK, parameter_axis=stack_axes[loop])
        if batch and (spans := inputs.get_spans(batch, loop.dimension)):
            return Factor(size, Role.BATCH, batch_stride=spans[0].source_stride)
        return Factor(size, Role.POSITION if inputs.indexes_inputs(loop.dimension) else Role.REPEAT)

    return list(map(assign_role, call.loops))


def assign_output_roles(call: LayerCall, flow: DataFlow, inputs: InputAxes) -> list[Factor]:
    """The factors of a call's output, in memory order, with their roles."""
    batch = inputs.find_batch(_list_dimensions(call))
    factors: list[Factor] = []
    for axis, dimension in enumerate(call.output.dimensions):
        # An output with two batch axes compares pairs of samples. The second holds positions.
        strides = [factor.batch_stride for factor in factors]
        batch_spans = inputs.get_spans(batch, dimension) if batch else []
        batch_spans = [span for span in batch_spans if span.source_stride not in strides]
        spans = [*batch_spans, *call.output.spans[axis]]
        for size, span in factor_axis(spans, flow.graph.sizes[dimension]):
            if span is None:
                factors.append(Factor(size, Role.POSITION, axis))
            elif span in batch_spans:
                factors.append(Factor(size, Role.BATCH, axis, batch_stride=span.source_stride))
            elif isinstance(span.source, tuple):
                factors.append(Factor(size, Role.HEAD, axis, span.source[1]))
    weight_axes = [index for index, factor in enumerate(factors) if factor.role is Role.HEAD]
    if not weight_axes:
        return factors

    # Sorted as in the parameter. Its last axis holds the units, unless the output ends in another.
    weight_axes.sort(key=lambda index: factors[index].parameter_axis or 0)
    unit = len(factors) - 1 if len(factors) - 1 in weight_axes else weight_axes[-1]
    weight_axes.remove(unit)
    # An unshared convolution has weights for each position.
    local = [
        index
        for index in weight_axes
        if inputs.indexes_inputs(call.output.dimensions[factors[index].array_axis])
    ]
    roles = {unit: Role.UNIT} | dict.fromkeys(local, Role.POSITION)
    has_positions = bool(local) or any(factor.role is Role.POSITION for factor in factors)
    first_batch = next((i for i, factor in enumerate(factors) if factor.role is Role.BATCH), 0)
    for order, index in enumerate(weight_axes):
        is_mapped = order < call.vmap_depth
        if index not in local and (is_mapped or index < first_batch or not has_positions):
            roles[index] = Role.UNIT
    return [factor._replace(role=roles.get(i, factor.role)) for i, factor in enumerate(factors)]
