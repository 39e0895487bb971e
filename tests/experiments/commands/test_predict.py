import csv
import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from ouidecay_jax.experiments import cli
from ouidecay_jax.experiments.commands.predict import format_csv
from tiny_runs import read_history


def predict(capsys, *arguments):
    cli.main(["predict", *map(str, arguments)])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_predict_reproduces_the_validation_accuracy(image_run, tmp_path, capsys):
    assert (
        predict(capsys, image_run.path, image_run.data / "val", "--out", tmp_path / "a.csv") == []
    )
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["path", "class", "probability"]
    assert {row["class"] for row in rows} == {"007", "'=1+1", 'a,"b" é'}
    hits = [row["path"].split(os.sep)[-2] == row["class"].removeprefix("'") for row in rows]
    best = min(read_history(image_run.path), key=lambda row: row["val_loss"])
    assert (len(hits), np.mean(hits)) == (48, best["val_accuracy"])


def test_another_format_of_an_image_gives_the_same_row(image_run, tmp_path, capsys):
    Image.open(image_run.data / "val/007/9.png").convert("L").save(tmp_path / "8.png")
    pixels = np.asarray(Image.open(tmp_path / "8.png"), np.uint16) * 257
    Image.fromarray(pixels).save(tmp_path / "16.tif")
    paths = tmp_path / "8.png", tmp_path / "16.tif"
    with pytest.raises(SystemExit, match=r"16\.tif.*--pixel-range"):
        predict(capsys, image_run.path, *paths)
    first, second = predict(capsys, image_run.path, *paths, "--pixel-range", 0, 65535)
    assert first | {"path": ""} == second | {"path": ""}


def test_text_stays_text_in_the_csv():
    rows = [("=cmd().png", "@SUM(A1)", 0.5), ("-1.png", "-1", 1.0), ("a\nb\udcff", "007", 0.25)]
    assert format_csv(rows) == (
        b'path,class,probability\n"./=cmd().png","\'@SUM(A1)",0.5\n"./-1.png","-1",1.0\n'
        b'"a\nb\xff","007",0.25\n'
    )


def test_a_failure_leaves_existing_files_intact(image_run, tmp_path, capsys):
    images, metrics = image_run.data / "val", image_run.path / "metrics.csv"
    with pytest.raises(SystemExit, match="does not hold predictions"):
        predict(capsys, image_run.path, images, "--out", metrics)
    (previous := tmp_path / "a.csv").write_bytes(contents := format_csv([("a", "b", 1.0)]))
    shutil.copy(metrics, images / "broken.png")
    with pytest.raises(SystemExit, match=r"broken\.png") as error:
        predict(capsys, image_run.path, images, "--out", previous)
    assert "\n" not in str(error.value)
    assert previous.read_bytes() == contents
    with pytest.raises(SystemExit, match=r"has no run\.json"):
        predict(capsys, images, images)
