"""A comparison as a table and as CSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ouidecay_jax.experiments.analysis import published
from ouidecay_jax.experiments.analysis.comparison import SWEPT, Arm
from ouidecay_jax.experiments.methods import METHODS


def format_spread(values: Sequence[float], digits: int, scale: float = 1, ddof: int = 1) -> str:
    """The mean and the standard deviation. Empty if every value is NaN."""
    scaled = scale * np.array(values)
    if np.isnan(scaled).all():
        return ""
    deviation = f" ± {scaled.std(ddof=ddof):.{digits}f}" if len(values) > 1 else ""
    return f"{scaled.mean():.{digits}f}{deviation}"


def find_published(arm: Arm, preset: str, table: int | None) -> published.Figure | None:
    """Controls have no published figure."""
    is_control = arm.label != arm.recipe.method
    return None if is_control else published.find_figure(preset, arm.recipe, table)


def choose_ddof(arms: Sequence[Arm], preset: str, table: int | None) -> int:
    """The paper gives population standard deviations, so a table that quotes it does too."""
    return 0 if any(find_published(arm, preset, table) for arm in arms) else 1


def build_table(arms: Sequence[Arm], preset: str, table: int | None) -> list[dict[str, str]]:
    """`preset` is the value of `--recipe`, and `table` the paper's table that is being rerun."""
    shown, ddof = [arm for arm in arms if arm.label != SWEPT], choose_ddof(arms, preset, table)

    def format_if_varied(setting: str, arm: Arm) -> str:
        is_varied = len({getattr(each.recipe, setting) for each in shown}) > 1
        is_used = setting in METHODS[arm.recipe.method].settings
        return str(getattr(arm.recipe, setting)) if is_varied and is_used else ""

    def build_row(arm: Arm) -> dict[str, str]:
        figure = find_published(arm, preset, table) or published.Figure("", ())
        has_base = "weight_decay" in METHODS[arm.recipe.method].settings
        return {
            "decay": arm.label,
            "base": f"{arm.recipe.weight_decay:.3g}" if has_base else "",
            "interval": format_if_varied("interval", arm),
            "range": format_if_varied("scale_range", arm),
            "mean decay": f"{arm.mean_decay:.3g}",
            "final val. loss": format_spread(arm.list_values("final", "val_loss"), 4, 1, ddof),
            "best val. loss": format_spread(arm.list_values("best", "val_loss"), 4, 1, ddof),
            "accuracy there, %": format_spread(
                arm.list_values("best", "val_accuracy"), 2, 100, ddof
            ),
            "published": figure.loss,
            "published runs used": "; ".join(figure.differences),
        }

    return [build_row(arm) for arm in shown]


def list_runs(arm: Arm) -> list[dict[str, Any]]:
    """The figures of each seed."""
    return [
        {
            "seed": run.recipe.seed,
            "mean_decay": run.mean_decay,
            "best_epoch": run.get_row("best")["epoch"],
            "best_val_loss": run.get_row("best")["val_loss"],
            "val_accuracy": run.get_row("best")["val_accuracy"],
            "final_val_loss": run.get_row("final")["val_loss"],
            "seconds": sum(row["seconds"] for row in run.history),
            "folder": run.name,
            "final_val_accuracy": run.get_row("final")["val_accuracy"],
        }
        for run in arm.runs
    ]


def describe_arm(arm: Arm) -> dict[str, Any]:
    return {
        "decay": arm.label,
        "base_decay": arm.recipe.weight_decay,
        "interval": arm.recipe.interval,
        "scale_low": arm.recipe.scale_range[0],
        "scale_high": arm.recipe.scale_range[1],
    }


def write_csv(arms: Sequence[Arm], path: Path) -> None:
    """A row for each run, the sweep's included."""
    rows = [describe_arm(arm) | run for arm in arms for run in list_runs(arm)]
    pd.DataFrame(rows).to_csv(path, index=False)
