"""The names that `--data` takes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.hub import HubSource
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.tasks import classification, language, regression
from ouidecay_jax.experiments.tasks.base import Task

_HUB_SOURCES = {
    "cifar10": HubSource("uoft-cs/cifar10", "img"),
    "cifar100": HubSource("uoft-cs/cifar100", "img", "fine_label"),
    "food101": HubSource("ethz/food101", validation_split="validation"),
    "stanfordcars": HubSource("tanganke/stanford_cars"),
    "fashion-mnist": HubSource("zalando-datasets/fashion_mnist"),
}

TASKS: dict[str, Callable[[Recipe], Task]] = {
    "digits": classification.load_digits_task,
    "digit-halves": regression.load_digit_halves_task,
    "diabetes": regression.load_diabetes_task,
    "python-docs": language.load_python_docs_task,
    **{name: partial(classification.load_hub_task, each) for name, each in _HUB_SOURCES.items()},
}


def load_task(recipe: Recipe) -> Task:
    if recipe.data in TASKS:
        return TASKS[recipe.data](recipe)
    if not Path(recipe.data).is_dir():
        raise InputError(
            f"--data {recipe.data} is neither a directory nor one of {', '.join(TASKS)}."
        )
    return classification.load_directory_task(recipe)
