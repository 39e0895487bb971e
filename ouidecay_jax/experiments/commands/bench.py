"""`ouidecay bench`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ouidecay_jax.experiments.errors import InputError


@dataclass(frozen=True)
class Bench:
    """Measure what adaptive decay adds to a training step, against optax.adamw."""

    suite: Literal["quick", "interfaces", "backbones", "growth", "commands"] = "quick"
    """quick: a CNN, a transformer and an MLP. interfaces: each interface, and the other methods.
    backbones: the paper's Table 4. growth: with depth and batch. commands: the command line."""
    only: tuple[str, ...] = ()
    """Run just the cases whose names contain one of these."""
    seconds: float = 15.0
    """How long to time each case."""
    batch_size: int | None = None
    """In place of each case's own. The paper's batches are slow on a CPU."""
    json: Path | None = None
    """Also write the figures to this file, with the command, commit and hardware."""

    def _select_cases(self) -> dict[str, Any]:
        from ouidecay_jax.experiments.benchmarks.cases import SUITES
        from ouidecay_jax.experiments.benchmarks.command_cost import COMMANDS

        suite: Mapping[str, Any] = COMMANDS if self.suite == "commands" else SUITES[self.suite]
        cases = {n: c for n, c in suite.items() if any(part in n for part in self.only or [""])}
        if not cases:
            raise InputError(f"--only matches none of this suite's cases: {'; '.join(suite)}.")
        return cases

    @staticmethod
    def run(plans: Sequence[Bench], arguments: Sequence[str]) -> None:
        import jax

        from ouidecay_jax.experiments.analysis.results import describe_hardware, write_results
        from ouidecay_jax.experiments.benchmarks import report
        from ouidecay_jax.experiments.benchmarks.step_cost import measure_step_cost
        from ouidecay_jax.experiments.commands import display

        [options] = plans
        cases, is_commands = options._select_cases(), options.suite == "commands"
        if not is_commands and any(case.interface == "sharded" for case in cases.values()):
            jax.config.update("jax_num_cpu_devices", 2)
        costs: dict[str, Any] = {}
        for name, case in cases.items():
            display.create_console(stderr=True).print(f"Timing {name}")
            if is_commands:
                costs[name] = case(options.seconds)
            else:
                resized = replace(case, batch_size=options.batch_size or case.batch_size)
                costs[name] = measure_step_cost(resized, options.seconds)
            if options.json:
                write_results(options.json, arguments, {"cases": costs})

        console = display.create_console()
        console.print(", ".join(f"{key}: {value}" for key, value in describe_hardware().items()))
        console.print("Ratios to the baseline: the median, ± half its 95% interval.")
        step_tables = [report.build_time_row, report.build_count_row]
        builders: list[Any] = [report.build_command_row] if is_commands else step_tables
        for build_row in builders:
            display.print_table([build_row(name, cost) for name, cost in costs.items()])
