"""Reads labeled images from the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ouidecay_jax.experiments.data.directories import LabeledImages
from ouidecay_jax.experiments.data.image_files import ImageFiles, ImageSource
from ouidecay_jax.experiments.errors import InputError


@dataclass(frozen=True)
class HubSource:
    repository: str
    image_column: str = "image"
    label_column: str = "label"
    validation_split: str = "test"


def read_hub(source: HubSource) -> LabeledImages:
    import datasets  # Slow to import, and most runs do without it.

    names = ["train", source.validation_split]
    try:
        # `split=` alone downloads every split, and Stanford Cars has several that are unused.
        # The checks would then miss those that the repository's card lists.
        splits = datasets.load_dataset(
            source.repository,
            data_files={name: f"**/{name}-*.parquet" for name in names},
            split=names,
            verification_mode="no_checks",
        )
    except OSError as error:
        raise InputError(
            f"Cannot load {source.repository} from Hugging Face: {error}. To work offline, give "
            "--data an image directory."
        ) from None

    def list_files(split: datasets.Dataset) -> ImageFiles:
        encoded = split.cast_column(source.image_column, datasets.Image(decode=False))

        def get_file(index: int) -> ImageSource:
            image = encoded[index][source.image_column]
            name = f"{index} of {source.repository}"
            return (name, image["bytes"]) if image["bytes"] else Path(image["path"])

        labels = split.data.column(source.label_column).to_numpy().astype(np.int32)
        return ImageFiles(labels, get_file)

    class_names = tuple(splits[0].features[source.label_column].names)
    origin = f"Training on {source.repository}; validating on its {source.validation_split} split."
    return LabeledImages(list_files(splits[0]), list_files(splits[1]), class_names, origin)
