"""Reads the labeled images of a directory."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ouidecay_jax.experiments.data.dataset import split_indices
from ouidecay_jax.experiments.data.file_tree import (
    Directory,
    is_image,
    scan_directory,
    warn_of_ignored_files,
)
from ouidecay_jax.experiments.data.image_files import ImageFiles
from ouidecay_jax.experiments.data.layout import EXPECTED_LAYOUT, find_splits
from ouidecay_jax.experiments.errors import InputError

_METADATA_SUFFIXES = {
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html"),
    *(".log", ".py", ".ipynb", ".sh", ".xlsx", ".mat", ".cache"),
}

_logger = logging.getLogger(__name__)


class LabeledImages(NamedTuple):
    """`origin` tells the user where the two splits came from."""

    train: ImageFiles
    validation: ImageFiles
    class_names: tuple[str, ...]
    origin: str


def read_directory(path: Path, detect_splits: bool = True) -> LabeledImages:
    """Without a validation split, a fifth of each class validates."""
    root = scan_directory(path)
    training, validation = find_splits(root) if detect_splits else (root, None)
    owners: dict[Path, Path] = {}
    train_images = _list_images_by_class(training, owners)
    class_names = tuple(sorted(train_images))
    if len(class_names) < 2:
        raise InputError(
            f"{path} holds images of {len(class_names)} classes, and needs two. {EXPECTED_LAYOUT}"
        )
    files = _label_files(train_images, class_names)
    if validation is None:
        train, held_out = map(files.select, split_indices(files.labels, 0.2))
        origin = f"Training on {training.path}; a fifth of each class validates."
        return LabeledImages(train, held_out, class_names, origin)
    validation_images = _list_images_by_class(validation, owners)
    if unknown := sorted(set(validation_images) - set(class_names)):
        raise InputError(
            f"{validation.path} has the class {unknown[0]!r}, which {training.path} lacks."
        )
    origin = f"Training on {training.path}; validating on {validation.path}."
    return LabeledImages(files, _label_files(validation_images, class_names), class_names, origin)


def _list_images_by_class(split: Directory, owners: dict[Path, Path]) -> dict[str, list[Path]]:
    """`owners` records the class directory through which each real directory was reached."""
    images_by_class: dict[str, list[Path]] = {}
    ignored: list[Path] = []
    for directory in split.subdirectories:
        images: list[Path] = []
        others: list[Path] = []
        for parent, file in directory.walk_files():
            (images if is_image(file) else others).append(file)
            owner = owners.setdefault(parent.real_path, directory.path)
            if owner != directory.path and is_image(file):
                raise InputError(
                    f"A symbolic link puts {parent.real_path} in both {owner} and "
                    f"{directory.path}. An image needs one class and one split."
                )
        if images:
            images_by_class.setdefault(directory.name, []).extend(images)
            ignored += others
        else:
            _report_class_without_images(directory.path, others)
    warn_of_ignored_files(ignored)
    if images_by_class and (loose := split.own_images):
        _logger.warning("Ignored %d images in no class, such as %s.", len(loose), loose[0])
    return images_by_class


def _report_class_without_images(directory: Path, files: list[Path]) -> None:
    if unknown := [file for file in files if file.suffix.lower() not in _METADATA_SUFFIXES]:
        raise InputError(
            f"The class {directory} has no image of a supported type, only files such as "
            f"{unknown[0].name!r}. Convert them, or move the directory out of the data."
        )
    _logger.warning("%s is not a class: it holds no images.", directory)


def _label_files(
    images_by_class: dict[str, list[Path]], class_names: tuple[str, ...]
) -> ImageFiles:
    paths = [path for name in class_names for path in images_by_class.get(name, ())]
    counts = [len(images_by_class.get(name, ())) for name in class_names]
    labels = np.repeat(np.arange(len(class_names), dtype=np.int32), counts)
    return ImageFiles(labels, paths.__getitem__)
