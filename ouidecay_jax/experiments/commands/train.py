"""`ouidecay train`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ouidecay_jax.experiments.commands.experiment import Experiment
from ouidecay_jax.experiments.config import Recipe, find_changed_settings
from ouidecay_jax.experiments.tasks.presets import RECIPES
from ouidecay_jax.experiments.training.history import Row, find_best_row

if TYPE_CHECKING:
    from ouidecay_jax.experiments.tasks.base import Task

_DEFAULT_PARENT = Path("runs")
_ROW_FORMAT = (
    "epoch {epoch}: training loss {train_loss:.4f}, validation loss {val_loss:.4f}, "
    "accuracy {val_accuracy:.4f}, mean decay {mean_decay:.3g}, {seconds:.1f} s"
)


@dataclass(frozen=True)
class Train(Experiment):
    """Train one network. The same command again resumes it."""

    out: Path | None = None
    """The run's directory. None: one below ./runs that is named for its settings."""
    tensorboard: bool = False
    """Also write TensorBoard events, to the subdirectory tensorboard."""

    @classmethod
    def list_defaults(cls, preset: str | None, table: int | None) -> list[Train]:
        return [cls(preset or "cnn", RECIPES[preset or "cnn"])]

    def find_run(self) -> tuple[Recipe, Task, Path]:
        """A run that was started under the preset's former settings keeps those."""
        from ouidecay_jax.experiments.training import lookup
        from ouidecay_jax.experiments.training.run_directory import RunDirectory

        recipe = self.settings
        stored = RunDirectory(self.out).read_record() if self.out else None
        task = lookup.load_stored_task(recipe, stored)
        path = (
            self.out
            or lookup.find_former_run(_DEFAULT_PARENT, recipe, self.recipe, task)
            or lookup.choose_run_path(_DEFAULT_PARENT, recipe, task)
        )
        if stored := RunDirectory(path).read_record():
            recipe = lookup.apply_former_settings(recipe, self.recipe, stored.recipe)
        return recipe, task, path

    @staticmethod
    def run(plans: Sequence[Train], arguments: Sequence[str]) -> None:
        [options] = plans
        options.cluster.join()
        options._train()

    def _train(self) -> None:
        import jax

        from ouidecay_jax.experiments.analysis.plots import plot_run
        from ouidecay_jax.experiments.commands import display
        from ouidecay_jax.experiments.training.loop import train

        console, is_writer = display.create_console(), jax.process_index() == 0
        recipe, task, path = self.find_run()
        if task.dataset.description:
            console.print(task.dataset.description)
        if changed := find_changed_settings(recipe, self.settings):
            console.print(f"{path} keeps the recipe's former {', '.join(changed)}.")
        with ExitStack() as stack:
            progress = stack.enter_context(display.create_progress(console))
            bar, events = progress.add_task("Training", total=None), None
            if self.tensorboard and is_writer:
                from ouidecay_jax.experiments.analysis.events import EventWriter

                events = stack.enter_context(closing(EventWriter(path / "tensorboard")))

            def report_epoch(history: list[Row]) -> None:
                console.print(_ROW_FORMAT.format_map(history[-1]))
                if events:
                    events.write_history(history)

            report_step = functools.partial(display.update_bar, progress, bar)
            history = train(recipe, task, path, report_epoch, report_step)
            if events:
                events.write_history(history)
        if is_writer:
            plot_run(history, path / "history.png")
        console.print(f"Best: {_ROW_FORMAT.format_map(find_best_row(history))}")
        console.print(f"Wrote {path / 'metrics.csv'} and {path / 'history.png'}")
