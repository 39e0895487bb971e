"""What every task provides to training."""

import dataclasses
from typing import ClassVar

import jax
import optax
from flax import linen as nn

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import Dataset
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.models._registry import MODELS, build_model
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing

Batch = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Task:
    """A data set with its preprocessing, model and loss. By default the targets are labels.

    Equal tasks share their compiled programs, so the examples take no part in the comparison.
    """

    input_kind: ClassVar[str]
    dataset: Dataset = dataclasses.field(compare=False)
    preprocessing: Preprocessing
    output_count: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "output_count", self.dataset.output_count)

    def build_model(self, recipe: Recipe) -> nn.Module:
        """Raises if the recipe's model or augmentation does not suit the inputs."""
        if self.input_kind not in MODELS[recipe.model].input_kinds:
            raise InputError(f"--model {recipe.model} cannot read --data {recipe.data}.")
        if recipe.augmentation != "none" and self.input_kind != "images":
            raise InputError(f"--augmentation needs images, and --data {recipe.data} has none.")
        return build_model(recipe, self.output_count)

    def prepare_training_inputs(self, recipe: Recipe, key: jax.Array, batch: Batch) -> jax.Array:
        return self.preprocessing.normalize_inputs(batch["inputs"])

    def compute_losses(self, outputs: jax.Array, targets: jax.Array, smoothing: float) -> jax.Array:
        """The loss of each target, from float32 outputs."""
        labels = optax.smooth_labels(jax.nn.one_hot(targets, outputs.shape[-1]), smoothing)
        return optax.softmax_cross_entropy(outputs, labels)

    def compute_accuracies(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Whether each target is predicted, or NaN if the task has no accuracy."""
        return outputs.argmax(-1) == targets
