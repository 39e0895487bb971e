"""`ouidecay testbed`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ouidecay_jax.experiments.config import MethodName, Recipe
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.tasks.presets import HELD_OUT_TASKS, TESTBED_TASKS


@dataclass(frozen=True)
class Testbed:
    """Set auto_adamw against a sweep of fixed decay, on 27 small tasks."""

    tasks: tuple[str, ...] = tuple(TESTBED_TASKS)
    methods: tuple[MethodName, ...] = ("fixed", "ouidecay", "auto")
    sweep: bool = True
    """Tune fixed decay by its final loss. Without it, the first of --methods is the baseline."""
    same_mean: bool = True
    """Add fixed decay at the mean of each method that changes it."""
    cifar10: str = "cifar10"
    """An image directory to use in place of the download."""
    seeds: tuple[int, ...] = (1, 2, 3)
    out: Path = Path("runs")
    """Finished runs in this directory are not repeated."""
    json: Path | None = None
    """Also write each run's figures to this file, with the command, commit and hardware."""

    def list_recipes(self) -> dict[str, Recipe]:
        if not (self.seeds and self.methods and self.tasks) or set(self.tasks) - set(TESTBED_TASKS):
            raise InputError(
                f"Give one or more --seeds, --methods and --tasks from: {', '.join(TESTBED_TASKS)}."
            )
        return {
            name: replace(recipe, data=self.cifar10) if recipe.data == "cifar10" else recipe
            for name in self.tasks
            for recipe in [TESTBED_TASKS[name]]
        }

    @staticmethod
    def run(plans: Sequence[Testbed], arguments: Sequence[str]) -> None:
        [options] = plans
        recipes, seeds = options.list_recipes(), list(dict.fromkeys(options.seeds))
        from ouidecay_jax.experiments.analysis import summary, testbed
        from ouidecay_jax.experiments.analysis.comparison import Comparison
        from ouidecay_jax.experiments.analysis.results import write_results
        from ouidecay_jax.experiments.commands import display
        from ouidecay_jax.experiments.tasks.registry import load_task

        results, figures = {}, {}
        with display.create_progress(display.create_console(stderr=True)) as progress:
            for name, recipe in recipes.items():
                comparison = Comparison(load_task(recipe), options.out, seeds, progress)
                variants = [replace(recipe, method=each) for each in dict.fromkeys(options.methods)]
                arms = list(comparison.run_arms(variants, options.same_mean))
                if options.sweep:
                    arms += comparison.run_sweep(recipe, "final")
                results[name] = testbed.index_arms(arms)
                figures[name] = {
                    "held_out": name in HELD_OUT_TASKS,
                    "steps": arms[0].runs[0].history[-1]["step"],
                    "arms": [
                        summary.describe_arm(arm) | {"runs": summary.list_runs(arm)} for arm in arms
                    ],
                }
                if options.json:  # After each task, so that an interrupted run has results.
                    write_results(options.json, arguments, {"tasks": figures})
        console = display.create_console()
        console.print("Final validation loss, mean ± sample standard deviation over seeds")
        display.print_table(testbed.build_loss_table(results, "final"))
        console.print("Best validation loss")
        display.print_table(testbed.build_loss_table(results, "best"))
        display.print_table(testbed.build_detail_table(results))
