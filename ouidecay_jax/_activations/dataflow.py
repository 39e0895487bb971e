"""Finds the layers of a traced forward pass: each product of a parameter matrix with data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from ouidecay_jax import _compat
from ouidecay_jax._activations import primitives
from ouidecay_jax._activations.dimensions import DimensionGraph, Dimensions
from ouidecay_jax._activations.outputs import advance_calls
from ouidecay_jax._activations.primitives import AxisMap, Shape
from ouidecay_jax._activations.spans import AxisSpans, Span, reshape_spans, resize_spans
from ouidecay_jax._activations.values import (
    EMBEDDING,
    UNKNOWN_DATA,
    LayerCall,
    Location,
    Loop,
    ModelParameter,
    Output,
    Value,
    Weight,
    merge_sources,
    merge_weights,
)


class _Scope(NamedTuple):
    location: Location = ()
    loops: tuple[Loop, ...] = ()
    transforms: tuple[str, ...] = ()


_ROOT_SCOPE = _Scope()


class DataFlow:
    """An abstract interpreter for jaxprs.

    Attributes:
        graph: the dimensions of all arrays.
        tables: the parameters that are indexed by data, as embeddings are.
        used_parameters: the parameters that meet data in any operation.
        features: the dimensions that a layer sums over.
        convolved: the dimensions that a layer convolves.
        mixed: the other dimensions along which elements affect one another.
        loops: every scan.
    """

    def __init__(self) -> None:
        self.graph = DimensionGraph()
        self._calls: list[LayerCall] = []
        self.tables: set[ModelParameter] = set()
        self.used_parameters: set[ModelParameter] = set()
        self.features: list[int] = []
        self.convolved: list[int] = []
        self.mixed: list[int] = []
        self.loops: list[Loop] = []

    @property
    def calls(self) -> list[LayerCall]:
        """The layer calls, in program order."""
        return [call for call in self._calls if not call.is_adapter]

    def create_value(self, shape: Shape, sources: int = 0) -> Value:
        return Value(tuple(map(self.graph.add, shape)), sources, origin=object())

    def create_parameter(self, parameter: ModelParameter) -> Value:
        spans = tuple((Span((parameter, i), size),) for i, size in enumerate(parameter.shape))
        return self.create_value(parameter.shape)._replace(weight=Weight((parameter,), spans))

    def interpret(
        self, jaxpr: Any, arguments: Sequence[Value], scope: _Scope = _ROOT_SCOPE
    ) -> list[Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in _compat.list_constants(jaxpr):
            is_traced = isinstance(constant, jax.core.Tracer)
            values[variable] = self.create_value(_get_shape(variable), UNKNOWN_DATA * is_traced)

        def read(atom: Any) -> Value:
            return self.create_value(_get_shape(atom)) if _compat.is_literal(atom) else values[atom]

        for index, equation in enumerate(jaxpr.eqns):
            operands = list(map(read, equation.invars))
            if bodies := _compat.list_bodies(equation):
                transforms = scope.transforms + _compat.list_transforms(equation)
                inner = _Scope((*scope.location, index), scope.loops, transforms)
                results = self._interpret_bodies(equation, bodies, operands, inner)
            else:
                results = [self._apply(equation, operands, v, scope) for v in equation.outvars]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _interpret_bodies(
        self, equation: Any, bodies: list[tuple[Any, int]], operands: list[Value], scope: _Scope
    ) -> list[Value]:
        name, first_call = equation.primitive.name, len(self._calls)
        if name == "scan":
            return self._interpret_scan(equation, bodies[0][0], operands, scope)
        if name in _compat.INLINE_CALLS or name in _compat.REMAT_CALLS:
            return self.interpret(bodies[0][0], operands, scope)

        # The evaluation does not enter any other primitive, so outputs must be among its results.
        outputs_before = {call: call.output for value in operands for call, _ in value.calls}
        branches = []
        for body, first_operand in bodies:
            arguments = map(self._rebind, operands[first_operand:], body.invars)
            branches.append(self.interpret(body, list(arguments), scope))
        for call, output in outputs_before.items():
            call.output = output
        for call in self._calls[first_call:]:
            call.barrier = name
        is_conditional = name in ("cond", "while")
        results = []
        for variable, *alternatives in zip(equation.outvars, *branches, strict=True):
            result = self._rebind(alternatives[0], variable)
            if is_conditional:
                for other in alternatives[1:]:
                    self.graph.link_all(result.dimensions, other.dimensions)
                result = merge_sources(result.dimensions, [*alternatives, *operands])
            for call, spans in result.calls:
                if call.barrier:
                    call.barrier = None
                    call.output = Output(scope.location[:-1], variable, result.dimensions, spans)
            results.append(result)
        return results

    def _rebind(self, value: Value, variable: Any) -> Value:
        """`value` with the shape of `variable`, which differs across a `shard_map`."""
        shape, new_shape = self._get_sizes(value.dimensions), _get_shape(variable)
        if shape == new_shape:
            return value
        dimensions = self.create_value(new_shape).dimensions
        self.graph.link_all(value.dimensions, dimensions)

        def resize(spans: AxisSpans) -> AxisSpans:
            return tuple(map(resize_spans, spans, shape, new_shape))

        weight = value.weight and value.weight._replace(spans=resize(value.weight.spans))
        calls = tuple((call, resize(spans)) for call, spans in value.calls)
        return value._replace(dimensions=dimensions, weight=weight, calls=calls)

    def _interpret_scan(
        self, equation: Any, body: Any, operands: list[Value], scope: _Scope
    ) -> list[Value]:
        constant_count, carry_count = _compat.count_scan_operands(equation)
        carried = slice(constant_count, constant_count + carry_count)
        loop = Loop(self.graph.add(equation.params["length"]), carry_count > 0)
        self.loops.append(loop)
        arguments = operands[:constant_count]
        for value, before, after in zip(
            operands[carried], body.invars[carried], body.outvars, strict=False
        ):
            # A later iteration may depend on any operand.
            arguments.append(
                value if before is after else merge_sources(value.dimensions, operands)
            )
        for value in operands[carried.stop :]:
            self.graph.link(loop.dimension, value.dimensions[0])
            if weight := value.weight:
                scanned = weight.scanned + tuple((loop, span.source) for span in weight.spans[0])
                weight = weight._replace(spans=weight.spans[1:], scanned=scanned)
            arguments.append(
                Value(value.dimensions[1:], value.sources, value.mixing, object(), weight)
            )
        results = self.interpret(body, arguments, scope._replace(loops=(*scope.loops, loop)))
        for index, result in enumerate(results):
            if index >= carry_count:
                results[index] = merge_sources((loop.dimension, *result.dimensions), [result])
            elif result is not (initial := arguments[constant_count + index]):
                self.graph.link_all(initial.dimensions, result.dimensions)
                results[index] = merge_sources(result.dimensions, [result, initial])
        return results

    def _apply(self, equation: Any, operands: list[Value], variable: Any, scope: _Scope) -> Value:
        """The value of one result of a primitive that has no body."""
        name, shape = equation.primitive.name, _get_shape(variable)
        shapes = list(map(_get_shape, equation.invars))
        axis_map = primitives.map_axes(name, equation.params, shapes, shape)
        if name in primitives.OPAQUE_CALLS and any(value.matrices for value in operands):
            axis_map = AxisMap([])
        result = merge_sources(self._link_result(equation, operands, axis_map, shape), operands)
        if name.startswith(("random_", "rng_")):
            result = result._replace(sources=result.sources | UNKNOWN_DATA)

        def move(index: int, spans: AxisSpans) -> AxisSpans:
            if name == "reshape":
                order = equation.params.get("dimensions") or range(len(spans))
                old_shape = [shapes[index][axis] for axis in order]
                return reshape_spans([spans[axis] for axis in order], old_shape, shape)
            moved: list[tuple[Span, ...]] = [()] * len(shape)
            for operand, axis, result_axis in axis_map.links:
                size = shapes[operand][axis]
                if operand == index and (size > 1 or shape[result_axis] == 1):
                    moved[result_axis] = resize_spans(spans[axis], size, shape[result_axis])
            return tuple(moved)

        weights = {
            index: value.weight._replace(spans=move(index, value.weight.spans))
            for index, value in enumerate(operands)
            if value.weight
        }
        if result.is_data:
            self.used_parameters.update(p for w in weights.values() for p in w.parameters)
        output = Output(scope.location, variable, result.dimensions, ())
        if name in primitives.PRODUCTS or name in primitives.OPAQUE_CALLS:
            scope = scope._replace(transforms=scope.transforms + _compat.list_transforms(equation))
            return self._apply_product(operands, weights, axis_map, result, output, scope)

        result = self._mix(result, operands, axis_map.mixed)
        calls = [
            [(call, move(index, spans)) for call, spans in value.calls]
            for index, value in enumerate(operands)
            if name in primitives.LINEAR or name in primitives.SUMS
        ]
        if any(calls):
            result = result._replace(calls=advance_calls(equation, operands, calls, output))
        return self._propagate_weights(name, operands, weights, result) if weights else result

    def _link_result(
        self, equation: Any, operands: list[Value], axis_map: AxisMap, shape: Shape
    ) -> Dimensions:
        dimensions = tuple(map(self.graph.add, shape))
        for operand, axis, result_axis in axis_map.links:
            self.graph.link(operands[operand].dimensions[axis], dimensions[result_axis])
        name = equation.primitive.name
        if name == "reshape" and math.prod(shape) > 0:
            before = operands[0].dimensions
            order = equation.params.get("dimensions") or range(len(before))
            self.graph.add_reshape(tuple(before[axis] for axis in order), dimensions)
        elif name == "gather" and operands[0].is_data and not operands[1].is_data:
            # As in `x[jnp.arange(batch), 0]`, where constant indices enumerate an axis.
            collapsed = equation.params["dimension_numbers"].collapsed_slice_dims
            pair = [operands[0].dimensions[axis] for axis in collapsed[:1]]
            pair += operands[1].dimensions[:-1][:1]
            if len(pair) == 2 and len(set(self._get_sizes(pair))) == 1:
                self.graph.link(*pair)
        return dimensions

    def _mix(self, result: Value, operands: list[Value], axes: Sequence[tuple[int, int]]) -> Value:
        for operand, axis in axes:
            if operands[operand].is_data:
                result = result._replace(mixing=result.mixing | 1 << len(self.mixed))
                self.mixed.append(operands[operand].dimensions[axis])
        return result

    def _apply_product(
        self,
        operands: list[Value],
        weights: dict[int, Weight],
        axis_map: AxisMap,
        result: Value,
        output: Output,
        scope: _Scope,
    ) -> Value:
        result = result._replace(origin=object())
        candidates = [index for index in reversed(weights) if operands[index].matrices]
        if not candidates or len(operands) < 2:
            summed = [operands[operand].dimensions[axis] for operand, axis in axis_map.contracted]
            self.graph.link_all(summed[: len(summed) // 2], summed[len(summed) // 2 :])
            return self._mix(result, operands, axis_map.contracted + axis_map.mixed)
        index = min(
            candidates,
            key=lambda i: (operands[i].is_data, operands[i].matrices[0].name != "kernel"),
        )
        weight = operands[index]
        data = max(operands[:index] + operands[index + 1 :], key=lambda value: value.is_data)
        self.features += [operands[i].dimensions[a] for i, a in axis_map.contracted if i != index]
        self.convolved += [operands[i].dimensions[a] for i, a in axis_map.mixed if i != index]
        if "transpose" in scope.transforms:
            return result  # The model differentiates itself, and this is its backward pass.
        output = output._replace(spans=weights[index].spans)
        call = LayerCall(
            weight, data, weight.matrices, scope.loops, scope.transforms.count("vmap"), output
        )
        self._calls.append(call)
        result = result._replace(calls=((call, output.spans),))
        is_factored = (
            len(candidates) == 2
            and not result.is_data
            and weight.matrices[0].name != "kernel"
            and not any(each.is_factored for each in weights.values())
        )
        if is_factored:
            merged = merge_weights(list(weights.values()))
            return result._replace(weight=merged._replace(is_factored=True))
        return result

    def _propagate_weights(
        self, name: str, operands: list[Value], weights: dict[int, Weight], result: Value
    ) -> Value:
        weight = merge_weights(list(weights.values()))
        if not result.is_data:
            return result._replace(weight=weight)
        if name in ("gather", "dynamic_slice") and 0 in weights and not operands[0].is_data:
            if sum(span.size > 1 for spans in weight.spans for span in spans) > 1:
                return result._replace(weight=weight)  # Each sample selects an expert's matrix.
            self.tables.update(weight.matrices)
            return result._replace(sources=result.sources | EMBEDDING)
        # A kernel that the data modulates is still a kernel.
        is_kernel = any(p.name == "kernel" for p in weight.matrices)
        is_modulated = is_kernel or any(operands[index].is_data for index in weights)
        return (
            result._replace(weight=weight) if name in primitives.LINEAR and is_modulated else result
        )

    def _get_sizes(self, dimensions: Sequence[int]) -> Shape:
        return tuple(self.graph.sizes[dimension] for dimension in dimensions)


def _get_shape(variable: Any) -> Shape:
    return tuple(getattr(variable.aval, "shape", ()))
