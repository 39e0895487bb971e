"""Rewrites each table in the docs from its result file in `docs/results`.

A table stands between the comments `<!-- table: KIND FILE -->` and `<!-- end -->`.
"""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ouidecay_jax.experiments.analysis.comparison import SWEPT, TUNED
from ouidecay_jax.experiments.analysis.summary import format_spread

DOCS = Path(__file__).parent
_BLOCK = re.compile(r"(<!-- table: (\S+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

Result = dict[str, Any]
Rows = list[dict[str, str]]


def format_ratio(ratio: dict[str, float] | None) -> str:
    return f"{ratio['median']:.3f} ± {(ratio['high'] - ratio['low']) / 2:.3f}" if ratio else ""


def list_values(arm: Result, key: str) -> list[float]:
    return [run[key] for run in arm["runs"]]


def build_comparison_rows(result: Result) -> Rows:
    return [
        {
            "Decay": arm["decay"],
            "Mean decay": f"{statistics.fmean(list_values(arm, 'mean_decay')):.3g}",
            "Final loss": format_spread(list_values(arm, "final_val_loss"), 3),
            "Final accuracy, %": format_spread(
                list_values(arm, "final_val_accuracy"), 1, scale=100
            ),
            "Best loss": format_spread(list_values(arm, "best_val_loss"), 3),
        }
        for recipe in result["recipes"].values()
        for arm in recipe["arms"]
        if arm["decay"] != SWEPT
    ]


def build_testbed_rows(result: Result) -> Rows:
    rows, ratios = [], {"fixed": [], TUNED: []}
    for name, task in result["tasks"].items():
        arms = {arm["decay"]: arm for arm in task["arms"]}
        losses = {label: list_values(arms[label], "final_val_loss") for label in ("auto", *ratios)}
        row = {
            "Task": name,
            "Steps": str(task["steps"]),
            "Fixed 0.05": format_spread(losses["fixed"], 3),
            "Tuned": f"{format_spread(losses[TUNED], 3)} at {arms[TUNED]['base_decay']:.2g}",
            "auto": format_spread(losses["auto"], 3),
        }
        for label, title in (("fixed", "auto / 0.05"), (TUNED, "auto / tuned")):
            ratios[label].append(statistics.fmean(losses["auto"]) / statistics.fmean(losses[label]))
            row[title] = f"{ratios[label][-1]:.3f}"
        auto, tuned = (list_values(arms[key], "final_val_accuracy") for key in ("auto", TUNED))
        if None not in auto:
            points = 100 * (statistics.fmean(auto) - statistics.fmean(tuned))
            row["Accuracy against tuned, points"] = f"{points:+.1f}"
        rows.append(row)
    fixed, tuned = (f"{statistics.geometric_mean(values):.3f}" for values in ratios.values())
    return [*rows, {"Task": "Geometric mean", "auto / 0.05": fixed, "auto / tuned": tuned}]


def build_harm_rows(result: Result) -> Rows:
    rows = []
    for name, outcomes in result["scenarios"].items():
        baseline, auto = (outcomes[label]["final_losses"] for label in ("adamw", "auto"))
        differences = [a - b for a, b in zip(auto, baseline, strict=True)]
        scale = statistics.fmean(baseline)
        error = statistics.stdev(differences) / len(differences) ** 0.5 / scale
        accuracies = (outcomes[label]["mean_accuracies"] for label in ("auto", "adamw"))
        deficit = min(a - b for a, b in zip(*accuracies, strict=True))
        rows.append(
            {
                "Set-up": name.replace("_", " "),
                "`optax.adamw`": format_spread(baseline, 3),
                "auto": format_spread(auto, 3),
                "Ratio ± standard error": f"{statistics.fmean(auto) / scale:.2f} ± {error:.2f}",
                "Worst accuracy difference, points": f"{100 * deficit:+.1f}",
            }
        )
    return rows


def build_step_rows(result: Result) -> Rows:
    return [
        {
            "Case": name,
            "Baseline, ms": f"{1000 * cost['baseline_seconds']:.3g}",
            "Mean step": format_ratio(cost["mean_step"]),
            "Control": format_ratio(cost["control"]),
            "Refresh step": format_ratio(cost["refresh_step"]),
            "Peak memory": f"{cost['adaptive']['peak'] / cost['baseline']['peak']:.3f}",
            "Compile, s: baseline, ours": "{control:.1f}, {adaptive:.1f}".format_map(
                cost["compile_seconds"]
            ),
        }
        for name, cost in result["cases"].items()
    ]


def build_command_rows(result: Result) -> Rows:
    return [
        {
            "Case": name,
            "Seconds": f"{cost['seconds']:.3g}",
            "Baseline": cost["against"],
            "Ratio": format_ratio(cost["ratio"]),
            "Control": format_ratio(cost["control"]),
        }
        for name, cost in result["cases"].items()
    ]


_BUILDERS: dict[str, Callable[[Result], Rows]] = {
    "comparison": build_comparison_rows,
    "testbed": build_testbed_rows,
    "harm": build_harm_rows,
    "steps": build_step_rows,
    "commands": build_command_rows,
}


def render_table(kind: str, filename: str) -> str:
    result = json.loads((DOCS / "results" / filename).read_text())
    rows = _BUILDERS[kind](result)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[row.get(column, "") for column in columns] for row in rows]
    lines = [f"| {' | '.join(line)} |" for line in (columns, ["---"] * len(columns), *cells)]
    is_cpu = result["device"] == "cpu"
    hardware = f"{result['cpu_cores']} cores of {result['cpu']}" if is_cpu else result["device"]
    source = f"Commit {result['commit']}, jax {result['jax']}, on {hardware}."
    return "\n".join(["", "```sh", result["command"], "```", "", *lines, "", source, "", ""])


def render_page(text: str) -> str:
    return _BLOCK.sub(lambda match: match[1] + render_table(match[2], match[3]) + match[4], text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(render_page(page.read_text()))
