import contextlib
import functools
import io
import shutil
from types import SimpleNamespace

import pytest

from images import write_images
from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.training import checkpoints, programs

CLASS_NAMES = ("007", "=1+1", 'a,"b" é')


@pytest.fixture(scope="session", autouse=True)
def keep_all_programs():
    """Tests alternate between more recipes than a command's cache holds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "_get_cached_programs", functools.cache(programs.Programs))
        yield


@pytest.fixture
def skip_checkpoints(monkeypatch):
    """Saving takes longer than a tiny run, and a sweep has many runs."""
    monkeypatch.setattr(checkpoints.CheckpointWriter, "add_epoch", lambda *_, **__: None)


@pytest.fixture(scope="session")
def shared_image_run(tmp_path_factory):
    """A run with mislabeled validation images, so that its best epoch is not its last."""
    root = tmp_path_factory.mktemp("image_run")
    data = write_images(root / "data", ("train", "val"), CLASS_NAMES, count=16)
    for index in range(4):
        source = data / "val" / CLASS_NAMES[0] / f"{index}.png"
        source.rename(data / "val" / CLASS_NAMES[1] / f"mislabeled{index}.png")
    flags = "--model mlp --depth 3 --norm none --epochs 8 --batch-size 8".split()  # noqa: SIM905
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["train", *flags, "--data", str(data), "--out", str(root / "run")])
    return SimpleNamespace(root=root, flags=flags, output=output.getvalue())


@pytest.fixture
def image_run(shared_image_run, tmp_path):
    """A copy of that run and of its data, which a test may change."""
    root = shutil.copytree(shared_image_run.root, tmp_path / "copy")
    return SimpleNamespace(
        path=root / "run",
        data=root / "data",
        class_names=CLASS_NAMES,
        command=["train", *shared_image_run.flags, "--data", str(root / "data")],
        output=shared_image_run.output,
    )
