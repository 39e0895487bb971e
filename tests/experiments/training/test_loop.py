import csv
import json
import signal
import socket
import subprocess
import sys
import time

import filelock
import jax
import pytest

from ouidecay_jax.experiments.errors import DivergenceError, InputError
from ouidecay_jax.experiments.training import loop
from ouidecay_jax.experiments.training.checkpoints import list_epochs
from ouidecay_jax.experiments.training.trainer import Trainer
from tiny_runs import TINY_FLAGS, copy_stored_run, drop_seconds, read_history, train_tiny

on_virtual_devices = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU")


def read_metrics(path):
    with (path / "metrics.csv").open() as file:
        return drop_seconds({k: float(v) for k, v in row.items()} for row in csv.DictReader(file))


def train_and_list_epochs(path, **settings):
    epochs = []
    return train_tiny(path, lambda history: epochs.append(len(history)), **settings), epochs


@pytest.mark.usefixtures("skip_checkpoints")
def test_bfloat16_trains_nearly_as_float32(tmp_path):
    full, half = (train_tiny(tmp_path / p, precision=p)[-1] for p in ("float32", "bfloat16"))
    assert half["val_loss"] != full["val_loss"]
    assert half["val_loss"] == pytest.approx(full["val_loss"], rel=0.05)


@pytest.mark.parametrize("method", ["ouidecay", "auto"])
def test_a_stopped_run_resumes_to_the_same_result(method, tmp_path, monkeypatch):
    expected = train_tiny(tmp_path / "whole", method=method)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)

    def stop_an_epoch_after_a_checkpoint(history):
        monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 1000)
        if len(history) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "run", stop_an_epoch_after_a_checkpoint, method=method)
    with (tmp_path / "run" / "history.jsonl").open("a") as file:
        file.write('{"epoch": 3, "st')
    actual, epochs = train_and_list_epochs(tmp_path / "run", method=method)
    assert drop_seconds(actual) == drop_seconds(expected)
    assert epochs == [2, 3, 4]
    assert actual[-1]["step"] == 4 * 256 // 32
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "whole")


def test_the_best_checkpoint_outlasts_later_saves_and_a_resumption(tmp_path, monkeypatch):
    losses = iter([float("nan"), 1.0, 2.0, 3.0])
    monkeypatch.setattr(Trainer, "evaluate", lambda *_: (next(losses), 0.0))
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    with pytest.raises(SystemExit):
        train_tiny(tmp_path, lambda history: len(history) == 3 and sys.exit())
    train_tiny(tmp_path)
    assert list_epochs(tmp_path / "checkpoints") == [2, 4]


def start_training(path, *flags, devices=4):
    code = (
        f"import jax; jax.config.update('jax_num_cpu_devices', {devices})\n"
        "jax.config.update('jax_disable_most_optimizations', True)\n"
        "from ouidecay_jax.experiments.training import loop; loop.SECONDS_BETWEEN_CHECKPOINTS = 0\n"
        "from ouidecay_jax.__main__ import main; main()"
    )
    arguments = ["train", *TINY_FLAGS, "--out", str(path), *flags]
    return subprocess.Popen([sys.executable, "-c", code, *arguments])


def test_a_run_killed_while_it_saves_resumes(tmp_path):
    process = start_training(tmp_path / "run")
    while process.poll() is None and not list(tmp_path.glob("run/checkpoints/2*")):
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    first_row = read_history(tmp_path / "run")[0]
    actual, epochs = train_and_list_epochs(tmp_path / "run")
    assert epochs in ([2, 3, 4], [3, 4], [4])
    assert actual[0] == first_row
    assert drop_seconds(actual) == drop_seconds(train_tiny(tmp_path / "whole"))


@on_virtual_devices
def test_two_processes_train_as_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = ["--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", "2"]
    workers = [start_training(tmp_path / "two", *flags, "--process-id", i, devices=1) for i in "01"]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    train_tiny(tmp_path / "one")
    actual, expected = (read_metrics(tmp_path / name)[-1] for name in ("two", "one"))
    assert actual == pytest.approx(expected, abs=5e-3)


def test_a_process_that_cannot_find_the_others_says_which_flags_help():
    arguments = [sys.executable, "-m", "ouidecay_jax", "train", "--processes", "2"]
    assert "--coordinator" in subprocess.run(arguments, capture_output=True, text=True).stderr


def test_no_run_overwrites_another(tmp_path):
    train_tiny(tmp_path)
    before = (tmp_path / "metrics.csv").read_bytes()
    with pytest.raises(InputError, match="seed was 1, is 2"):
        train_tiny(tmp_path, seed=2)
    with pytest.raises(InputError, match=r"has no run\.json"):
        train_tiny(tmp_path / "checkpoints")
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another process"):
        train_tiny(tmp_path)
    train_tiny(tmp_path, pytest.fail)
    assert (tmp_path / "metrics.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "method", "refreshes"),
    [("run-format-1", "ouidecay", 6), ("run-format-1-auto", "auto", 5)],
)
def test_a_stored_half_run_of_format_1_resumes(name, method, refreshes, tmp_path):
    stored = read_history(path := copy_stored_run(name, tmp_path / "run"))
    history, epochs = train_and_list_epochs(path, method=method)
    assert history[:2] == stored
    assert epochs == [3, 4]
    assert history[-1]["step"] == history[-1]["ouidecay/step"] == 2 * stored[-1]["step"]
    assert history[-1]["ouidecay/refreshes"] == refreshes
    assert history[2]["train_loss"] < history[1]["train_loss"]
    assert json.loads((path / "run.json").read_text())["inference"]["class_names"][3] == "3"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"interval": 500}, "never adapt"),
        pytest.param({"batch_size": 30}, "does not divide", marks=on_virtual_devices),
        ({"batch_size": 512}, "do not fill a batch"),
        ({"method": "alphadecay"}, "singular values"),
        ({"model": "transformer"}, "cannot read"),
        ({"data": "diabetes", "augmentation": "cifar"}, "needs images"),
    ],
)
def test_invalid_settings_leave_no_directory(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train_tiny(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverges_says_so(tmp_path):
    with pytest.raises(DivergenceError, match="--weight-decay"):
        train_tiny(tmp_path, weight_decay=1e9)
