"""One run, from its recipe to its directory."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.errors import DivergenceError, InputError
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.training import checkpoints
from ouidecay_jax.experiments.training.history import Row
from ouidecay_jax.experiments.training.record import RunRecord
from ouidecay_jax.experiments.training.run_directory import RunDirectory
from ouidecay_jax.experiments.training.state import State, build_optimizer
from ouidecay_jax.experiments.training.trainer import StepCallback, Trainer

SECONDS_BETWEEN_CHECKPOINTS = 30
_LOSS_TOLERANCE = 0.02  # Allows for rounding on other hardware.


def train(
    recipe: Recipe,
    task: Task,
    path: Path,
    on_epoch: Callable[[list[Row]], object] = lambda history: None,
    on_step: StepCallback = lambda step, total: None,
) -> list[Row]:
    """Trains into the directory `path`, from its last checkpoint if any. Returns the history."""
    directory = RunDirectory(path, is_writer=jax.process_index() == 0)
    trainer = Trainer(recipe, task, _read_epoch_steps(directory, recipe, task))
    shapes = trainer.trace_state()  # First, so that invalid settings create no directory.
    with directory.lock():
        _claim_directory(directory, trainer, shapes)
        if directory.is_finished:
            return directory.read_history()
        state, history = _restore_last(directory, trainer, shapes)
        state = state or trainer.programs.init(trainer.run_inputs)
        directory.write_history(history)  # Epochs after the checkpoint are trained again.
        saved_at = time.monotonic()
        with closing(checkpoints.CheckpointWriter(directory.checkpoint_path, history)) as writer:
            for epoch in range(len(history) + 1, recipe.epochs + 1):
                state, row = trainer.run_epoch(state, epoch, on_step)
                history.append(row)
                directory.append_row(row)
                if not math.isfinite(row["train_loss"]):
                    raise DivergenceError(
                        f"The loss became {row['train_loss']} in epoch {epoch} of {path}. "
                        "Lower --learning-rate or --weight-decay."
                    )
                is_due = _broadcast_flag(time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS)
                writer.add_epoch(state, save=is_due or epoch == recipe.epochs)
                saved_at = time.monotonic() if is_due else saved_at
                on_epoch(history)
        directory.mark_finished()
    return history


def _read_epoch_steps(directory: RunDirectory, recipe: Recipe, task: Task) -> int | None:
    """Runs that began in format 1 have shorter epochs if they hold out examples."""
    stored = directory.read_record()
    if stored is None or stored.list_differences(recipe, task):
        return None
    has_checkpoint = checkpoints.list_epochs(directory.checkpoint_path)
    return int(directory.read_history(1)[0]["step"]) if has_checkpoint else None


def _claim_directory(directory: RunDirectory, trainer: Trainer, shapes: State) -> None:
    """Writes run.json, or upgrades that of format 1. Raises if it describes another run."""
    stored = directory.read_record()
    multihost_utils.sync_global_devices("record read")
    differences = stored.list_differences(trainer.recipe, trainer.task) if stored else []
    if stored and not stored.content_digest and not differences:
        # Format 1 has no digest of the validation data, so its last result is computed again.
        state, history = _restore_last(directory, trainer, shapes)
        if state:
            actual, expected = trainer.evaluate(state)[0], history[-1]["val_loss"]
            if not np.isclose(actual, expected, _LOSS_TOLERANCE, 1e-4, equal_nan=True):
                differences = [f"the validation data has changed: its loss was {expected:.4f}"]
    if differences:
        raise InputError(
            f"{directory.path} holds another run ({'; '.join(differences)}). Choose another --out."
        )
    if not stored or not stored.content_digest:
        record = RunRecord.describe(trainer.recipe, trainer.task, trainer.evaluation_batch_size)
        directory.write_record(record)
    multihost_utils.sync_global_devices("record written")


def _restore_last(
    directory: RunDirectory, trainer: Trainer, shapes: State
) -> tuple[State | None, list[Row]]:
    epoch = max(checkpoints.list_epochs(directory.checkpoint_path), default=0)
    if not epoch:
        return None, []
    optimizer = build_optimizer(trainer.recipe, trainer.total_steps)
    state = checkpoints.restore_state(directory.checkpoint_path, epoch, shapes, optimizer)
    return state, directory.read_history(epoch)


def _broadcast_flag(flag: bool) -> bool:
    """Each process has its own clock, and all must save together."""
    return bool(multihost_utils.broadcast_one_to_all(np.bool_(flag)))
