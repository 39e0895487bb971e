"""Each test fails if JAX or Flax moves a private name that `_compat` relies on."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

from ouidecay_jax import _compat
from support import KEY


@pytest.mark.parametrize("is_used", [False, True])
def test_uses_argument_ignores_tracers_in_the_closure(is_used):
    results = []

    def step(outer):
        function = jax.jit(lambda tree: outer * (tree["b"] if is_used else 2.0))
        results.append(_compat.uses_argument(function.trace({"a": outer, "b": outer})))

    jax.eval_shape(step, 1.0)
    assert results == [is_used]


def count_linen_traces(*, disable_cache=False, get_mutable=lambda: False):
    traces = []

    @nn.jit
    class Inner(nn.Module):
        def __call__(self, x):
            traces.append(x.shape)
            return x

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            if disable_cache:
                _compat.disable_linen_trace_cache(self)
            return Inner()(x)

    for _ in range(2):
        Outer().apply({}, jnp.ones(1), mutable=get_mutable())
    return len(traces)


def test_linen_jit_retraces_after_its_cache_is_disabled():
    assert count_linen_traces() == 1
    assert count_linen_traces(disable_cache=True) == 2


def test_linen_jit_retraces_for_a_unique_collection():
    assert count_linen_traces(get_mutable=lambda: ["fixed"]) == 1
    assert count_linen_traces(get_mutable=lambda: [_compat.make_unique_collection_name()]) == 2


def test_a_patched_nnx_module_survives_a_transform_and_is_restored():
    class Patched(nnx.Linear):
        def __call__(self, x):
            return self.extra[...]

    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(KEY))
    graphdef = nnx.graphdef(layer)
    restore = _compat.patch_nnx_module(layer, Patched, extra=nnx.Intermediate(jnp.array(7)))
    assert nnx.jit(lambda layer: layer(None))(layer) == 7
    restore()
    assert nnx.graphdef(layer) == graphdef
