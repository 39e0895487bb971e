"""Image directories for tests."""

import numpy as np
from PIL import Image


def make_image(label, index=0, size=(12, 12)):
    """Noise with a tint that identifies its class."""
    pixels = np.random.default_rng([label, index]).integers(0, 128, (*size[::-1], 3), np.uint8)
    pixels[..., label % 3] += 127
    return Image.fromarray(pixels)


def write_images(root, splits=("",), classes=("cat", "dog"), count=10):
    for offset, split in enumerate(splits):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                make_image(label, 1000 * offset + index).save(root / split / name / f"{index}.png")
    return root


def swap_directories(first, second):
    temporary = first.rename(first.with_name("temporary"))
    second.rename(first)
    temporary.rename(second)
