"""Turns the output of one layer call into a `Sample`, given the role of each axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ouidecay_jax._activations.axes import Factor, Role
from ouidecay_jax._activations.sampling import LayerSource, Sample, align_mask, encode_signs
from ouidecay_jax._activations.values import LayerCall
from ouidecay_jax._tree import parse_path


class LayerReader:
    """Samples one call of a layer.

    Args:
        loops: the scans around the call, outermost first.
        factors: the factors of its output, in memory order.
        valid: the mask for padding, with the batch on axis 0.
    """

    def __init__(
        self, loops: Sequence[Factor], factors: Sequence[Factor], valid: ArrayLike | None
    ) -> None:
        self._loops, self._factors = list(loops), list(factors)
        self._rows = _sort_batch(factors)
        self._positions = _find(factors, Role.POSITION, Role.HEAD)
        self._units = sorted(
            _find(factors, Role.UNIT), key=lambda index: factors[index].parameter_axis or 0
        )
        self._valid = None if valid is None else self._align_mask(jnp.asarray(valid))

    def read(self, values: jax.Array, loop_indices: tuple[Any, ...]) -> jax.Array:
        """The codes of one iteration of the loops."""
        shape = tuple(factor.size for factor in self._factors)
        groups = (tuple(self._rows), tuple(self._positions), tuple(self._units))
        valid = self._valid
        if valid is not None:
            for index in loop_indices:
                valid = valid[index if len(valid) > 1 else 0]
        return encode_signs(values, valid, shape, groups)

    def build_sample(self, codes: jax.Array, call: LayerCall) -> Sample:
        """Wraps the codes that the loops have stacked."""
        stack = _find(self._loops, Role.STACK)
        end = len(self._loops)
        codes = jnp.moveaxis(codes, stack, range(end - len(stack), end))
        source = LayerSource(
            parse_path([call.layer]),
            tuple(parameter.path for parameter in call.parameters),
            tuple((self._loops[i].parameter_axis, self._loops[i].size) for i in stack),
            tuple((self._factors[i].parameter_axis, self._factors[i].size) for i in self._units),
        )
        return Sample(codes, source)

    def _align_mask(self, valid: jax.Array) -> jax.Array:
        """Gives the mask an axis for each loop and each factor, of size 1 where it is constant."""
        factors = [*self._loops, *self._factors]
        # A loop over another sequence than the mask's sees only which samples are real.
        tokens = [
            index
            for index in _find(factors, Role.POSITION)
            if index >= len(self._loops) or factors[index].size in valid.shape[1:2]
        ]
        return align_mask(valid, [factor.size for factor in factors], _sort_batch(factors), tokens)


def _find(factors: Sequence[Factor], *roles: Role) -> list[int]:
    return [index for index, factor in enumerate(factors) if factor.role in roles]


def _sort_batch(factors: Sequence[Factor]) -> list[int]:
    return sorted(_find(factors, Role.BATCH), key=lambda index: -factors[index].batch_stride)
