"""A run's state, and the optimizer that it belongs to."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.methods import METHODS, Context


class State(NamedTuple):
    """What a checkpoint holds. The sums restart with each epoch."""

    step: jax.Array
    params: Any
    batch_stats: Any
    opt_state: Any
    loss_sum: jax.Array
    decay_sum: jax.Array

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, "batch_stats": self.batch_stats}


def initialize_state(
    model: nn.Module, optimizer: optax.GradientTransformation, inputs: Any, seed: Any
) -> State:
    # This generator compiles several times faster than JAX's default.
    variables = model.init(jax.random.key(seed, impl="rbg"), inputs)
    params, zero = variables["params"], jnp.zeros((), jnp.float32)
    batch_stats = variables.get("batch_stats", {})
    return State(jnp.zeros((), jnp.int32), params, batch_stats, optimizer.init(params), zero, zero)


def build_schedule(recipe: Recipe, total_steps: int) -> optax.Schedule:
    requested = total_steps // 20 if recipe.warmup_steps is None else recipe.warmup_steps
    warmup = min(requested, total_steps // 2)
    peak, final = recipe.learning_rate, recipe.final_learning_rate
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, total_steps, final)


def build_optimizer(
    recipe: Recipe, total_steps: int, seed: Any = None, weight_decay: Any = None
) -> optax.GradientTransformationExtraArgs:
    """`seed` and `weight_decay` replace the recipe's, and may be traced."""
    key = jax.random.key(recipe.seed if seed is None else seed)
    decay = recipe.weight_decay if weight_decay is None else weight_decay
    context = Context(recipe, total_steps, build_schedule(recipe, total_steps), decay, key)
    return METHODS[recipe.method].build_optimizer(context)
