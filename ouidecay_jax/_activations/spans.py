"""Follows an axis through reshapes, which merge it with others or split it."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """The factor `index // stride % size` of an array's axis, which came from a source axis.

    Attributes:
        source: identifies the source axis.
        size: the number of values of the factor.
        stride: its stride in the array's axis.
        source_stride: its stride in the source axis.
    """

    source: Hashable
    size: int
    stride: int = 1
    source_stride: int = 1

    def overlaps(self, other: "Span") -> bool:
        return self.stride == other.stride or max(self.stride, other.stride) < min(
            self.stride * self.size, other.stride * other.size
        )


AxisSpans = tuple[tuple[Span, ...], ...]
"""The spans of each axis of an array."""


def reshape_spans(
    spans: Sequence[Sequence[Span]], shape: Sequence[int], new_shape: Sequence[int]
) -> AxisSpans:
    """The spans after a reshape. One that the new axes do not divide evenly is dropped."""
    result: list[list[Span]] = [[] for _ in new_shape]
    for axis, axis_spans in enumerate(spans):
        for span in axis_spans:
            start = span.stride * math.prod(shape[axis + 1 :])
            pieces = {}
            for new_axis, size in enumerate(new_shape):
                axis_start = math.prod(new_shape[new_axis + 1 :])
                low, high = max(start, axis_start), min(start * span.size, axis_start * size)
                if low >= high:
                    continue
                if high % low or low % axis_start or low % start or axis_start * size % high:
                    break
                source_stride = span.source_stride * low // start
                pieces[new_axis] = Span(span.source, high // low, low // axis_start, source_stride)
            else:
                for new_axis, piece in pieces.items():
                    result[new_axis].append(piece)
    return tuple(map(tuple, result))


def resize_spans(spans: Sequence[Span], size: int, new_size: int) -> tuple[Span, ...]:
    """The spans after a slice, a padding or a concatenation, if one source fills the axis."""
    if size == new_size:
        return tuple(spans)
    if len({span.source for span in spans}) == 1 and math.prod(s.size for s in spans) == size:
        return (Span(spans[0].source, new_size),)
    return ()


def factor_axis(spans: Sequence[Span], size: int) -> list[tuple[int, Span | None]]:
    """Splits an axis into its spans and the factors between them, major first.

    Of two spans that overlap, the earlier one in `spans` is kept.
    """
    kept: list[Span] = []
    for span in spans:
        if not any(span.overlaps(other) for other in kept):
            kept.append(span)
    factors: list[tuple[int, Span | None]] = []
    for span in sorted(kept, key=lambda span: -span.stride):
        if size % (span.stride * span.size) == 0:
            factors += [(size // (span.stride * span.size), None), (span.size, span)]
            size = span.stride
    return [factor for factor in (*factors, (size, None)) if factor[0] > 1]
