"""The values of `--optimizer`. It imports optax on first use, to keep `--help` quick."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import optax

    from ouidecay_jax.experiments.config import Recipe


@dataclass(frozen=True)
class BaseOptimizer:
    """An optimizer without its decay and its learning rate.

    Attributes:
        build: returns the transformation from gradients to the update direction.
        coupled: the decay is added to the gradient, ahead of that transformation.
    """

    build: Callable[[Recipe], optax.GradientTransformation]
    coupled: bool = False


def _build_adam(recipe: Recipe) -> optax.GradientTransformation:
    import optax

    return optax.scale_by_adam(*recipe.betas)


OPTIMIZERS = {
    "adamw": BaseOptimizer(_build_adam),
    "adam": BaseOptimizer(_build_adam, coupled=True),
}
