import resource
import subprocess
import sys

import pytest

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.training.trainer import Trainer
from tiny_runs import TINY_FLAGS, read_history


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --epochs 0", "--epochs must be at least 1"),
        ("train --learning-rate nan", "--learning-rate must be finite"),
        ("train --image-size 100000", "--image-size must be at most 1024"),
        ("train --width 1000000", "--width must be at most 16384"),
        ("train --depth 100000", "--depth must be at most 1000"),
        ("train --depth 100", "past the limit of 16384 channels"),
        ("train --model mlp --width 16384", "past the limit of 1,000,000,000"),
        ("train --epochs 2000000000", "past the limit of 2147483647"),
        ("train --method auto --optimizer adam", "needs --optimizer adamw"),
        ("train --data nowhere", "neither a directory"),
        ("compare --weight-decays -1", "--weight-decay must be"),
        ("testbed --tasks nothing", "--tasks from"),
        ("bench --only nothing", "--only matches none"),
        ("predict nowhere .", "holds no images"),
    ],
)
def test_invalid_input_gives_one_line_and_no_directory(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as error:
        cli.main(arguments.split())
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())


def test_running_out_of_memory_gives_one_line_and_no_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "run_epoch", lambda *_: bytearray(2**60))
    with pytest.raises(SystemExit, match="out of memory"):
        cli.main(["train", *TINY_FLAGS, "--out", str(tmp_path / "runs" / "run")])
    assert not list(tmp_path.iterdir())


def test_a_failed_checkpoint_gives_one_line_and_the_run_can_be_repeated(tmp_path, caplog):
    arguments = ["train", *TINY_FLAGS, "--out", str(tmp_path)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"Cannot save a checkpoint .* too large") as error:
            cli.main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "\n" not in str(error.value)
    assert not [record for record in caplog.records if record.name in ("absl", "asyncio")]
    cli.main(arguments)
    assert [row["epoch"] for row in read_history(tmp_path)] == [1, 2, 3, 4]


def test_parsing_imports_no_jax():
    code = (
        "import sys; from ouidecay_jax.experiments import cli\n"
        "cli.parse_arguments(['compare', '--table', '2']); print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
