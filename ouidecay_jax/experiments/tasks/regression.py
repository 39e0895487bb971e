"""Regression from feature vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import Dataset, split_examples
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.tasks.classification import load_digit_examples
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing


class Regression(Task):
    input_kind = "features"

    def compute_losses(self, outputs: jax.Array, targets: jax.Array, smoothing: float) -> jax.Array:
        mean = np.array(self.preprocessing.target_mean, np.float32)
        return optax.squared_error(outputs, (targets - mean) / self.preprocessing.target_std)

    def compute_accuracies(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        return jnp.full(len(outputs), jnp.nan)


def load_digit_halves_task(recipe: Recipe) -> Task:
    """Predicts the lower half of a digit from its upper half."""
    images = load_digit_examples()["inputs"].astype(np.float32) / 255
    upper, lower = images.reshape(len(images), 2, -1).transpose(1, 0, 2)
    return _build_task(upper, lower, recipe)


def load_diabetes_task(recipe: Recipe) -> Task:
    from sklearn.datasets import load_diabetes

    inputs, targets = load_diabetes(return_X_y=True)
    return _build_task(inputs.astype(np.float32), targets[:, None].astype(np.float32), recipe)


def _build_task(inputs: np.ndarray, targets: np.ndarray, recipe: Recipe) -> Task:
    examples = {"inputs": inputs, "targets": targets}
    splits = split_examples(examples, recipe.train_size, recipe.val_size)
    dataset = Dataset(*splits, targets.shape[1])
    preprocessing = Preprocessing.fit(
        dataset.probe["inputs"],
        target_mean=tuple(dataset.probe["targets"].mean(0).tolist()),
        target_std=float(dataset.probe["targets"].std()),
    )
    return Regression(dataset, preprocessing)
