"""Chooses one range of pixel values for all of a data set's images of more than 8 bits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ouidecay_jax.experiments.data.image_files import ImageSource, read_encoded
from ouidecay_jax.experiments.data.images import decode_high_depth, quantize_pixels
from ouidecay_jax.experiments.errors import InputError

_SAMPLE_SIZE = 2**22
_USUAL_MAXIMA = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
_OUTLIER_PERCENT = 0.5
_MIN_LEVEL_COUNT = 16


def measure_pixel_range(files: Sequence[ImageSource]) -> tuple[float, float] | None:
    """The values of black and white, or None if every image has 8 bits."""
    samples_by_type = _sample_pixels(files)
    if not samples_by_type:
        return None
    low, high = _choose_range(np.concatenate(list(samples_by_type.values())))
    for dtype, values in samples_by_type.items():
        level_count = len(np.unique(quantize_pixels(values, low, high)))
        if level_count < _MIN_LEVEL_COUNT and len(np.unique(values)) >= 4 * _MIN_LEVEL_COUNT:
            raise InputError(
                f"The pixel values span {low:g} to {high:g}, which leaves the {dtype} images "
                f"{level_count} gray levels. Save all images on one scale, or pass --pixel-range "
                "BLACK WHITE to exclude a no-data value."
            )
    return low, high


def _sample_pixels(files: Sequence[ImageSource]) -> dict[str, np.ndarray]:
    """Finite values from each high-depth image, with its extremes, by the name of their type."""
    samples = defaultdict(list)
    random, count = np.random.RandomState(0), max(_SAMPLE_SIZE // len(files), 16)
    for file in files:
        with read_encoded(file) as encoded:
            image = decode_high_depth(encoded)
        if image:
            values = image.color[np.isfinite(image.color)]
            if len(values) > count:
                values = np.append(random.choice(values, count), [values.min(), values.max()])
            samples[image.color.dtype.name].append(values.astype(np.float64))
    return {dtype: np.concatenate(parts) for dtype, parts in samples.items()}


def _choose_range(values: np.ndarray) -> tuple[float, float]:
    if not len(values):
        raise InputError("The floating-point images have no finite pixel value.")
    low, high = values.min(), values.max()
    inner_low, inner_high = np.percentile(values, [_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT])
    if 0 < inner_high - inner_low < (high - low) / 8:  # A few hot pixels would take most levels.
        low, high = inner_low, inner_high
    # With a usual range, the same picture gives the same pixels in every bit depth.
    for maximum in _USUAL_MAXIMA:
        if low >= 0 and high <= maximum <= 2 * (high - low):
            return 0.0, float(maximum)
    return float(low), float(high if high > low else low + 1)
