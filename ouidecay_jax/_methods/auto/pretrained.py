"""Tells trained weights from randomly initialized ones."""

import functools
import math
import re
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax._devices import compute_replicated
from ouidecay_jax._tree import Layout, Mask, Parameter
from ouidecay_jax._tree.masks import apply_mask

Pretrained = bool | Mask

_NORMALIZATION_SCALE = re.compile(r"(.*_)?(scale|gamma|weight)")
_MAX_AXIS_SIZE = 256  # A block of a matrix shows its correlations too, at a bounded cost.
# In standard deviations of a random matrix's score.
_LAYER_THRESHOLD, _MEDIAN_THRESHOLD = 6.0, 3.0


def check_pretrained(pretrained: Pretrained) -> None:
    if isinstance(pretrained, str | float) or type(pretrained) is int:
        raise TypeError(
            "`pretrained` must be None, a boolean, a tree of booleans or a function that returns "
            f"one: got {pretrained!r}."
        )


def find_pretrained_layers(pretrained: Pretrained, params: Any, layout: Layout) -> jax.Array:
    """The layers that the argument `pretrained` selects or, if it is `None`, that look trained."""
    if pretrained is None:
        detect = functools.partial(_detect_pretrained, layout=layout)
        return compute_replicated(detect, jax.tree.leaves(params))
    paths = [parameter.path for parameter in layout.parameters]
    flags = apply_mask(pretrained, params, paths, name="pretrained")
    selected = np.zeros(len(layout.layer_indices), bool)
    for parameter in layout.parameters:
        if parameter.decayed and flags[parameter.path]:
            selected[layout.get_layer_indices(parameter)] = True
    return jnp.asarray(selected)


def _detect_pretrained(weights: list[jax.Array], layout: Layout) -> jax.Array:
    """Evidence that the model is trained counts for all of its layers.

    A false positive only reduces the decay, whereas a false negative erodes trained weights.
    """
    blocks = defaultdict(list)
    has_trained_scale = jnp.array(False)
    for parameter, weight in zip(layout.parameters, weights, strict=True):
        if parameter.decayed and parameter.matrix:
            matrices = _extract_matrices(parameter, weight)
            blocks[matrices.shape[1:]].append((layout.get_layer_indices(parameter), matrices))
        elif not parameter.matrix and _NORMALIZATION_SCALE.fullmatch("".join(parameter.path[-1:])):
            # A normalization's scale starts as a constant.
            scale = parameter.move_stack_axes_first(weight).reshape(
                math.prod(parameter.stack_shape), -1
            )
            has_trained_scale |= jnp.any(scale != scale[:, :1])
    # Matrices of one shape share their operations, so a deep model compiles no more of them.
    scores = jnp.full(len(layout.layer_indices), -jnp.inf, jnp.float32)
    for group in blocks.values():
        indices, group_matrices = zip(*group, strict=True)
        group_scores = _score_matrices(jnp.concatenate(group_matrices))
        scores = scores.at[np.concatenate(indices)].max(group_scores)
    # The median exceeds the threshold if most scores do. A constant matrix has no score.
    is_mostly_trained = 2 * jnp.sum(scores > _MEDIAN_THRESHOLD) > jnp.sum(scores > -jnp.inf)
    return (scores > _LAYER_THRESHOLD) | is_mostly_trained | has_trained_scale


def _extract_matrices(parameter: Parameter, weight: jax.Array) -> jax.Array:
    """A block of each slice, as `(slices, rows, columns)` with at least as many rows as columns."""
    stacked = parameter.move_stack_axes_first(weight)
    shape = [min(size, _MAX_AXIS_SIZE) for size in stacked.shape[len(parameter.stack_axes) :]]
    # Libraries order a kernel's axes differently, so take the squarest matrix.
    row_count, column_count = min(
        ((math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))),
        key=sum,
    )
    block = jnp.real(stacked[(..., *map(slice, shape))]).astype(jnp.float32)
    matrices = block.reshape(-1, row_count, column_count)
    return matrices if row_count >= column_count else matrices.mT


def _score_matrices(matrices: jax.Array) -> jax.Array:
    """The z-score of each spectrum's fourth moment, against independent entries."""
    _, row_count, column_count = matrices.shape
    is_constant = jnp.all(matrices == matrices[:, :1, :1], (1, 2))
    centered = matrices - matrices.mean((1, 2), keepdims=True)
    norm = jnp.linalg.norm(centered, axis=(1, 2), keepdims=True)
    normalized = centered / jnp.where(norm > 0, norm, 1)
    moment = jnp.square(normalized.mT @ normalized).sum((1, 2))
    ratio = moment * (row_count * column_count / (row_count + column_count + 1))
    return jnp.where(is_constant, -jnp.inf, (ratio - 1) * (row_count + column_count) / 2)
