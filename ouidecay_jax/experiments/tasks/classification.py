"""Image classification."""

import hashlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.augmentation import augment_images, erase_boxes
from ouidecay_jax.experiments.data.dataset import (
    Arrays,
    Dataset,
    Split,
    Stream,
    shuffle_indices,
    split_examples,
)
from ouidecay_jax.experiments.data.directories import LabeledImages, read_directory
from ouidecay_jax.experiments.data.hub import HubSource, read_hub
from ouidecay_jax.experiments.data.image_files import ImageFiles, read_encoded
from ouidecay_jax.experiments.data.images import PixelRange, decode_image, measure_median_size
from ouidecay_jax.experiments.data.pixel_range import measure_pixel_range
from ouidecay_jax.experiments.data.policies import POLICIES
from ouidecay_jax.experiments.models._registry import MODELS
from ouidecay_jax.experiments.tasks.base import Batch, Task
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing

MAX_BYTES_IN_MEMORY = 2**30
_CENTER_CROP = 0.875


class ImageClassification(Task):
    input_kind = "images"

    def prepare_training_inputs(self, recipe: Recipe, key: jax.Array, batch: Batch) -> jax.Array:
        policy, inputs = POLICIES[recipe.augmentation], batch["inputs"]
        if policy is None:
            return self.preprocessing.normalize_inputs(inputs)
        augment_key, erase_key = jax.random.split(key)
        aspects = batch.get("aspect", jnp.ones(len(inputs)))
        image_size = self.preprocessing.input_shape[0]
        images = augment_images(augment_key, inputs / 255, aspects, policy, image_size)
        images = self.preprocessing.normalize_inputs(images * 255)
        return erase_boxes(erase_key, images, policy.erasing) if policy.erasing else images


def load_digit_examples() -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[..., None] * (255 / 16)).round().astype(np.uint8)
    return {"inputs": images, "targets": digits.target.astype(np.int32)}


def load_digits_task(recipe: Recipe) -> Task:
    splits = split_examples(load_digit_examples(), recipe.train_size, recipe.val_size)
    dataset = Dataset(*splits, 10, tuple("0123456789"))
    return ImageClassification(dataset, Preprocessing.fit(dataset.probe["inputs"]))


def load_hub_task(source: HubSource, recipe: Recipe) -> Task:
    return _decode_task(_select_subsets(read_hub(source), recipe), recipe, None)


def load_directory_task(recipe: Recipe, pixel_range: PixelRange = None) -> Task:
    images = read_directory(Path(recipe.data), detect_splits=recipe.layout == "auto")
    images = _select_subsets(images, recipe)
    files = [*images.train, *images.validation]
    pixel_range = pixel_range or recipe.pixel_range or measure_pixel_range(files)
    return _decode_task(images, recipe, pixel_range)


def _select_subsets(images: LabeledImages, recipe: Recipe) -> LabeledImages:
    def select(files: ImageFiles, size: int | None) -> ImageFiles:
        return files.select(shuffle_indices(len(files.labels))[:size]) if size else files

    return images._replace(
        train=select(images.train, recipe.train_size),
        validation=select(images.validation, recipe.val_size),
    )


def _decode_task(images: LabeledImages, recipe: Recipe, pixel_range: PixelRange) -> Task:
    default_size = MODELS[recipe.model].max_default_image_size
    size = recipe.image_size or min(measure_median_size(images.train), default_size)
    train_crop: float | None
    stored_size, train_crop, validation_crop = size, 1.0, 1.0
    if (policy := POLICIES[recipe.augmentation]) and policy.crop:
        # Random crops are cut on the device, from the whole image at a slightly larger size.
        stored_size, train_crop, validation_crop = round(size / _CENTER_CROP), None, _CENTER_CROP
    streams = (
        _build_stream(images.train, stored_size, train_crop, pixel_range),
        _build_stream(images.validation, size, validation_crop, pixel_range),
    )
    fits = sum(each.size for each in streams) * stored_size**2 * 3 <= MAX_BYTES_IN_MEMORY
    splits: list[Split] = [each.load_all() if fits else each for each in streams]
    names = images.class_names
    dataset = Dataset(splits[0], splits[1], len(names), names, _describe_images(images))
    preprocessing = Preprocessing.fit(
        dataset.probe["inputs"],
        input_shape=(size, size, 3),
        crop_fraction=validation_crop,
        pixel_range=pixel_range,
    )
    return ImageClassification(dataset, preprocessing)


def _build_stream(
    files: ImageFiles, image_size: int, crop_fraction: float | None, pixel_range: PixelRange
) -> Stream:
    def load_example(index: int) -> Arrays:
        pixels, aspect = decode_image(files.get_file(index), image_size, crop_fraction, pixel_range)
        aspect_array = np.asarray(aspect, np.float32)
        return {"inputs": pixels, "targets": files.labels[index], "aspect": aspect_array}

    def hash_example(index: int) -> bytes:
        with read_encoded(files.get_file(index)) as encoded:
            return hashlib.sha256(encoded).digest() + files.labels[index].tobytes()

    return Stream(len(files.labels), load_example, hash_example)


def _describe_images(images: LabeledImages) -> str:
    names = images.class_names
    counts = (
        np.bincount(each.labels, minlength=len(names)) for each in (images.train, images.validation)
    )
    classes = ", ".join(f"{name!r} {a}/{b}" for name, a, b in zip(names, *counts, strict=True))
    return f"{images.origin}\n{len(names)} classes, with training/validation images: {classes}"
