"""Runs methods side by side over seeds, with their controls."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rich.progress import Progress

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.errors import DivergenceError
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.training.history import Row, find_best_row
from ouidecay_jax.experiments.training.lookup import choose_run_path
from ouidecay_jax.experiments.training.loop import train

TUNED, SWEPT = "fixed, tuned", "fixed, swept"
_SWEEP_EXPONENTS = range(-1, 6)  # The decay is the base times 3 to this power.
_MAX_SWEEP_EXTENSIONS = 3

Epoch = Literal["best", "final"]


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    name: str
    history: list[Row]

    def get_row(self, epoch: Epoch) -> Row:
        return find_best_row(self.history) if epoch == "best" else self.history[-1]

    @property
    def mean_decay(self) -> float:
        """Over all steps and decayed layers."""
        return statistics.fmean(row["mean_decay"] for row in self.history)


@dataclass(frozen=True)
class Arm:
    """One run for each seed. `recipe` holds the settings that the arm stands for."""

    label: str
    recipe: Recipe
    runs: list[Run]

    def list_values(self, epoch: Epoch, column: str) -> list[float]:
        return [run.get_row(epoch)[column] for run in self.runs]

    def compute_loss(self, epoch: Epoch) -> float:
        """The mean validation loss over seeds. It is infinite if any run's is NaN."""
        loss = statistics.fmean(self.list_values(epoch, "val_loss"))
        return math.inf if math.isnan(loss) else loss

    @property
    def mean_decay(self) -> float:
        return statistics.fmean(run.mean_decay for run in self.runs)


@dataclass(frozen=True)
class Comparison:
    """Trains into directories below `parent`, and reads back the runs that have finished there."""

    task: Task
    parent: Path
    seeds: Sequence[int]
    progress: Progress

    def run_arms(self, recipes: Sequence[Recipe], same_mean: bool = True) -> Iterator[Arm]:
        """An arm for each recipe. `same_mean` adds fixed decay at a method's mean, seed by seed."""
        for recipe in recipes:
            arm = self._run_arm(recipe.method, recipe)
            yield arm
            if same_mean and METHODS[recipe.method].changes_mean:
                runs = [self._run(_fix_decay(run.recipe, run.mean_decay)) for run in arm.runs]
                yield Arm(f"fixed at {recipe.method}'s mean", recipe, runs)

    def run_sweep(self, recipe: Recipe, epoch: Epoch) -> Iterator[Arm]:
        """Seven decays a factor of 3 apart, more if the best is at an end, and two beside it.

        The validation loss at `epoch` ranks them. The best comes first, and then all of them.
        """
        arms: dict[float, Arm | None] = {}

        def extend_sweep(*exponents: float) -> float:
            for exponent in exponents:
                decay = (recipe.weight_decay or 1e-3) * 3.0**exponent
                try:
                    arms[exponent] = self._run_arm(SWEPT, _fix_decay(recipe, decay))
                except DivergenceError:
                    arms[exponent] = None
            return min(
                arms, key=lambda e: arm.compute_loss(epoch) if (arm := arms[e]) else math.inf
            )

        best = extend_sweep(*_SWEEP_EXPONENTS)
        for _ in range(_MAX_SWEEP_EXTENSIONS):
            if best in (min(arms), max(arms)):
                best = extend_sweep(best + (1 if best == max(arms) else -1))
        if tuned := arms[extend_sweep(best - 0.5, best + 0.5)]:
            yield replace(tuned, label=TUNED)
        yield from (arm for _, arm in sorted(arms.items()) if arm)

    def _run_arm(self, label: str, recipe: Recipe) -> Arm:
        return Arm(label, recipe, [self._run(replace(recipe, seed=seed)) for seed in self.seeds])

    def _run(self, recipe: Recipe) -> Run:
        path = choose_run_path(self.parent, recipe, self.task)
        bar = self.progress.add_task(path.name, total=recipe.epochs)
        try:
            history = train(
                recipe, self.task, path, lambda rows: self.progress.update(bar, completed=len(rows))
            )
        finally:
            self.progress.remove_task(bar)
        best, final = find_best_row(history)["val_loss"], history[-1]["val_loss"]
        self.progress.console.print(
            f"{path.name}: best validation loss {best:.4f}, final {final:.4f}"
        )
        return Run(recipe, path.name, history)


def _fix_decay(recipe: Recipe, weight_decay: float) -> Recipe:
    # Rounded, so that the last digits of a sum do not rename the run's directory.
    return replace(recipe, method="fixed", weight_decay=float(f"{weight_decay:.4g}"))
