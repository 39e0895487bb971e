import dataclasses
import functools
import shutil
import struct

import jax
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from images import swap_directories, write_images
from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.analysis import plots
from ouidecay_jax.experiments.config import format_run_name
from ouidecay_jax.experiments.training.record import RunRecord
from tiny_runs import TINY_FLAGS, downgrade_to_format_1, read_history


def test_train_reports_its_classes_learns_them_and_keeps_two_checkpoints(image_run):
    assert "3 classes" in image_run.output
    assert "'007' 16/12, '=1+1' 16/20" in image_run.output
    history = read_history(image_run.path)
    assert history[-1]["val_accuracy"] == 44 / 48
    best = min(history, key=lambda row: row["val_loss"])["epoch"]
    assert f"Best: epoch {best}:" in image_run.output
    assert {int(path.name) for path in image_run.path.glob("checkpoints/*")} == {best, 8}
    assert Image.open(image_run.path / "history.png").size == (1430, 990)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_changed_validation_data_is_another_run(is_format_1, image_run):
    if is_format_1:
        downgrade_to_format_1(image_run.path)
    before = (image_run.path / "run.json").read_text()
    swap_directories(*(image_run.data / "val" / name for name in image_run.class_names[:2]))
    with pytest.raises(SystemExit, match=r"validation data .*changed"):
        cli.main([*image_run.command, "--out", str(image_run.path)])
    assert (image_run.path / "run.json").read_text() == before


def test_changed_validation_data_gets_its_own_default_directory(image_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [options] = cli.parse_arguments(image_run.command)
    first = shutil.copytree(image_run.path, options.find_run()[2])
    assert options.find_run()[2] == first
    swap_directories(*(image_run.data / "val" / name for name in image_run.class_names[:2]))
    assert options.find_run()[2].name.startswith(f"{first.name}-")


def test_a_run_of_a_former_recipe_keeps_its_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_images(tmp_path / "data")
    command = ["train", "--recipe", "mobilenetv2-cifar10", "--data", str(data)]

    def find_run(*flags):
        return cli.parse_arguments([*command, *flags])[0].find_run()

    current, task, current_path = find_run()
    former = dataclasses.replace(
        current,
        augmentation="cifar",
        scale_range=(0.67, 5.0),
        precision="float32",
        head_init="torchvision",
    )
    path = current_path.with_name(format_run_name(former, task.dataset.identity))
    path.mkdir(parents=True)
    (path / "run.json").write_text(RunRecord.describe(former, task, 8).serialize())
    downgrade_to_format_1(path)
    assert find_run()[::2] == (former, path)
    assert find_run("--seed", "2")[0] == dataclasses.replace(current, seed=2)
    (path / "finished").touch()
    assert find_run()[::2] == (current, current_path)
    assert find_run("--out", str(path))[0] == former


def read_scalars(path, tag):
    """A record of an event file has a length, a checksum, the event and another checksum."""
    contents, scalars = path.read_bytes(), []
    while contents:
        [length] = struct.unpack_from("<Q", contents)
        event, contents = Event.FromString(contents[12 : 12 + length]), contents[16 + length :]
        scalars += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return scalars


@pytest.mark.usefixtures("skip_checkpoints")
def test_train_shows_a_bar_and_writes_each_epoch_to_tensorboard_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    arguments = ["train", *TINY_FLAGS, "--out", str(tmp_path), "--tensorboard"]
    cli.main(arguments)
    assert "32/32" in capsys.readouterr().out
    cli.main(arguments)
    [events] = (tmp_path / "tensorboard").iterdir()
    for tag in ("val_loss", "decay/Dense_1"):
        expected = [(row["step"], pytest.approx(row[tag])) for row in read_history(tmp_path)]
        assert read_scalars(events, tag) == expected


@pytest.mark.usefixtures("skip_checkpoints")
def test_automatic_decay_does_no_harm_in_a_short_run_of_the_default_model(
    tmp_path, request, monkeypatch
):
    # Unlike the other tests, this one spends its time on the steps.
    option = "jax_disable_most_optimizations"
    request.addfinalizer(functools.partial(jax.config.update, option, jax.config.read(option)))
    jax.config.update(option, False)
    monkeypatch.setattr(plots, "plot_run", lambda *_: None)

    def train_to_final_loss(method):
        cli.main(["train", "--method", method, "--epochs", "5", "--out", str(tmp_path / method)])
        return read_history(tmp_path / method)[-1]["val_loss"]

    assert train_to_final_loss("auto") <= 1.05 * train_to_final_loss("fixed")
