import io

import datasets
import numpy as np
import pytest

from images import make_image
from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import count_examples
from ouidecay_jax.experiments.tasks.registry import load_task

CARD = """---
configs:
- config_name: plain_text
  default: true
  data_files:
  - {{split: train, path: data/train-*}}
  - {{split: {validation}, path: data/{validation}-*}}
  - {{split: contrast, path: data/contrast-*}}
dataset_info:
  config_name: plain_text
  splits:
  - {{name: train, num_examples: 4}}
  - {{name: {validation}, num_examples: 2}}
  - {{name: contrast, num_examples: 2}}
---
"""


@pytest.mark.parametrize(
    ("name", "repository", "image", "label", "validation"),
    [
        ("cifar10", "uoft-cs/cifar10", "img", "label", "test"),
        ("cifar100", "uoft-cs/cifar100", "img", "fine_label", "test"),
        ("food101", "ethz/food101", "image", "label", "validation"),
        ("stanfordcars", "tanganke/stanford_cars", "image", "label", "test"),
    ],
)
def test_a_named_data_set_reads_only_its_two_splits(
    name, repository, image, label, validation, tmp_path, monkeypatch
):
    """`datasets` takes a local directory with a repository's name in place of the hub's."""
    features = datasets.Features(
        {image: datasets.Image(), label: datasets.ClassLabel(names=["a", "b", "c"])}
    )
    for split, labels in {"train": [0, 1, 2, 1], validation: [2, 0]}.items():
        files = []
        for each in labels:
            make_image(each).save(file := io.BytesIO(), "png")
            files.append({"bytes": file.getvalue(), "path": None})
        table = datasets.Dataset.from_dict({image: files, label: labels}, features)
        table.to_parquet(tmp_path / repository / "data" / f"{split}-00000-of-00001.parquet")
    (tmp_path / repository / "README.md").write_text(CARD.format(validation=validation))
    (tmp_path / repository / "data" / "contrast-00000-of-00001.parquet").write_text("unused")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    dataset = load_task(Recipe(data=name)).dataset
    assert (count_examples(dataset.train), dataset.class_names) == (4, ("a", "b", "c"))
    assert dataset.validation["targets"].tolist() == [2, 0]
    np.testing.assert_array_equal(dataset.validation["inputs"][0], make_image(2))
