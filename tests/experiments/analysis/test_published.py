import csv
import dataclasses
from pathlib import Path

import pytest

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.analysis import published, summary
from ouidecay_jax.experiments.analysis.comparison import Arm, Run
from ouidecay_jax.experiments.tasks.presets import PAPER

LOGGED_RUNS = Path(__file__).parents[4] / "shared" / "reference" / "published_runs.csv"


def list_rows(table):
    plans = cli.parse_arguments(["compare", "--table", str(table)])
    return [(plan, recipe) for plan in plans for recipe in plan.list_variants()]


@pytest.mark.parametrize(
    ("table", "row_count", "seed_count", "mixed_count"), [(2, 24, 3, 1), (3, 8, 1, 0), (5, 4, 3, 0)]
)
def test_each_table_plans_its_published_settings(table, row_count, seed_count, mixed_count):
    rows = list_rows(table)
    figures = [published.find_figure(plan.recipe, recipe, table) for plan, recipe in rows]
    assert len(figures) == row_count
    assert sum(bool(figure.differences) for figure in figures) == mixed_count
    assert {len(plan.list_seeds()) for plan, _ in rows} == {seed_count}


@pytest.mark.skipif(not LOGGED_RUNS.exists(), reason="needs the authors' logs")
def test_table_2_has_the_settings_of_the_authors_logs():
    with LOGGED_RUNS.open() as file:
        runs = [run for run in csv.DictReader(file) if run["interval"] and run["seed"] == "2"]
    expected = {
        (run["model"], float(run["weight_decay"])): [
            float(run[k]) for k in ("interval", "s1", "s2")
        ]
        for run in runs
    }
    actual = {
        (recipe.model, recipe.weight_decay): [recipe.interval, *recipe.scale_range]
        for _, recipe in list_rows(2)
        if recipe.method == "ouidecay"
    }
    assert actual == expected


def test_a_published_figure_comes_with_its_differences_and_its_kind_of_deviation():
    preset = "mobilenetv2-cifar10"
    recipe = dataclasses.replace(PAPER[preset], scale_range=(0.67, 5.0))
    row = {"val_accuracy": 0.5, "mean_decay": 0.1}
    arm = Arm("ouidecay", recipe, [Run(recipe, "", [row | {"val_loss": x}]) for x in (1.0, 3.0)])
    [quoted], [unquoted] = (summary.build_table([arm], name, None) for name in (preset, "cnn"))
    assert quoted["published"] == "0.36 ± 0.00"
    assert quoted["published runs used"] == "scale_range (0.3333, 5.0)"
    assert quoted["best val. loss"] == "2.0000 ± 1.0000"
    assert unquoted["best val. loss"] == "2.0000 ± 1.4142"


def test_a_flag_overrides_a_recipe_and_is_reported():
    [options] = cli.parse_arguments(["train", "--epochs", "2", "--recipe", "mobilenetv2-cifar10"])
    assert (options.settings.epochs, options.settings.optimizer) == (2, "adam")
    assert published.find_overrides(options.recipe, options.settings) == ["epochs"]
