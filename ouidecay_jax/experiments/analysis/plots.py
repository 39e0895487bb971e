"""Plots of a run and of a comparison."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ouidecay_jax as od
from ouidecay_jax.experiments.analysis.comparison import SWEPT, Arm
from ouidecay_jax.experiments.files import write_atomically
from ouidecay_jax.experiments.training.history import Row

_LOSS_TITLES = {"train_loss": "Training loss", "val_loss": "Validation loss"}


def plot_run(history: Sequence[Row], path: Path) -> None:
    """The losses and the mean decay; below, the layers if the decay adapts."""
    figure, (losses, decay) = _create_figure(history if _has_refreshes(history) else None)
    epochs = [row["epoch"] for row in history]
    for column, title in _LOSS_TITLES.items():
        losses.plot(epochs, [row[column] for row in history], ".-", label=title)
    losses.set(title="Loss", xlabel="epoch", yscale="log")
    losses.legend()
    mean_decays = np.array([row["mean_decay"] for row in history])
    decay.plot(epochs, mean_decays, ".-")
    decay.set(title="Mean weight decay", xlabel="epoch")
    # Automatic decay's coefficient spikes as the learning rate vanishes, with next to no effect.
    top = 1.1 * mean_decays[: max(round(0.8 * len(history)), 1)].max()
    is_automatic = "ouidecay/steps_past_total" in history[-1]
    decay.set_ylim(0, top if is_automatic and top > 0 else None)
    _save_figure(figure, path)


def plot_comparison(arms: Sequence[Arm], path: Path) -> None:
    """Each arm's losses, with the range over seeds; below, the layers of one adaptive run."""
    shown = [arm for arm in arms if arm.label != SWEPT]
    histories = (arm.runs[0].history for arm in shown)
    figure, panels = _create_figure(next(filter(_has_refreshes, histories), None))
    for panel, (column, title) in zip(panels, _LOSS_TITLES.items(), strict=True):
        for arm in shown:
            losses = np.array([[row[column] for row in run.history] for run in arm.runs])
            epochs = np.arange(1, losses.shape[1] + 1)
            [line] = panel.plot(epochs, losses.mean(0), label=_format_label(arm, shown))
            panel.fill_between(
                epochs, losses.min(0), losses.max(0), color=line.get_color(), alpha=0.15
            )
        panel.set(title=title, xlabel="epoch", yscale="log")
    panels[1].legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    _save_figure(figure, path)


def _has_refreshes(history: Sequence[Row]) -> bool:
    return bool(history[-1].get("ouidecay/refreshes"))


def _create_figure(layer_history: Sequence[Row] | None) -> tuple[Figure, Any]:
    """Two empty panels, above two that show the layers of `layer_history`."""
    figure = Figure(figsize=(13, 9 if layer_history else 4.5), layout="constrained")
    panels = figure.subplots(2 if layer_history else 1, 2, squeeze=False)
    for panel in panels[0]:
        panel.locator_params("x", integer=True)
    if layer_history:
        od.plot_history(layer_history, panels[1])
    return figure, panels[0]


def _save_figure(figure: Figure, path: Path) -> None:
    figure.savefig(encoded := io.BytesIO(), format="png", dpi=110)
    write_atomically(path, encoded.getvalue())


def _format_label(arm: Arm, arms: Sequence[Arm]) -> str:
    """The arm's label, and the settings that distinguish it from others with that label."""
    recipes = [each.recipe for each in arms if each.label == arm.label]
    varied = [
        str(getattr(arm.recipe, setting))
        for setting in ("weight_decay", "interval", "scale_range")
        if len({getattr(recipe, setting) for recipe in recipes}) > 1
    ]
    return ", ".join([arm.label, *varied])
