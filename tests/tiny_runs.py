"""A run that trains in a fraction of a second. Tests that use it share its compilation."""

import dataclasses
import json
import shutil
from pathlib import Path

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.tasks.registry import load_task
from ouidecay_jax.experiments.training.loop import train

TINY = Recipe(model="mlp", depth=3, epochs=4, train_size=256, batch_size=32, interval=5)
TINY_FLAGS = [
    *("--model", "mlp", "--depth", "3", "--epochs", "4"),
    *("--train-size", "256", "--batch-size", "32", "--interval", "5"),
]


def train_tiny(path, on_epoch=lambda history: None, **settings):
    recipe = dataclasses.replace(TINY, **settings)
    return train(recipe, load_task(recipe), path, on_epoch)


def drop_seconds(history):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in history]


def read_history(path):
    return [json.loads(line) for line in (path / "history.jsonl").read_text().splitlines()]


def copy_stored_run(name, destination):
    return shutil.copytree(Path(__file__).parent / "stored" / name, destination)


def downgrade_to_format_1(path, **changes):
    """Removes from run.json what format 2 added."""
    record = json.loads((path / "run.json").read_text())
    for key in ("content_digest", "inference", "layout", "pixel_range"):
        del record[key]
    (path / "run.json").write_text(json.dumps(record | {"format": 1} | changes))
