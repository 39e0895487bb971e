"""Groups the axes of all arrays of a forward pass into dimensions that index the same thing."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ouidecay_jax._activations.spans import Span, reshape_spans, resize_spans

Dimensions = tuple[int, ...]


class DimensionGraph:
    """A union-find structure over dimensions, with the reshapes and resizes between them.

    Its relations have no direction. So the initial state of a recurrent cell, which does not
    depend on the inputs, still gets their batch axis from the sum that it enters later.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._parents: list[int] = []
        self._relations: list[tuple[Dimensions, Dimensions]] = []

    def add(self, size: int) -> int:
        self.sizes.append(size)
        self._parents.append(len(self._parents))
        return self._parents[-1]

    def find_root(self, dimension: int) -> int:
        while self._parents[dimension] != dimension:
            self._parents[dimension] = self._parents[self._parents[dimension]]
            dimension = self._parents[dimension]
        return dimension

    def link(self, first: int, second: int) -> None:
        """Records that two dimensions correspond. A size of 1 that is broadcast does not."""
        if self.sizes[first] == self.sizes[second]:
            self._parents[self.find_root(second)] = self.find_root(first)
        elif min(self.sizes[first], self.sizes[second]) > 1:
            self._relations.append(((first,), (second,)))

    def link_all(self, first: Sequence[int], second: Sequence[int]) -> None:
        for pair in zip(first, second, strict=False):
            self.link(*pair)

    def add_reshape(self, before: Dimensions, after: Dimensions) -> None:
        self._relations.append((before, after))

    def propagate(self, dimension: int, source: Hashable) -> dict[int, list[Span]]:
        """Where `dimension` occurs: its spans in each root dimension."""
        spans: dict[int, list[Span]] = defaultdict(list)
        spans[self.find_root(dimension)].append(Span(source, self.sizes[dimension]))
        relations = [
            (tuple(map(self.find_root, first)), tuple(map(self.find_root, second)))
            for first, second in self._relations
        ]
        relations += [(second, first) for first, second in reversed(relations)]
        has_changed = True
        while has_changed:
            has_changed = False
            for before, after in relations:
                if not any(root in spans for root in before):
                    continue
                for root, new in zip(after, self._move(spans, before, after), strict=True):
                    for span in new:
                        if not any(map(span.overlaps, spans[root])):
                            spans[root].append(span)
                            has_changed = True
        return dict(spans)

    def _move(
        self, spans: dict[int, list[Span]], before: Dimensions, after: Dimensions
    ) -> Sequence[Sequence[Span]]:
        shape, new_shape = ([self.sizes[root] for root in roots] for roots in (before, after))
        old = [spans.get(root, []) for root in before]
        if math.prod(shape) == math.prod(new_shape):
            return reshape_spans(old, shape, new_shape)
        return [resize_spans(old[0], shape[0], new_shape[0])]
