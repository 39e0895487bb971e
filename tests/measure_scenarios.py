"""Runs every set-up of `scenarios.py` over many seeds, and writes a result file for the docs."""

import shlex
import sys
from pathlib import Path

import tyro

from ouidecay_jax.experiments.analysis.results import write_results
from scenarios import SCENARIOS, load_digits, run_scenario


def measure_scenarios(json: Path, seeds: tuple[int, int] = (100, 124)):
    """Writes the result file `json`. `seeds` gives the first seed, and one past the last."""
    command, figures = shlex.join(["python", *sys.argv]), {}
    for name, scenario in SCENARIOS.items():
        outcomes = run_scenario(scenario, load_digits(), range(*seeds))
        figures[name] = {
            label: {
                "final_losses": [round(loss, 5) for loss in outcome.losses[:, -1].tolist()],
                "mean_accuracies": [round(x, 4) for x in outcome.accuracies.mean(0).tolist()],
            }
            for label, outcome in zip(("adamw", "auto"), outcomes, strict=True)
        }
        write_results(json, [], {"command": command, "scenarios": figures})


if __name__ == "__main__":
    tyro.cli(measure_scenarios)
