import dataclasses
import json
import math

import pytest

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.analysis import comparison
from ouidecay_jax.experiments.tasks.presets import TESTBED_TASKS
from ouidecay_jax.experiments.training.trainer import Trainer


@pytest.mark.usefixtures("skip_checkpoints")
def test_the_tuned_decay_beats_a_weak_one_on_a_task_that_overfits(tmp_path, capsys, monkeypatch):
    task = "diabetes-mlp"
    overfitting = dataclasses.replace(
        TESTBED_TASKS[task], depth=2, epochs=30, train_size=64, learning_rate=0.03
    )
    monkeypatch.setitem(TESTBED_TASKS, task, overfitting)

    def run_testbed(*flags):
        paths = ["--out", str(tmp_path), "--json", str(tmp_path / "results.json")]
        cli.main(["testbed", "--tasks", task, "--seeds", "1", *paths, *flags])
        arms = json.loads((tmp_path / "results.json").read_text())["tasks"][task]["arms"]
        return [{"decay": arm["decay"], **arm["runs"][0]} for arm in arms]

    fixed, tuned, *swept = run_testbed("--methods", "fixed")
    assert tuned["final_val_loss"] == min(run["final_val_loss"] for run in swept)
    assert tuned["final_val_loss"] < 0.95 * fixed["final_val_loss"]
    assert tuned["final_val_accuracy"] is None
    final_table = capsys.readouterr().out.partition("Best validation loss")[0]
    assert f"{fixed['final_val_loss']:.4f}" in final_table
    assert f"{fixed['final_val_loss'] / tuned['final_val_loss']:.3f}" in final_table

    monkeypatch.setattr(Trainer, "run_epoch", pytest.fail)
    assert run_testbed("--methods", "fixed", "--no-sweep") == [fixed]
    assert "all, against fixed " in capsys.readouterr().out


def test_the_sweep_ranks_by_the_final_loss(tmp_path, monkeypatch):
    def simulate_training(recipe, *_):
        """Decay 0.15 has the best epoch, and 1.35 the best final loss. The largest ends in NaN."""
        decay = recipe.weight_decay
        losses = 1 + abs(math.log(decay / 0.15)) / 10, 2 + abs(math.log(decay / 1.35))
        row = {"step": 1, "val_accuracy": 0.5, "mean_decay": decay, "seconds": 0}
        final = math.nan if decay > 10 else losses[1]
        return [row | {"epoch": 1, "val_loss": losses[0]}, row | {"epoch": 2, "val_loss": final}]

    monkeypatch.setattr(comparison, "train", simulate_training)
    paths = ["--out", str(tmp_path), "--json", str(tmp_path / "results.json")]
    cli.main(["testbed", "--tasks", "digits-mlp", "--methods", "fixed", *paths])
    arms = json.loads((tmp_path / "results.json").read_text())["tasks"]["digits-mlp"]["arms"]
    assert (arms[1]["decay"], arms[1]["base_decay"]) == ("fixed, tuned", 1.35)
