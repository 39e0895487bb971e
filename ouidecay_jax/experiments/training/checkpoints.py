"""Saves and restores a run's best and last checkpoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath

import ouidecay_jax as od
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.training.feeding import get_sharding, replicate
from ouidecay_jax.experiments.training.history import Row, find_best_row
from ouidecay_jax.experiments.training.state import State


def list_epochs(path: Path) -> list[int]:
    """The epochs that have a complete checkpoint, in ascending order."""
    return sorted(ocp.utils.checkpoint_steps(path)) if path.exists() else []


def find_best_epoch(epochs: Sequence[int], history: Sequence[Row]) -> int:
    return int(find_best_row(history[epoch - 1] for epoch in epochs)["epoch"])


def restore_state(
    path: Path, epoch: int, shapes: State, optimizer: optax.GradientTransformation
) -> State:
    """Restores onto all devices. An optimizer state that lacks later fields is migrated."""

    def migrate(stored: dict[str, Any]) -> State:
        opt_state = od.migrate_state(stored["opt_state"], optimizer, stored["params"])
        return State(**stored | {"opt_state": opt_state})

    def describe_array(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=get_sharding())

    item = epath.Path(path, str(epoch), "default")
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            metadata = checkpointer.handler.metadata(item).tree
            if len(jax.tree.leaves(metadata)) == len(jax.tree.leaves(shapes)):
                return checkpointer.restore(item, shapes)
            stored = checkpointer.restore(item, jax.tree.map(describe_array, metadata))
        return jax.jit(migrate, out_shardings=get_sharding())(stored)
    except Exception as error:  # Orbax and TensorStore raise many types.
        raise InputError(f"Cannot read {path / str(epoch)}: {_summarize_error(error)}") from error


class CheckpointWriter:
    """Keeps the best epoch's state in memory until the next save. `history` grows with the run."""

    def __init__(self, path: Path, history: list[Row]) -> None:
        self._path, self._history = path, history
        self._unsaved_best: tuple[int, State] | None = None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self,
            cleanup_tmp_directories=True,
            # A background save would report a full disk only at the next one.
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(path, options=options)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax's `PreservationPolicy`. Its `BestN` cannot rank the checkpoints of format 1."""
        epochs = [checkpoint.step for checkpoint in checkpoints]
        preserved = {max(epochs), find_best_epoch(epochs, self._history)} if epochs else set()
        return [epoch in preserved for epoch in epochs]

    def add_epoch(self, state: State, save: bool) -> None:
        """Call it once the epoch's row is in the history."""
        epoch = len(self._history)
        candidates = [*self._manager.all_steps(), epoch]
        candidates += [self._unsaved_best[0]] if self._unsaved_best else []
        if find_best_epoch(sorted(candidates), self._history) == epoch:
            # A copy, as the next step donates the state's buffers.
            self._unsaved_best = None if save else (epoch, jax.tree.map(np.array, state))
        if save:
            # The best goes first, so that a run that is killed in between resumes from it.
            if self._unsaved_best:
                self._save(self._unsaved_best[0], replicate(self._unsaved_best[1]))
            self._save(epoch, state)
            self._unsaved_best = None

    def _save(self, epoch: int, state: State) -> None:
        try:
            self._manager.save(epoch, args=ocp.args.StandardSave(state))
        except Exception as error:  # Orbax and TensorStore raise many types.
            raise InputError(
                f"Cannot save a checkpoint in {self._path}: {_summarize_error(error)}. Once that "
                "is fixed, repeat the command to resume."
            ) from error

    def close(self) -> None:
        self._manager.close()


def _summarize_error(error: BaseException) -> str:
    """The root cause, without the metadata that TensorStore appends."""
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0].partition(" [source locations")[0]
