import shutil

import numpy as np
import pytest

import ouidecay_jax as od
from images import write_images
from ouidecay_jax.experiments import load_run
from ouidecay_jax.experiments.tasks.registry import load_task
from tiny_runs import TINY, copy_stored_run, downgrade_to_format_1, read_history, train_tiny


@pytest.mark.parametrize("checkpoint", ["best", "last"])
def test_a_run_gives_its_validation_results_without_its_training_data(checkpoint, image_run):
    shutil.rmtree(image_run.data / "train")
    history = read_history(image_run.path)
    best = min(history, key=lambda row: row["val_loss"])
    assert best != history[-1]
    expected = best if checkpoint == "best" else history[-1]

    run = load_run(str(image_run.path), checkpoint=checkpoint)
    paths = sorted(image_run.data.glob("val/*/*.png"))
    labels = [run.class_names.index(path.parent.name) for path in paths]
    inputs = np.stack([run.preprocessing.load_image(path) for path in paths])
    logits = run.model.apply(run.variables, run.preprocessing.normalize_inputs(inputs), train=False)
    assert np.mean(np.argmax(logits, 1) == np.array(labels)) == expected["val_accuracy"]
    loss = -np.log(run.classify_images(paths)[range(len(paths)), labels]).mean()
    assert loss == pytest.approx(expected["val_loss"], rel=1e-5)
    assert run.metrics == expected
    assert od.metrics(run.opt_state)["ouidecay/step"] == expected["step"]


@pytest.mark.parametrize("name", ["run-format-1", "run-format-1-auto"])
def test_a_stored_run_of_format_1_opens_unchanged(name, tmp_path):
    path = copy_stored_run(name, tmp_path / "run")
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    run, validation = load_run(path), load_task(TINY).dataset.validation
    predictions = np.argmax(run.compute_outputs(validation["inputs"]), 1)
    assert np.mean(predictions == validation["targets"]) == read_history(path)[1]["val_accuracy"]
    assert od.metrics(run.opt_state)["ouidecay/step"] == read_history(path)[1]["step"]
    assert {file: file.read_bytes() for file in path.rglob("*") if file.is_file()} == before


def test_format_1_needs_its_own_data(image_run, tmp_path):
    expected = load_run(image_run.path)
    downgrade_to_format_1(image_run.path, data="moved")
    with pytest.raises(ValueError, match="needs the data that it was trained on"):
        load_run(image_run.path)
    with pytest.raises(ValueError, match="differs from the run's training data"):
        load_run(image_run.path, data=write_images(tmp_path / "other"))
    actual = load_run(image_run.path, data=image_run.data)
    assert actual.class_names == image_run.class_names
    assert actual.preprocessing == expected.preprocessing


def test_a_regression_restores_its_targets_scale(tmp_path):
    history = train_tiny(tmp_path, data="diabetes", method="fixed", depth=1, epochs=1)
    run = load_run(tmp_path)
    validation, scaling = load_task(run.recipe).dataset.validation, run.preprocessing
    outputs = np.asarray(run.compute_outputs(validation["inputs"]))
    errors = outputs * scaling.target_std + scaling.target_mean - validation["targets"]
    assert np.mean(errors**2) / scaling.target_std**2 == pytest.approx(history[0]["val_loss"], 1e-4)
    with pytest.raises(ValueError, match="does not classify images"):
        run.classify_images(["image.png"])


@pytest.mark.parametrize(
    ("pattern", "contents", "message"),
    [
        ("run.json", '{"format": 3}', "format 3"),
        ("run.json", '{"form', r"Cannot read .*run\.json"),
        ("checkpoints/*/default/manifest.ocdbt", "", r"Cannot read .*checkpoints"),
    ],
)
def test_an_unreadable_run_names_the_file(pattern, contents, message, image_run):
    for path in image_run.path.glob(pattern):
        path.write_text(contents)
    with pytest.raises(ValueError, match=message):
        load_run(image_run.path)
