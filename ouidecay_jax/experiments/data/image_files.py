"""Encoded images and their labels."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from ouidecay_jax.experiments.errors import InputError

pillow_heif.register_heif_opener()

# Pillow recognizes these four formats, but cannot decode them.
_STUB_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG"}
IMAGE_SUFFIXES = frozenset(
    suffix
    for suffix, name in Image.registered_extensions().items()
    if name in (set(Image.OPEN) - _STUB_FORMATS) | {"MPO"}
)

ImageSource = Path | tuple[str, bytes]
"""A path, or a name and the encoded bytes."""


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """A split whose images are not yet decoded."""

    labels: np.ndarray
    get_file: Callable[[int], ImageSource]

    def select(self, indices: np.ndarray) -> "ImageFiles":
        return ImageFiles(self.labels[indices], lambda index: self.get_file(int(indices[index])))

    def __iter__(self) -> Iterator[ImageSource]:
        return map(self.get_file, range(len(self.labels)))


@contextmanager
def read_encoded(file: ImageSource) -> Iterator[bytes]:
    """Yields the file's bytes. An error in the block becomes an `InputError` that names it."""
    try:
        yield file.read_bytes() if isinstance(file, Path) else file[1]
    except Exception as error:  # The decoders raise many types.
        name = file if isinstance(file, Path) else file[0]
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it has no known image format" if unknown else error
        raise InputError(f"Cannot read the image {name}: {reason}.") from None
