"""The compiled programs of a run."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.base import Batch, Task
from ouidecay_jax.experiments.training.feeding import get_sharding, select_batch
from ouidecay_jax.experiments.training.state import State, build_optimizer, initialize_state
from ouidecay_jax.experiments.training.step import TrainingStep


class RunInputs(NamedTuple):
    """What differs between runs that share their programs."""

    seed: Any
    weight_decay: Any
    held_out: Any


class Programs:
    """`init`, `step` and `evaluate` are the jitted forms of the methods below."""

    def __init__(self, recipe: Recipe, task: Task, epoch_steps: int) -> None:
        self._recipe, self._task, self._epoch_steps = recipe, task, epoch_steps
        self._model, self._method = task.build_model(recipe), METHODS[recipe.method]
        self.init = jax.jit(self._init, out_shardings=get_sharding())
        self.step = jax.jit(self._step, donate_argnums=0, out_shardings=get_sharding())
        self.evaluate = jax.jit(self._evaluate, out_shardings=get_sharding())

    def _build_optimizer(self, run: RunInputs) -> optax.GradientTransformationExtraArgs:
        total_steps = self._recipe.epochs * self._epoch_steps
        return build_optimizer(self._recipe, total_steps, run.seed, run.weight_decay)

    def _init(self, run: RunInputs) -> State:
        inputs = self._task.preprocessing.make_example_inputs()
        return initialize_state(self._model, self._build_optimizer(run), inputs, run.seed)

    def _step(self, state: State, run: RunInputs, examples: Batch, rows: jax.Array | None) -> State:
        position = state.step % self._epoch_steps
        key = jax.random.fold_in(jax.random.key(run.seed), state.step)
        augment_key, dropout_key = jax.random.split(key)
        smoothing = self._recipe.label_smoothing
        step = TrainingStep(
            self._model,
            self._method,
            functools.partial(self._task.prepare_training_inputs, self._recipe, augment_key),
            lambda outputs, batch: self._compute_losses(outputs, batch, smoothing).mean(),
            dropout_key,
        )
        loss, params, batch_stats, opt_state = step.apply(
            self._build_optimizer(run),
            state.params,
            state.batch_stats,
            state.opt_state,
            select_batch(examples, rows, position),
            run.held_out,
        )
        decay = _compute_mean_decay(opt_state, run.weight_decay)
        return State(
            step=state.step + 1,
            params=params,
            batch_stats=batch_stats,
            opt_state=opt_state,
            loss_sum=jnp.where(position > 0, state.loss_sum, 0) + loss,
            decay_sum=jnp.where(position > 0, state.decay_sum, 0) + decay,
        )

    def _evaluate(
        self, variables: Any, examples: Batch, rows: jax.Array | None, row: int, count: int
    ) -> jax.Array:
        """The summed loss and accuracy of a batch's first `count` examples. The rest is padding."""
        batch = select_batch(examples, rows, row)
        inputs = self._task.preprocessing.normalize_inputs(batch["inputs"])
        outputs: Any = self._model.apply(variables, inputs, train=False)
        losses = self._compute_losses(outputs, batch, 0.0)
        accuracies = _average_by_example(self._task.compute_accuracies(outputs, batch["targets"]))
        return jnp.where(jnp.arange(len(losses)) < count, jnp.stack([losses, accuracies]), 0).sum(1)

    def _compute_losses(self, outputs: jax.Array, batch: Batch, smoothing: float) -> jax.Array:
        outputs = outputs.astype(jnp.float32)
        return _average_by_example(self._task.compute_losses(outputs, batch["targets"], smoothing))


def _average_by_example(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).mean(1)


def _compute_mean_decay(opt_state: Any, weight_decay: jax.Array) -> jax.Array:
    """The latest step's decay, averaged over layers. For AdaDecay, its base."""
    multiplier = optax.tree.get(opt_state, "multiplier")
    if multiplier is None:
        return weight_decay
    return optax.tree.get(opt_state, "base_decay") * multiplier.mean()


_get_cached_programs = functools.lru_cache(maxsize=4)(Programs)


def get_programs(recipe: Recipe, task: Task, epoch_steps: int) -> Programs:
    """Runs that differ only in seed and base decay compile once."""
    shared = dataclasses.replace(recipe, seed=0, weight_decay=0.0)
    return _get_cached_programs(shared, task, epoch_steps)
