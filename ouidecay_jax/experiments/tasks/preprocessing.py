"""From raw inputs to a model's inputs. A run stores this, so that inference needs no data."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image

from ouidecay_jax.experiments.data.image_files import ImageSource
from ouidecay_jax.experiments.data.images import PixelRange, decode_image


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How a run reads and normalizes its inputs.

    Attributes:
        input_shape: of one example. For images, `(height, width, channels)`.
        input_dtype: of raw inputs: uint8 images, float32 features or int32 tokens.
        input_mean: for each channel, in raw units. Empty for tokens, which are not normalized.
        input_std: likewise.
        crop_fraction: the side of an image's central square, over its shorter side.
        pixel_range: black and white in images of more than 8 bits.
        target_mean: a regression predicts `outputs * target_std + target_mean`.
        target_std: see `target_mean`.
    """

    input_shape: tuple[int, ...]
    input_dtype: str
    input_mean: tuple[float, ...] = ()
    input_std: tuple[float, ...] = ()
    crop_fraction: float = 1.0
    pixel_range: PixelRange = None
    target_mean: tuple[float, ...] = ()
    target_std: float = 1.0

    @classmethod
    def fit(cls, inputs: np.ndarray, **fields: Any) -> "Preprocessing":
        """Standardizes the last axis of `inputs`. `fields` sets the other attributes."""
        channels = inputs.reshape(-1, inputs.shape[-1])
        mean = channels.mean(0, dtype=np.float64)
        # In chunks, as the float64 deviations of large images would take gigabytes.
        chunks = np.array_split(channels, len(channels) // 2**20 + 1)
        std = np.sqrt(sum(np.square(chunk - mean).sum(0) for chunk in chunks) / len(channels))
        # The floor keeps a nearly constant feature from being amplified.
        std = np.where(std > 0, np.maximum(std, std.mean() / 4), 1)
        statistics: dict[str, Any] = {
            "input_shape": inputs.shape[1:],
            "input_mean": tuple(mean.astype(np.float32).tolist()),
            "input_std": tuple(std.astype(np.float32).tolist()),
        }
        return cls(input_dtype=inputs.dtype.name, **statistics | fields)

    def normalize_inputs(self, inputs: Any) -> Any:
        """Takes a batch of raw inputs, as a NumPy or JAX array."""
        if not self.input_mean:
            return inputs
        mean, std = (np.array(each, np.float32) for each in (self.input_mean, self.input_std))
        return (inputs - mean) / std

    def load_image(self, file: ImageSource) -> np.ndarray:
        """The raw input for an image file, decoded as the run's validation images were."""
        pixels, _ = decode_image(file, self.input_shape[0], self.crop_fraction, self.pixel_range)
        if self.input_shape[-1] == 1:
            return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
        return pixels

    def make_example_inputs(self) -> np.ndarray:
        """A batch of model inputs with which to initialize a model."""
        return self.normalize_inputs(np.zeros((2, *self.input_shape), self.input_dtype))
