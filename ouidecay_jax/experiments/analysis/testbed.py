"""The test bed's tables."""

import statistics
from collections.abc import Mapping, Sequence

from ouidecay_jax.experiments.analysis.comparison import SWEPT, TUNED, Arm, Epoch
from ouidecay_jax.experiments.analysis.summary import format_spread
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.presets import DEVELOPMENT_TASKS, HELD_OUT_TASKS

Results = Mapping[str, Mapping[str, Arm]]
"""Arms by task and label. The first arm of a task is its baseline."""


def index_arms(arms: Sequence[Arm]) -> dict[str, Arm]:
    """The tuned decay is the baseline if there was a sweep, and otherwise the first method."""
    ordered = sorted(arms, key=lambda arm: arm.label != TUNED)
    return {arm.label: arm for arm in ordered if arm.label != SWEPT}


def build_loss_table(results: Results, epoch: Epoch) -> list[dict[str, str]]:
    """Each task's validation losses, then their geometric mean relative to the baseline's."""
    labels, rows = list(next(iter(results.values()))), []
    for task, arms in results.items():
        row = {"task": task}
        for label, arm in arms.items():
            row[label] = format_spread(arm.list_values(epoch, "val_loss"), 4)
        for label in filter(METHODS.__contains__, labels[1:]):
            row[f"{label} / baseline"] = f"{_compute_ratio([arms], label, labels[0], epoch):.3f}"
        rows.append(row)
    groups = {"development": DEVELOPMENT_TASKS, "held out": HELD_OUT_TASKS, "all": results}
    for group, members in groups.items():
        if tasks := [results[task] for task in members if task in results]:
            ratios = {label: _compute_ratio(tasks, label, labels[0], epoch) for label in labels}
            cells = {label: f"{ratio:.3f}" for label, ratio in ratios.items()}
            rows.append({"task": f"{group}, against {labels[0]}", **cells})
    return rows


def _compute_ratio(
    tasks: Sequence[Mapping[str, Arm]], label: str, baseline: str, epoch: Epoch
) -> float:
    return statistics.geometric_mean(
        arms[label].compute_loss(epoch) / arms[baseline].compute_loss(epoch) for arms in tasks
    )


def build_detail_table(results: Results) -> list[dict[str, str]]:
    """Each task's length, and the mean decay and final accuracy of each method."""
    rows = []
    for task, arms in results.items():
        row = {"task": task, "steps": str(next(iter(arms.values())).runs[0].history[-1]["step"])}
        for label, arm in arms.items():
            if label == TUNED or label in METHODS:
                accuracies = arm.list_values("final", "val_accuracy")
                row[f"mean decay: {label}"] = f"{arm.mean_decay:.3g}"
                row[f"accuracy, %: {label}"] = format_spread(accuracies, 2, 100)
        rows.append(row)
    return rows
