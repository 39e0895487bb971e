import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ouidecay_jax._activations.spans import Span, reshape_spans

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)


@settings(max_examples=100)
@given(shapes, st.data())
def test_reshaped_spans_give_the_original_index_or_are_dropped(shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    factors = data.draw(st.permutations(shape))
    split = data.draw(st.integers(0, len(shape)))
    new_shape = [math.prod(factors[:split]), *factors[split:]]
    spans = [[Span("batch", size)] if index == axis else [] for index, size in enumerate(shape)]
    moved = reshape_spans(spans, shape, new_shape)
    if list(factors) == shape and shape[axis] > 1:
        assert any(moved)
    if any(moved):
        actual = sum(
            indices // span.stride % span.size * span.source_stride
            for indices, axis_spans in zip(np.indices(new_shape), moved, strict=True)
            for span in axis_spans
        )
        np.testing.assert_array_equal(actual, np.indices(shape)[axis].reshape(new_shape))
