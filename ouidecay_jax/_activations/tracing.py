"""Traces a forward pass whose arguments and results may hold any Python objects."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax._activations.dataflow import DataFlow
from ouidecay_jax._activations.values import FIRST_INPUT, ModelParameter, Value
from ouidecay_jax._tree import Leaf, Path, assign_layers, find_matrices, format_path, list_leaves


class TracedForward(NamedTuple):
    """A forward pass as a jaxpr.

    Attributes:
        jaxpr: it takes `arguments`.
        arguments: the arrays of the model's variables, then those of its inputs.
        build_result: maps the jaxpr's results to the result of the forward pass.
        flow: the data flow of the jaxpr.
        inputs: the values of the inputs in `flow`.
    """

    jaxpr: Any
    arguments: list[Any]
    build_result: Callable[[Sequence[Any]], Any]
    flow: DataFlow
    inputs: list[Value]


def trace_forward(
    forward: Callable[[Any, Any, Any], Any], params: Any, state: Any, inputs: Any
) -> TracedForward:
    """Traces `forward(params, state, inputs)`. The paths of `params` name the layers."""
    # In a traced step, the data is traced too, and a NumPy argument may be used as a constant.
    is_traced = any(_is_data(leaf) and _is_tracer(leaf) for leaf in jax.tree.leaves(inputs))
    weights, fill_params = _partition(params, _is_array)
    state_arrays, fill_state = _partition(state, _is_tracer)
    data, fill_inputs = _partition(
        inputs, lambda leaf: _is_data(leaf) and not (is_traced and isinstance(leaf, np.ndarray))
    )
    result_builders = []

    def flat_forward(weights: list[Any], state_arrays: list[Any], data: list[Any]) -> list[Any]:
        result = forward(fill_params(weights), fill_state(state_arrays), fill_inputs(data))
        arrays, build_result = _partition(result, _is_tracer)
        result_builders.append(build_result)
        return arrays

    jaxpr = jax.make_jaxpr(flat_forward)(weights, state_arrays, data)
    flow = DataFlow()
    leaves = [leaf for leaf in list_leaves(params) if _is_array(leaf.value)]
    values = list(map(flow.create_parameter, _describe_parameters(leaves)))
    values += [flow.create_value(np.shape(array)) for array in state_arrays]
    data_values = [flow.create_value(x.shape, FIRST_INPUT << i) for i, x in enumerate(data)]
    flow.interpret(jaxpr, values + data_values)
    arguments = [*weights, *state_arrays, *data]
    return TracedForward(jaxpr, arguments, result_builders[0], flow, data_values)


def _describe_parameters(leaves: list[Leaf]) -> list[ModelParameter]:
    is_matrix = find_matrices({leaf.path: np.ndim(leaf.value) for leaf in leaves}, leaves)
    layers = assign_layers(is_matrix, {leaf.path: () for leaf in leaves})

    def describe(leaf: Leaf) -> ModelParameter:
        path: Path = leaf.unwrapped_path
        name, layer = format_path(path[-1:]), format_path(layers[leaf.path])
        shape = np.shape(leaf.value)
        return ModelParameter(leaf.path, path[:-1], name, shape, is_matrix[leaf.path], layer)

    return list(map(describe, leaves))


def _partition(
    tree: Any, predicate: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves that satisfy `predicate`, and a function that rebuilds the tree from others."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    selected = [leaf for leaf in leaves if predicate(leaf)]
    rest = {index: leaf for index, leaf in enumerate(leaves) if not predicate(leaf)}

    def fill(replacements: Sequence[Any]) -> Any:
        iterator = iter(replacements)
        indices = range(structure.num_leaves)
        return structure.unflatten([rest[i] if i in rest else next(iterator) for i in indices])

    return selected, fill


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and (
        jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    )


def _is_data(leaf: Any) -> bool:
    """False for scalars, and for PRNG keys, typed or raw."""
    return _is_array(leaf) and leaf.ndim > 0 and (leaf.dtype, leaf.shape) != (np.uint32, (2,))
