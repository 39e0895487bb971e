import json

import pandas as pd
import pytest

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.training.trainer import Trainer
from tiny_runs import TINY_FLAGS, read_history


@pytest.mark.usefixtures("skip_checkpoints")
def test_compare_runs_its_controls_and_repeats_nothing(tmp_path, capsys, monkeypatch):
    output_directory, results = tmp_path / "[b]", tmp_path / "results.json"
    flags = ["--seeds", "1", "2", "--out", str(output_directory), f"--json={results}"]
    cli.main(["compare", *TINY_FLAGS, *flags])
    printed = capsys.readouterr().out
    [table], [plot] = tmp_path.glob("*/*.csv"), tmp_path.glob("*/*.png")
    assert str(plot) in printed
    runs = pd.read_csv(table).set_index(["decay", "seed"])
    adaptive, matched = runs.loc["ouidecay"], runs.loc["fixed at ouidecay's mean"].mean_decay
    assert list(matched) == pytest.approx(list(adaptive.mean_decay), rel=1e-3)
    assert matched.min() > 0.07
    assert f"{adaptive.best_val_loss.mean():.4f} ± {adaptive.best_val_loss.std():.4f}" in printed

    document = json.loads(results.read_text())
    assert tmp_path.name not in results.read_text()
    assert document["command"].endswith("--seeds 1 2 --out '[b]' --json=results.json")
    run = document["recipes"]["cnn"]["arms"][1]["runs"][1]
    final = read_history(output_directory / adaptive.folder[2])[-1]
    assert run["final_val_loss"] == final["val_loss"]
    assert run["final_val_accuracy"] == final["val_accuracy"]

    monkeypatch.setattr(Trainer, "run_epoch", pytest.fail)
    cli.main(["compare", *TINY_FLAGS, *flags])
    assert capsys.readouterr().out == printed


@pytest.mark.usefixtures("skip_checkpoints")
def test_the_tuned_decay_is_the_best_of_its_sweep(tmp_path):
    flags = ["--methods", "fixed", "--tuned", "--seeds", "1", "--weight-decay", "10"]
    cli.main(["compare", *TINY_FLAGS, *flags, "--out", str(tmp_path)])
    runs = pd.read_csv(next(tmp_path.glob("*.csv")))
    swept = runs[runs.decay == "fixed, swept"]
    assert swept.base_decay.min() < 1, "The best lay at the edge, so the sweep had to grow."
    assert runs[runs.decay == "fixed, tuned"].best_val_loss.item() == swept.best_val_loss.min()
