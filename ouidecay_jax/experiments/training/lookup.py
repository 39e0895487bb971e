"""Matches a command's settings and data to a stored run."""

import contextlib
from dataclasses import replace
from pathlib import Path

from ouidecay_jax.experiments.config import (
    DATA_SETTINGS,
    Recipe,
    find_changed_settings,
    format_run_name,
)
from ouidecay_jax.experiments.data.images import PixelRange
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.tasks.classification import load_directory_task
from ouidecay_jax.experiments.tasks.presets import FORMER_SETTINGS, RECIPES
from ouidecay_jax.experiments.tasks.registry import TASKS, load_task
from ouidecay_jax.experiments.training.record import RunRecord
from ouidecay_jax.experiments.training.run_directory import RunDirectory


def choose_run_path(parent: Path, recipe: Recipe, task: Task) -> Path:
    """The default directory of a run.

    It gains a suffix if its name is taken by a run on other data, or by a finished run of an
    earlier version of the method.
    """
    path = parent / format_run_name(recipe, task.dataset.identity)
    suffixed = path.with_name(f"{path.name}-{task.dataset.content_digest[:8]}")
    directory = RunDirectory(path)
    if suffixed.exists():
        return suffixed
    if (stored := directory.read_record()) is None:
        return path
    is_outdated = METHODS[recipe.method].changed_since_format_1 and not stored.content_digest
    return (
        suffixed if (is_outdated and directory.is_finished) or not stored.has_data(task) else path
    )


def load_stored_task(recipe: Recipe, stored: RunRecord | None) -> Task:
    """Loads `recipe.data`, with the layout and pixel scaling with which `stored` read it.

    Format 1 records neither. It took unrecognized splits for classes, and scaled by pixel type.
    """
    if stored is None or recipe.data in TASKS or not Path(recipe.data).is_dir():
        return load_task(recipe)
    pixel_ranges: tuple[PixelRange, ...] = (None, "nominal")
    for variant in dict.fromkeys([recipe, replace(recipe, layout="classes")]):
        for pixel_range in pixel_ranges:
            with contextlib.suppress(InputError):
                task = load_directory_task(variant, pixel_range)
                if stored.has_data(task):
                    return task
                if not task.preprocessing.pixel_range:
                    break  # Every image has 8 bits, so the scaling changes nothing.
    return load_task(recipe)


def apply_former_settings(recipe: Recipe, preset: str, stored: Recipe) -> Recipe:
    """Adopts `stored`'s settings if they differ only where the preset has changed since."""
    former = FORMER_SETTINGS.get(preset, {})
    changed = [name for name in find_changed_settings(recipe, stored) if name not in DATA_SETTINGS]
    is_former = all(
        name in former
        and getattr(stored, name) == former[name]
        and getattr(recipe, name) == getattr(RECIPES[preset], name)
        for name in changed
    )
    return replace(recipe, **{name: former[name] for name in changed}) if is_former else recipe


def find_former_run(parent: Path, recipe: Recipe, preset: str, task: Task) -> Path | None:
    """An unfinished run that the same command started under the preset's former settings."""
    pattern = f"{recipe.model}-{recipe.method}-*/run.json"
    for path in sorted(parent.glob(pattern)) if preset in FORMER_SETTINGS else ():
        stored = RunRecord.read(path)
        former = apply_former_settings(recipe, preset, stored.recipe)
        is_match = former != recipe and stored.has_data(task)
        if is_match and not RunDirectory(path.parent).is_finished:
            return path.parent
    return None
