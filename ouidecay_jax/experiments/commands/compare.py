"""`ouidecay compare`."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ouidecay_jax.experiments.analysis import published
from ouidecay_jax.experiments.commands.experiment import Experiment
from ouidecay_jax.experiments.config import MethodName, Recipe, get_identity_settings
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.presets import PAPER, RECIPES


@dataclass(frozen=True)
class Compare(Experiment):
    """Compare kinds of decay over seeds. With no flags: a small CNN on digits, in a minute or two.

    A method that changes the mean decay is always shown beside fixed decay at that mean.
    """

    table: Literal[2, 3, 5] | None = None
    """Rerun this table of the paper: its recipes, methods, decays, intervals, ranges and seeds."""
    methods: tuple[MethodName, ...] = ()
    """If none are given: fixed and --method."""
    weight_decays: tuple[float, ...] = ()
    """If none are given: --weight-decay."""
    intervals: tuple[int, ...] = ()
    scale_ranges: tuple[tuple[float, float], ...] = ()
    """LOW HIGH LOW HIGH ..."""
    seeds: tuple[int, ...] = ()
    """If none are given: three, from --seed on."""
    tuned: bool = False
    """Also tune fixed decay, over nine or more values."""
    controls: bool = False
    """As --tuned, and also OUIDecay's multipliers shuffled and reversed across layers."""
    out: Path = Path("runs")
    """Finished runs in this directory are not repeated."""
    json: Path | None = None
    """Also write each run's figures to this file, with the command, commit and hardware."""

    @classmethod
    def list_defaults(cls, preset: str | None, table: Any) -> list[Compare]:
        """One for each recipe that the table spans."""
        spanned = [published.ABLATED[table][0]] if table in published.ABLATED else PAPER
        names = [preset] if preset else spanned if table else ["cnn"]
        return [cls(name, RECIPES[name], table=table)._apply_table() for name in names]

    def _apply_table(self) -> Compare:
        if self.table is None:
            return self
        if self.table == 2:
            decays = tuple(published.TABLE_2.get(self.recipe, ()))
            return replace(self, methods=published.TABLE_2_METHODS, weight_decays=decays)
        name, decay = published.ABLATED[self.table]
        return replace(
            self,
            methods=("ouidecay",),
            weight_decays=(decay,) if self.recipe == name else (),
            intervals=tuple(filter(None, published.TABLE_3)) if self.table == 3 else (),
            scale_ranges=tuple(published.TABLE_5) if self.table == 5 else (),
        )

    def list_seeds(self) -> list[int]:
        first, count = self.settings.seed, 1 if self.table == 3 else 3
        return list(dict.fromkeys(self.seeds or range(first, first + count)))

    def list_variants(self) -> list[Recipe]:
        """A recipe for each combination of the lists that its method is affected by."""
        base = self.settings
        methods = [*(self.methods or ("fixed", base.method))]
        methods += ["shuffled", "reversed"] if self.controls else []
        variants = []
        for decay, method, interval in itertools.product(
            self.weight_decays or [base.weight_decay], methods, self.intervals or [base.interval]
        ):
            for scale_range in self.scale_ranges or [self._get_default_range(decay)]:
                values = {"weight_decay": decay, "interval": interval, "scale_range": scale_range}
                used: dict[str, Any] = {name: values[name] for name in METHODS[method].settings}
                variants.append(replace(base, method=method, **used))
        return list(dict.fromkeys(variants))

    def _get_default_range(self, decay: float) -> tuple[float, float]:
        scale_range = self.settings.scale_range
        if self.table == 2 and scale_range == RECIPES[self.recipe].scale_range:
            return published.TABLE_2_RANGES.get((self.recipe, decay), scale_range)
        return scale_range

    @staticmethod
    def run(plans: Sequence[Compare], arguments: Sequence[str]) -> None:
        plans[0].cluster.join()
        from ouidecay_jax.experiments.analysis.results import write_results

        results = {}
        for options in plans:
            results[options.recipe] = options._compare()
            if options.json:
                write_results(options.json, arguments, {"recipes": results})

    def _compare(self) -> dict[str, Any]:
        import jax

        from ouidecay_jax.experiments.analysis import summary
        from ouidecay_jax.experiments.analysis.comparison import Comparison
        from ouidecay_jax.experiments.analysis.plots import plot_comparison
        from ouidecay_jax.experiments.commands import display
        from ouidecay_jax.experiments.tasks.registry import load_task

        seeds, variants, console = self.list_seeds(), self.list_variants(), display.create_console()
        task = load_task(self.settings)
        if task.dataset.description:
            console.print(task.dataset.description)
        with display.create_progress(display.create_console(stderr=True)) as progress:
            comparison = Comparison(task, self.out, seeds, progress)
            arms = list(comparison.run_arms(variants))
            if self.tuned or self.controls:
                arms += comparison.run_sweep(variants[0], "best")

        kind = "sample" if summary.choose_ddof(arms, self.recipe, self.table) else "population"
        console.print(
            f"{self.recipe} on {self.settings.data}; mean ± {kind} standard deviation, "
            f"seeds {seeds}"
        )
        display.print_table(summary.build_table(arms, self.recipe, self.table))
        if overrides := published.find_overrides(self.recipe, self.settings):
            console.print(f"These runs differ from the published ones in: {', '.join(overrides)}.")
        # Named for its runs, so that no comparison overwrites another's results.
        names = " ".join(run.name for arm in arms for run in arm.runs)
        stem = self.out / f"{self.recipe}-{hashlib.sha256(names.encode()).hexdigest()[:8]}"
        if jax.process_index() == 0:
            summary.write_csv(arms, stem.with_suffix(".csv"))
            plot_comparison(arms, stem.with_suffix(".png"))
        console.print(f"Wrote {stem}.csv and {stem}.png")
        return {
            "data": Path(self.settings.data).name,
            "settings": get_identity_settings(self.settings),
            "overrides": overrides,
            "arms": [
                summary.describe_arm(arm)
                | {"published": summary.find_published(arm, self.recipe, self.table)}
                | {"runs": summary.list_runs(arm)}
                for arm in arms
            ],
        }
