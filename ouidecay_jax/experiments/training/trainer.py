"""Runs a recipe's epochs on a task."""

import itertools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

import ouidecay_jax as od
from ouidecay_jax.experiments.config import MAX_INTEGER, Recipe
from ouidecay_jax.experiments.data.dataset import count_examples, take_examples
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.base import Batch, Task
from ouidecay_jax.experiments.training.feeding import Feed, replicate
from ouidecay_jax.experiments.training.history import Row
from ouidecay_jax.experiments.training.programs import RunInputs, get_programs
from ouidecay_jax.experiments.training.state import State

MAX_PARAMETER_COUNT = 10**9
_MAX_STEPS_IN_FLIGHT = 16

StepCallback = Callable[[int, int], object]
"""Takes the number of steps that have been dispatched, and the run's total."""


class Trainer:
    """A run's batches and programs. It raises if the settings do not suit the data.

    A run that resumes passes the `epoch_steps` with which it began.
    """

    def __init__(self, recipe: Recipe, task: Task, epoch_steps: int | None = None) -> None:
        self.recipe, self.task = recipe, task
        self._method, dataset = METHODS[recipe.method], task.dataset
        order = np.random.RandomState(recipe.seed).permutation(count_examples(dataset.train))
        held_count = _choose_held_out_size(recipe, len(order)) if self._method.needs_held_out else 0
        self._indices = np.sort(order[held_count:])
        self.batch_size = _choose_batch_size(recipe, len(self._indices))
        # Held-out examples do not shorten an epoch, so every method takes the same steps.
        full_steps, remainder = divmod(len(order), _choose_batch_size(recipe, len(order)))
        remainder -= remainder % jax.device_count()
        self._last_batch_size = remainder if recipe.keep_last_batch and remainder > 1 else 0
        self.epoch_steps = epoch_steps or full_steps + bool(self._last_batch_size)
        self.total_steps = self.epoch_steps * recipe.epochs
        self._check_length()
        size, devices = count_examples(dataset.validation), jax.device_count()
        self.evaluation_batch_size = -(-min(size, 4 * self.batch_size) // devices) * devices

        held_out = take_examples(dataset.train, order[:held_count]) if held_count else None
        self.run_inputs = replicate(
            RunInputs(np.int32(recipe.seed), np.float32(recipe.weight_decay), held_out)
        )
        self.programs = get_programs(recipe, task, self.epoch_steps)
        self._train, self._validation = Feed(dataset.train), Feed(dataset.validation)

    def _check_length(self) -> None:
        steps, interval = self.total_steps, self.recipe.interval
        if steps > MAX_INTEGER:
            raise InputError(f"--epochs gives {steps} steps, past the limit of {MAX_INTEGER}.")
        if "interval" in self._method.settings and interval and interval > steps:
            raise InputError(
                f"The run has {steps} steps, so with --interval {interval} its decay would never "
                "adapt. Lower the interval, or pass --interval None to fit it to the run."
            )

    def _iterate_batches(self, epoch: int) -> Iterator[tuple[Batch, jax.Array | None]]:
        order = np.random.RandomState([self.recipe.seed, epoch]).permutation(self._indices)
        full_count = (self.epoch_steps - bool(self._last_batch_size)) * self.batch_size
        full, last = np.split(np.resize(order, full_count + self._last_batch_size), [full_count])
        blocks = [full.reshape(-1, self.batch_size), last[None]]
        return itertools.chain(*(self._train.iterate_batches(b) for b in blocks if b.size))

    def trace_state(self) -> State:
        """The shapes of the run's state. Raises if the model or the method rejects the settings."""
        batch = next(self._iterate_batches(1))
        try:
            shapes = self.programs.init.eval_shape(self.run_inputs)
            count = sum(leaf.size for leaf in jax.tree.leaves(shapes.params))
            if count > MAX_PARAMETER_COUNT:
                raise ValueError(
                    f"The model has {count:,} parameters, past the limit of "
                    f"{MAX_PARAMETER_COUNT:,}. Lower --width, --depth or --image-size."
                )
            return self.programs.step.eval_shape(shapes, self.run_inputs, *batch)
        except ValueError as error:
            raise InputError(f"Invalid settings. {error}") from error

    def train_epoch(
        self, state: State, epoch: int, on_step: StepCallback = lambda step, total: None
    ) -> State:
        first_step = (epoch - 1) * self.epoch_steps + 1
        for step, (examples, rows) in enumerate(self._iterate_batches(epoch), first_step):
            state = self.programs.step(state, self.run_inputs, examples, rows)
            if rows is None and step % _MAX_STEPS_IN_FLIGHT == 0:
                state.step.block_until_ready()  # Or streamed batches would accumulate in memory.
            on_step(step, self.total_steps)
        return state

    def evaluate(self, state: State) -> tuple[float, float]:
        """The mean loss and accuracy over the whole validation split."""
        size, batch_size = count_examples(self.task.dataset.validation), self.evaluation_batch_size
        indices = np.resize(np.arange(size), (-(-size // batch_size), batch_size))
        sums = [
            np.asarray(
                self.programs.evaluate(state.variables, *batch, row, size - row * batch_size)
            )
            for row, batch in enumerate(self._validation.iterate_batches(indices))
        ]
        loss, accuracy = np.sum(sums, 0, dtype=float) / size
        return float(loss), float(accuracy)

    def run_epoch(self, state: State, epoch: int, on_step: StepCallback) -> tuple[State, Row]:
        start = time.perf_counter()
        state = self.train_epoch(state, epoch, on_step)
        val_loss, val_accuracy = self.evaluate(state)
        return state, {
            "epoch": epoch,
            "step": epoch * self.epoch_steps,
            "train_loss": float(state.loss_sum) / self.epoch_steps,
            "val_loss": val_loss,
            "val_accuracy": val_accuracy,
            "mean_decay": float(state.decay_sum) / self.epoch_steps,
            "seconds": time.perf_counter() - start,
            **(od.metrics(state.opt_state) if self._method.get_schedule else {}),
        }


def _choose_held_out_size(recipe: Recipe, example_count: int) -> int:
    """At most two batches, so that evaluating them stays a small fraction of the run's cost."""
    return min(128, max(2 * (recipe.batch_size or 128), 32), max(example_count // 8, 2))


def _choose_batch_size(recipe: Recipe, example_count: int) -> int:
    devices = jax.device_count()
    fitted = min(max(example_count // 8, 8), example_count, 128)
    size = recipe.batch_size or max(fitted // devices, 1) * devices
    if size % devices:
        raise InputError(f"--batch-size {size} does not divide among {devices} devices.")
    if not 2 <= size <= example_count:
        raise InputError(
            f"{example_count} training examples do not fill a batch of {max(size, 2)}."
        )
    return size
