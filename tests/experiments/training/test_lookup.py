import dataclasses

import pytest

from ouidecay_jax.experiments.tasks.registry import load_task
from ouidecay_jax.experiments.training.lookup import choose_run_path
from tiny_runs import TINY, copy_stored_run


@pytest.mark.parametrize(
    ("name", "method", "is_reused"),
    [("run-format-1", "ouidecay", True), ("run-format-1-auto", "auto", False)],
)
def test_a_finished_run_is_reused_unless_its_method_has_changed(name, method, is_reused, tmp_path):
    recipe = dataclasses.replace(TINY, method=method)
    task = load_task(recipe)
    path = copy_stored_run(name, choose_run_path(tmp_path, recipe, task))
    assert choose_run_path(tmp_path, recipe, task) == path
    (path / "finished").touch()
    assert (choose_run_path(tmp_path, recipe, task) == path) == is_reused
