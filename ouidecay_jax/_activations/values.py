"""What the analysis of a forward pass records about its arrays, weights and layer calls."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ouidecay_jax._activations.dimensions import Dimensions
from ouidecay_jax._activations.primitives import Shape
from ouidecay_jax._activations.spans import AxisSpans
from ouidecay_jax._tree import Path

# The bits of `Value.sources`. The model's input `i` has the bit `FIRST_INPUT << i`.
UNKNOWN_DATA, EMBEDDING, FIRST_INPUT = 1, 2, 4

Location = tuple[int, ...]
"""The indices of the nested equations that enclose a jaxpr."""


@dataclasses.dataclass(frozen=True, eq=False)
class ModelParameter:
    """A parameter of the traced model. `module` and `name` ignore one-leaf wrappers."""

    path: Path
    module: Path
    name: str
    shape: Shape
    is_matrix: bool
    layer: str


class Loop(NamedTuple):
    """A `scan`. `dimension` indexes its iterations."""

    dimension: int
    has_carry: bool


class Weight(NamedTuple):
    """A value that is computed from parameters and is used in their place.

    Attributes:
        parameters: those parameters.
        spans: which of its axes are theirs. Each source is `(parameter, axis)`.
        scanned: the loop and the source of each axis that a `scan` has removed.
        is_factored: whether it is the product of two matrices, as a merged adapter is.
    """

    parameters: tuple[ModelParameter, ...]
    spans: AxisSpans
    scanned: tuple[tuple[Loop, Any], ...] = ()
    is_factored: bool = False

    @property
    def matrices(self) -> tuple[ModelParameter, ...]:
        """The parameters that still have two axes or more, the largest first."""
        removed = [parameter for _, (parameter, _) in set(self.scanned)]
        matrices = (p for p in self.parameters if p.is_matrix and len(p.shape) > 1 + (p in removed))
        return tuple(sorted(matrices, key=lambda parameter: -math.prod(parameter.shape)))


class Output(NamedTuple):
    """The array that holds a layer's pre-activations, and which of its axes are the weight's."""

    location: Location
    variable: Any
    dimensions: Dimensions
    spans: AxisSpans


@dataclasses.dataclass(eq=False)
class LayerCall:
    """One use of a weight. Its `output` advances past the bias and any low-rank adapter.

    Attributes:
        weight: the weight operand.
        data: the other operand.
        parameters: the matrices whose decay this call governs, the layer's own first.
        loops: the scans around it, outermost first.
        vmap_depth: the number of `vmap`s around it.
        output: where its pre-activations are.
        barrier: the name of an enclosing primitive that its output cannot be returned from.
        has_bias: whether `output` includes the bias.
        is_adapter: whether it is a factor of an adapter, which another call governs.
    """

    weight: "Value"
    data: "Value"
    parameters: tuple[ModelParameter, ...]
    loops: tuple[Loop, ...]
    vmap_depth: int
    output: Output
    barrier: str | None = None
    has_bias: bool = False
    is_adapter: bool = False

    @property
    def layer(self) -> str:
        return self.parameters[0].layer

    @property
    def stack_axes(self) -> dict[Loop, int]:
        """The axis of the layer's matrix that each loop runs over, if it runs over any."""
        scanned = self.weight.weight.scanned if self.weight.weight else ()
        return {loop: axis for loop, (p, axis) in scanned if p is self.parameters[0]}


class Value(NamedTuple):
    """What is known about one array of the forward pass.

    Attributes:
        dimensions: the dimension of each axis.
        sources: a bit mask of what it depends on.
        mixing: a bit mask of the entries of `DataFlow.mixed` that precede it.
        origin: shared by the arrays that derive from one array and from no other data.
        weight: set if it can be the weight of a layer.
        calls: the calls whose output it is, up to linear operations, with their weights' spans.
    """

    dimensions: Dimensions
    sources: int = 0
    mixing: int = 0
    origin: object = None
    weight: Weight | None = None
    calls: tuple[tuple[LayerCall, AxisSpans], ...] = ()

    @property
    def is_data(self) -> bool:
        return self.sources >= FIRST_INPUT

    @property
    def matrices(self) -> tuple[ModelParameter, ...]:
        return self.weight.matrices if self.weight else ()


def merge_sources(dimensions: Dimensions, values: Sequence[Value]) -> Value:
    origins = {value.origin for value in values if value.is_data}
    return Value(
        dimensions,
        functools.reduce(operator.or_, (value.sources for value in values), 0),
        functools.reduce(operator.or_, (value.mixing for value in values), 0),
        origins.pop() if len(origins) == 1 else object(),
    )


def merge_weights(weights: list[Weight]) -> Weight:
    """Each axis keeps the spans of the largest matrix that has any there."""
    if len(weights) == 1:
        return weights[0]
    weights = sorted(weights, key=lambda w: -math.prod(w.matrices[0].shape) if w.matrices else 0)
    return Weight(
        tuple(dict.fromkeys(parameter for w in weights for parameter in w.parameters)),
        tuple(
            next(filter(None, each), ()) for each in zip(*(w.spans for w in weights), strict=True)
        ),
        tuple(dict.fromkeys(entry for w in weights for entry in w.scanned)),
        any(w.is_factored for w in weights),
    )
