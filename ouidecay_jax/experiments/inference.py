"""Opens a run's directory as a model that can be applied."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import iterate_prefetched
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.models._registry import build_model
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing
from ouidecay_jax.experiments.training import checkpoints
from ouidecay_jax.experiments.training.feeding import get_sharding
from ouidecay_jax.experiments.training.history import Row
from ouidecay_jax.experiments.training.lookup import load_stored_task
from ouidecay_jax.experiments.training.record import RunRecord
from ouidecay_jax.experiments.training.run_directory import RunDirectory
from ouidecay_jax.experiments.training.state import build_optimizer, initialize_state


@dataclass(frozen=True, eq=False)
class TrainedRun:
    """One checkpoint of a run, with all that inference needs.

    Attributes:
        model: the Linen module, called as `model.apply(variables, inputs, train=False)`.
        variables: its `params` and `batch_stats`.
        class_names: by output index. Empty unless the run classifies images.
        preprocessing: decodes an image file, and normalizes raw inputs for `model`.
        opt_state: the optimizer's state at the checkpoint.
        recipe: the run's settings.
        metrics: the checkpoint's row of the history, with `epoch` and `val_accuracy`.
        batch_size: the batch size with which the run was validated.
    """

    model: nn.Module
    variables: dict[str, Any]
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    opt_state: Any
    recipe: Recipe
    metrics: Row
    batch_size: int

    def compute_outputs(self, inputs: Any) -> jax.Array:
        """The model's float32 outputs, in evaluation mode, for a batch of raw inputs."""
        return _apply_model(self.model, self.preprocessing, self.variables, inputs)

    def classify_images(self, paths: Sequence[str | os.PathLike[str]]) -> np.ndarray:
        """The probabilities of the classes, with a row for each image file."""
        if not self.class_names:
            raise InputError(f"The run on --data {self.recipe.data} does not classify images.")
        if not len(paths):
            return np.empty((0, len(self.class_names)), np.float32)
        # The batches have the shape that validation had, so the arithmetic rounds as it did.
        size = min(self.batch_size, len(paths))
        rows = np.resize(np.arange(len(paths)), (-(-len(paths) // size), size))

        def load_batch(indices: np.ndarray) -> np.ndarray:
            return np.stack([self.preprocessing.load_image(Path(paths[i])) for i in indices])

        batches = iterate_prefetched(load_batch, rows)
        logits = np.concatenate([np.asarray(self.compute_outputs(each)) for each in batches])
        return np.asarray(jax.nn.softmax(logits[: len(paths)]))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_model(
    model: nn.Module, preprocessing: Preprocessing, variables: Any, inputs: jax.Array
) -> jax.Array:
    outputs = model.apply(variables, preprocessing.normalize_inputs(inputs), train=False)
    return jnp.asarray(outputs, jnp.float32)


def load_run(
    run_directory: str | os.PathLike[str],
    *,
    checkpoint: Literal["best", "last"] = "best",
    data: str | os.PathLike[str] | None = None,
) -> TrainedRun:
    """Loads a checkpoint that `ouidecay train` or `compare` saved. It changes no file.

    Args:
        run_directory: the directory with the run's `run.json`.
        checkpoint: the one with the lowest validation loss, or the latest.
        data: for a run of format 1, which stores neither class names nor normalization: the data
            that it was trained on. By default, the `--data` that it recorded.

    Raises:
        ValueError: if there is no run or no checkpoint, or `data` is not the run's.
    """
    if checkpoint not in ("best", "last"):
        raise InputError(f'`checkpoint` must be "best" or "last": got {checkpoint!r}.')
    directory = RunDirectory(Path(run_directory))
    record = directory.read_record()
    if record is None:
        raise InputError(f"{run_directory} is not a run's directory: it has no run.json.")
    epochs = checkpoints.list_epochs(directory.checkpoint_path)
    if not epochs:
        raise InputError(f"The run in {run_directory} has not saved a checkpoint yet.")
    history = directory.read_history(epochs[-1])
    epoch = checkpoints.find_best_epoch(epochs, history) if checkpoint == "best" else epochs[-1]
    recipe = record.recipe
    if record.preprocessing:
        class_names, preprocessing = record.class_names, record.preprocessing
    else:
        class_names, preprocessing = _recover_from_data(record, str(data or recipe.data))

    model = build_model(recipe, record.data_identity["outputs"])
    optimizer = build_optimizer(recipe, int(history[0]["step"]) * recipe.epochs)
    initialize = functools.partial(initialize_state, model, optimizer)
    shapes = jax.jit(initialize, out_shardings=get_sharding()).eval_shape(
        preprocessing.make_example_inputs(), recipe.seed
    )
    state = checkpoints.restore_state(directory.checkpoint_path, epoch, shapes, optimizer)
    # On one device, the variables go with inputs of any batch size and placement.
    state = jax.device_put(state, jax.local_devices()[0])
    return TrainedRun(
        model,
        state.variables,
        class_names,
        preprocessing,
        state.opt_state,
        recipe,
        history[epoch - 1],
        record.evaluation_batch_size,
    )


def _recover_from_data(record: RunRecord, data: str) -> tuple[tuple[str, ...], Preprocessing]:
    hint = "A run of format 1 needs the data that it was trained on: pass it as --data, or `data=`."
    try:
        task = load_stored_task(replace(record.recipe, data=data), record)
    except InputError as error:
        raise InputError(f"{error} {hint}") from None
    if not record.has_data(task):
        raise InputError(f"{data} differs from the run's training data. {hint}")
    return task.dataset.class_names, task.preprocessing
