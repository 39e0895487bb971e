"""The values of `--model`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import linen as nn

from ouidecay_jax.experiments import models
from ouidecay_jax.experiments.config import Recipe


@dataclass(frozen=True)
class Architecture:
    """`build` takes a recipe and the number of outputs."""

    build: Callable[[Recipe, int], nn.Module]
    input_kinds: tuple[str, ...] = ("images",)
    max_default_image_size: int = 224


def _build_small(module: Any, recipe: Recipe, output_count: int) -> nn.Module:
    dtype = jnp.dtype(recipe.precision)
    return module(output_count, recipe.width, recipe.depth or 6, recipe.norm, dtype)


def _build_backbone(module: Any, recipe: Recipe, output_count: int) -> nn.Module:
    dtype = jnp.dtype(recipe.precision)
    return module(output_count, recipe.cifar_stem, recipe.depth, dtype, recipe.head_init)


MODELS = {
    "cnn": Architecture(partial(_build_small, models.CNN), max_default_image_size=64),
    "mlp": Architecture(partial(_build_small, models.MLP), ("images", "features"), 64),
    "transformer": Architecture(partial(_build_small, models.Transformer), ("tokens",)),
    "mobilenetv2": Architecture(partial(_build_backbone, models.MobileNetV2)),
    "resnet50": Architecture(partial(_build_backbone, models.ResNet50)),
    "densenet121": Architecture(partial(_build_backbone, models.DenseNet121)),
    "efficientnetb0": Architecture(partial(_build_backbone, models.EfficientNetB0)),
}


def build_model(recipe: Recipe, output_count: int) -> nn.Module:
    return MODELS[recipe.model].build(recipe, output_count)
