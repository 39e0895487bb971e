import json

import pytest

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.benchmarks import step_cost
from ouidecay_jax.experiments.benchmarks.cases import SUITES, Case
from ouidecay_jax.experiments.benchmarks.towers import Tower
from ouidecay_jax.experiments.methods import METHODS


@pytest.fixture(autouse=True)
def keep_compilation_caches(monkeypatch):
    """The benchmark clears them, and later tests would compile their shared programs again."""
    monkeypatch.setattr(step_cost.jax, "clear_caches", lambda: None)


def test_bench_writes_a_table_and_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(SUITES["quick"], "mlp", Case(Tower(16, 3), 32, (8,)))
    cli.main(["bench", "--only", "mlp", "--seconds", "0", "--json", str(tmp_path / "cost.json")])
    document = json.loads((tmp_path / "cost.json").read_text())
    assert {"device", "devices", "cpu_cores", "jax", "command", "commit"} < set(document)
    cost = document["cases"]["mlp"]
    assert f"{cost['mean_step']['median']:.3f}" in capsys.readouterr().out
    assert cost["control"]["low"] <= cost["control"]["median"] <= cost["control"]["high"]
    assert cost["adaptive"]["flops"] > cost["baseline"]["flops"]
    assert cost["sample_bytes"] == 2 * 32 * 16


def test_the_mean_step_counts_every_measuring_step(monkeypatch):
    def simulate_seconds(subject, steps=1, start=0):
        """Of an interval's 125 steps, four cost 10 more and the last 35 more."""
        is_adaptive = "steps_done" in str(subject.state)
        extras = [35 if step == 124 else 10 * (step >= 120) for step in range(start, start + steps)]
        return 1 + is_adaptive * sum(extras) / steps

    monkeypatch.setattr(step_cost, "_time_steps", simulate_seconds)
    monkeypatch.setattr(step_cost, "_compile_subject", lambda subject: (subject, 0))
    monkeypatch.setattr(step_cost, "count_operations", lambda step: None)
    cost = step_cost.measure_step_cost(Case(Tower(4, 1), 4, (4,), method=METHODS["auto"]), 0)
    assert cost.refresh_step.median == 36
    assert cost.mean_step.median == pytest.approx(1 + 75 / 125)
