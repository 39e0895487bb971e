"""Evaluates a jaxpr, and also returns a function of some of its intermediate arrays."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ouidecay_jax import _compat
from ouidecay_jax._activations.values import Location


class Probe(NamedTuple):
    """Applies `read` to an array and to the iteration index of each `scan` around it."""

    location: Location
    variable: Any
    read: Callable[[jax.Array, tuple[Any, ...]], jax.Array]


def evaluate_with_probes(
    jaxpr: Any, arguments: Sequence[Any], probes: Sequence[Probe], *, needs_indices: bool
) -> tuple[list[Any], list[jax.Array]]:
    """The results of `jaxpr`, and of each probe. Every `scan` adds a leading axis to the latter.

    Without `needs_indices`, the probes get `None` for each index, and no `scan` has to count.
    """
    readers = collections.defaultdict(list)
    for index, probe in enumerate(probes):
        readers[probe.location, probe.variable].append(index)
    entered = {p.location[:depth] for p in probes for depth in range(1, len(p.location) + 1)}

    def evaluate(
        jaxpr: Any, arguments: Sequence[Any], location: Location, indices: tuple[Any, ...]
    ) -> tuple[list[Any], dict[int, jax.Array]]:
        values = dict([*_compat.list_constants(jaxpr), *zip(jaxpr.invars, arguments, strict=True)])
        readings: dict[int, jax.Array] = {}

        def read(atom: Any) -> Any:
            return atom.val if _compat.is_literal(atom) else values[atom]

        for index, equation in enumerate(jaxpr.eqns):
            operands = list(map(read, equation.invars))
            with _compat.enter_equation(equation):
                if (*location, index) in entered:
                    results, inner = enter(equation, operands, (*location, index), indices)
                    readings.update(inner)
                else:
                    results = _compat.bind_equation(equation, operands)
            for variable, value in zip(equation.outvars, results, strict=True):
                values[variable] = value
                for reader in readers.get((location, variable), ()):
                    readings[reader] = probes[reader].read(value, indices)
        return list(map(read, jaxpr.outvars)), readings

    def enter(
        equation: Any, operands: list[Any], location: Location, indices: tuple[Any, ...]
    ) -> tuple[Sequence[Any], dict[int, jax.Array]]:
        ((body, _),) = _compat.list_bodies(equation)
        name, params = equation.primitive.name, equation.params
        if name in _compat.INLINE_CALLS:
            return evaluate(body, operands, location, indices)
        if name in _compat.REMAT_CALLS:
            return jax.checkpoint(
                lambda *operands: evaluate(body, operands, location, indices),
                prevent_cse=params["prevent_cse"],
                policy=params["policy"],
            )(*operands)

        constant_count, carry_count = _compat.count_scan_operands(equation)
        constants, rest = operands[:constant_count], operands[constant_count:]

        def iterate(carry: list[Any], inputs: Any) -> Any:
            slices, index = inputs
            arguments = [*constants, *carry, *slices]
            results, readings = evaluate(body, arguments, location, (*indices, index))
            return results[:carry_count], (results[carry_count:], readings)

        counter = np.arange(params["length"], dtype=np.int32) if needs_indices else None
        options = {option: params[option] for option in ("length", "reverse", "unroll")}
        carry, (stacked, readings) = jax.lax.scan(
            iterate, rest[:carry_count], (rest[carry_count:], counter), **options
        )
        return [*carry, *stacked], readings

    results, readings = evaluate(jaxpr, arguments, (), ())
    return results, [readings[index] for index in range(len(probes))]
