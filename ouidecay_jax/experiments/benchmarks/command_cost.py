"""Times the command line's work around a step, against bare loops."""

import contextlib
import dataclasses
import functools
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from ouidecay_jax.experiments.benchmarks.timing import Ratio, interleave_timers, measure_seconds
from ouidecay_jax.experiments.commands import display
from ouidecay_jax.experiments.commands.predict import Predict
from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import take_examples
from ouidecay_jax.experiments.inference import load_run
from ouidecay_jax.experiments.tasks.registry import load_task
from ouidecay_jax.experiments.training.feeding import replicate
from ouidecay_jax.experiments.training.loop import train
from ouidecay_jax.experiments.training.trainer import Trainer

Timer = Callable[[], float]


class CommandCost(NamedTuple):
    seconds: float
    against: str
    ratio: Ratio
    control: Ratio


def _compare_timers(name: str, baseline: Timer, timer: Timer, seconds: float) -> CommandCost:
    baseline(), timer()
    baseline_times, times, control_times = interleave_timers([baseline, timer, baseline], seconds)
    ratio, control = (Ratio.estimate(each / baseline_times) for each in (times, control_times))
    return CommandCost(float(np.median(times)), name, ratio, control)


def _make_timer(function: Callable[..., object], *arguments: Any) -> Timer:
    return lambda: measure_seconds(lambda: function(*arguments))


def _run_python(*arguments: str) -> str:
    return subprocess.check_output([sys.executable, *arguments], text=True)


def _time_help(seconds: float, *command: str) -> CommandCost:
    timer = _make_timer(_run_python, "-m", "ouidecay_jax", *command, "--help")
    return _compare_timers("starting Python", _make_timer(_run_python, "-c", ""), timer, seconds)


def _time_import(seconds: float) -> CommandCost:
    def time_statement(modules: str, statement: str) -> float:
        clock = "time.perf_counter()"
        code = f"import {modules}; t = {clock}; {statement}; print({clock} - t)"
        return float(_run_python("-c", code))

    return _compare_timers(
        "importing optax",
        lambda: time_statement("time", "import optax"),
        lambda: time_statement("time, optax", "from ouidecay_jax import adamw"),
        seconds,
    )


def _time_epoch(seconds: float, recipe: Recipe) -> CommandCost:
    """An epoch of `ouidecay train` with its progress updates, and without its validation."""
    trainer = Trainer(recipe, load_task(recipe))
    batch = replicate(take_examples(trainer.task.dataset.train, np.arange(trainer.batch_size)))
    progress = display.create_progress(display.create_console())
    bar = progress.add_task("")

    def run_bare_loop(state: Any) -> Any:
        for _ in range(trainer.epoch_steps):
            state = trainer.programs.step(state, trainer.run_inputs, batch, None)
        return state

    def run_epoch(state: Any) -> Any:
        return trainer.train_epoch(state, 1, functools.partial(display.update_bar, progress, bar))

    def time_loop(loop: Callable[[Any], Any]) -> float:
        state = jax.block_until_ready(trainer.programs.init(trainer.run_inputs))
        return measure_seconds(lambda: jax.block_until_ready(loop(state)))

    timers = (functools.partial(time_loop, loop) for loop in (run_bare_loop, run_epoch))
    return _compare_timers("a bare jitted loop", next(timers), next(timers), seconds)


@contextlib.contextmanager
def _write_images(count: int, size: int) -> Iterator[tuple[Path, list[Path]]]:
    with tempfile.TemporaryDirectory() as parent:
        root, random = Path(parent, "images"), np.random.default_rng(0)
        paths = [root / str(index % 10) / f"{index}.jpg" for index in range(count)]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 256, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).resize((size, size)).save(path)
        yield root, paths


def _decode_images(paths: list[Path], size: int) -> np.ndarray:
    resized = (Image.open(path).resize((size, size), Image.Resampling.BILINEAR) for path in paths)
    return np.stack([np.asarray(image) for image in resized])


def _time_loading(seconds: float, count: int, size: int) -> CommandCost:
    with _write_images(count, size) as (root, paths):
        baseline = _make_timer(_decode_images, paths, min(size, 64))
        timer = _make_timer(load_task, Recipe(data=str(root)))
        return _compare_timers("a bare Pillow loop", baseline, timer, seconds)


def time_predict(seconds: float, count: int, recipe: Recipe) -> CommandCost:
    """All of `ouidecay predict` but Python's imports and the compilation."""
    with _write_images(count, 32) as (root, paths), contextlib.redirect_stderr(io.StringIO()):
        recipe, path = dataclasses.replace(recipe, data=str(root)), root.with_name("run")
        train(recipe, load_task(recipe), path)
        run, options = load_run(path), Predict(path, (root,), root.with_name("predictions.csv"))

        def run_bare_loop() -> None:
            for start in range(0, count, run.batch_size):
                inputs = _decode_images(paths[start : start + run.batch_size], 32)
                np.asarray(run.compute_outputs(inputs)).argmax(1)

        timers = _make_timer(run_bare_loop), _make_timer(Predict.run, [options], [])
        return _compare_timers("a bare decode-and-apply loop", *timers, seconds)


COMMANDS: dict[str, Callable[[float], CommandCost]] = {
    "import after optax": _time_import,
    "ouidecay --help": _time_help,
    "ouidecay train --help": lambda seconds: _time_help(seconds, "train"),
    "epoch, cnn on digits": functools.partial(_time_epoch, recipe=Recipe()),
    "epoch, mlp on digits": functools.partial(
        _time_epoch, recipe=Recipe(model="mlp", width=128, batch_size=32)
    ),
    "directory, 5,000 images of 32 px": functools.partial(_time_loading, count=5000, size=32),
    "directory, 200 images of 1,000 px": functools.partial(_time_loading, count=200, size=1000),
    "predict, 10,000 images of 32 px": functools.partial(
        time_predict, count=10_000, recipe=Recipe(epochs=1, train_size=512, val_size=256)
    ),
}
