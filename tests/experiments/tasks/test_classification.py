import numpy as np
import pytest
from PIL import Image

from images import make_image, swap_directories, write_images
from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import Stream
from ouidecay_jax.experiments.tasks import classification
from ouidecay_jax.experiments.tasks.registry import load_task
from ouidecay_jax.experiments.training.lookup import load_stored_task
from ouidecay_jax.experiments.training.record import RunRecord
from tiny_runs import drop_seconds, train_tiny


@pytest.mark.parametrize("memory_limit", [0, 2**30], ids=["streamed", "in memory"])
def test_the_digest_covers_every_example_of_both_splits(memory_limit, tmp_path, monkeypatch):
    monkeypatch.setattr(classification, "MAX_BYTES_IN_MEMORY", memory_limit)
    root = write_images(tmp_path / "data", ("train", "val"))

    def compute_digest(root=root):
        return load_task(Recipe(data=str(root))).dataset.content_digest

    digests = [compute_digest()]
    assert compute_digest(write_images(tmp_path / "copy", ("train", "val"))) == digests[0]
    for split in ("train", "val"):
        make_image(0, 99).save(root / split / "cat" / "5.png")
        digests.append(compute_digest())
    swap_directories(root / "val" / "cat", root / "val" / "dog")
    assert len({*digests, compute_digest()}) == 4


@pytest.mark.usefixtures("skip_checkpoints")
def test_streaming_gives_what_memory_gives(tmp_path, monkeypatch):
    """The 36 training images end in a partial batch."""
    data = str(write_images(tmp_path / "data", count=23))
    settings = {"data": data, "batch_size": 8, "epochs": 2, "keep_last_batch": True}
    settings |= {"method": "fixed", "depth": 1}
    in_memory = train_tiny(tmp_path / "memory", **settings)
    assert in_memory[0]["step"] == 5
    monkeypatch.setattr(classification, "MAX_BYTES_IN_MEMORY", 0)
    assert isinstance(load_task(Recipe(data=data)).dataset.train, Stream)
    streamed = train_tiny(tmp_path / "stream", **settings)
    assert drop_seconds(streamed)[-1] == pytest.approx(drop_seconds(in_memory)[-1], abs=1e-4)


def test_12_bit_images_give_the_task_of_8_bit_ones_and_format_1_keeps_its_scaling(tmp_path):
    for path in write_images(tmp_path).rglob("*.png"):
        Image.open(path).getchannel(0).save(path)
    recipe = Recipe(data=str(tmp_path))
    expected = load_task(recipe).dataset
    for path in tmp_path.rglob("*.png"):
        pixels = np.asarray(Image.open(path)) * (4095 / 255)
        Image.fromarray(pixels.round().astype(np.uint16)).save(path)
    task = load_task(recipe)
    assert task.dataset.content_digest == expected.content_digest
    (record := tmp_path / ".run.json").write_text(RunRecord.describe(recipe, task, 8).serialize())
    assert RunRecord.read(record).preprocessing.pixel_range == (0, 4095)

    nominal = classification.load_directory_task(recipe, "nominal").dataset
    assert nominal.train["inputs"].max() == 16
    stored = RunRecord(recipe, nominal.identity)
    assert load_stored_task(recipe, stored).dataset.content_digest == nominal.content_digest


def test_inference_decodes_as_validation_does_with_random_crops(tmp_path):
    root = write_images(tmp_path, ("train", "val"), count=2)
    task = load_task(Recipe(data=str(root), augmentation="paper-food", image_size=7))
    assert task.dataset.train["inputs"].shape[1:] == (8, 8, 3)
    actual = task.preprocessing.load_image(root / "val" / "cat" / "0.png")
    np.testing.assert_array_equal(actual, task.dataset.validation["inputs"][0])


def test_a_run_of_format_1_keeps_a_layout_that_is_now_ambiguous(tmp_path):
    recipe = Recipe(data=str(write_images(tmp_path, ("cat", "dog"), ("2020", "2021"))))
    identity = load_task(Recipe(data=recipe.data, layout="classes")).dataset.identity
    task = load_stored_task(recipe, RunRecord(recipe, identity))
    assert task.dataset.class_names == ("cat", "dog")
    with pytest.raises(ValueError, match="ambiguous"):
        load_stored_task(recipe, RunRecord(recipe, identity | {"digest": "other"}))
