"""Image augmentation on the device. Pixel values are floats in [0, 1]."""

import math

import dm_pix as pix
import jax
import jax.numpy as jnp

from ouidecay_jax.experiments.data.policies import Box, ColorJitter, Erasing, Policy
from ouidecay_jax.experiments.data.randaugment import (
    adjust_brightness,
    adjust_contrast,
    adjust_saturation,
    apply_rand_augment,
)

_BOX_ATTEMPTS = 10


def augment_images(
    key: jax.Array, images: jax.Array, aspects: jax.Array, policy: Policy, image_size: int
) -> jax.Array:
    """Augments each image of a batch independently. Erasing follows normalization.

    Args:
        key: the PRNG key.
        images: `(batch, height, width, channels)`.
        aspects: each image's width over its height, before it was resized to a square.
        policy: the operations and their strengths.
        image_size: the output's height and width.
    """

    def augment_image(key: jax.Array, image: jax.Array, aspect: jax.Array) -> jax.Array:
        crop_key, flip_key, jitter_key, operation_key = jax.random.split(key, 4)
        if policy.crop:
            image = _crop_and_resize(image, *sample_box(crop_key, policy.crop, aspect), image_size)
        else:
            image = _pad_and_crop(crop_key, image)
        image = pix.random_flip_left_right(flip_key, image)
        if policy.jitter:
            image = jitter_colors(jitter_key, image, policy.jitter)
        if policy.rand_augment:
            image = apply_rand_augment(operation_key, image, *policy.rand_augment)
        return image

    return jax.vmap(augment_image)(jax.random.split(key, len(images)), images, aspects)


def erase_boxes(key: jax.Array, images: jax.Array, erasing: Erasing) -> jax.Array:
    """Overwrites a random rectangle in some images of a normalized batch."""

    def erase_box(key: jax.Array, image: jax.Array) -> jax.Array:
        selection_key, box_key = jax.random.split(key)
        corner, extent = sample_box(box_key, erasing.box, jnp.ones(()))
        rows, columns = ((jnp.arange(size) + 0.5) / size for size in image.shape[:2])
        in_rows = (rows >= corner[0]) & (rows < corner[0] + extent[0])
        in_columns = (columns >= corner[1]) & (columns < corner[1] + extent[1])
        inside = in_rows[:, None, None] & in_columns[:, None]
        fill = jax.random.normal(jax.random.fold_in(key, 2), image.shape) if erasing.noise else 0
        return jnp.where(
            inside & jax.random.bernoulli(selection_key, erasing.probability), fill, image
        )

    return jax.vmap(erase_box)(jax.random.split(key, len(images)), images)


def sample_box(key: jax.Array, box: Box, aspect: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The corner and extent of the first attempt that fits, as fractions of (height, width)."""
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    shape = (_BOX_ATTEMPTS,)
    area = jax.random.uniform(area_key, shape, minval=box.area[0], maxval=box.area[1])
    low, high = map(math.log, box.ratio)
    ratio = jnp.exp(jax.random.uniform(ratio_key, shape, minval=low, maxval=high)) / aspect
    extents = jnp.sqrt(jnp.stack([area / ratio, area * ratio], 1))
    fits = (extents <= 1).all(1)
    extent = jnp.minimum(extents[fits.argmax()], 1)
    offset = jax.random.uniform(corner_key, (2,))
    if box.center_fallback:
        nearest_ratio = jnp.clip(aspect, *box.ratio) / aspect
        largest = jnp.minimum(jnp.stack([1 / nearest_ratio, nearest_ratio]), 1)
        extent, offset = jnp.where(fits.any(), extent, largest), jnp.where(fits.any(), offset, 0.5)
    return offset * (1 - extent), extent


def _pad_and_crop(key: jax.Array, image: jax.Array) -> jax.Array:
    padding = max(len(image) // 8, 1)  # 4 pixels on CIFAR.
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
    return pix.random_crop(key, padded, image.shape)


def _crop_and_resize(
    image: jax.Array, corner: jax.Array, extent: jax.Array, image_size: int
) -> jax.Array:
    scale = image_size / (extent * len(image))
    shape = (image_size, image_size, image.shape[-1])
    shift = -corner * image_size / extent
    return jax.image.scale_and_translate(image, shape, (0, 1), scale, shift, "linear")


def jitter_colors(key: jax.Array, image: jax.Array, jitter: ColorJitter) -> jax.Array:
    """Scales brightness, contrast and saturation, and rotates the hue."""
    limits = jnp.array([jitter.brightness, jitter.contrast, jitter.saturation])
    factors = jax.random.uniform(key, (3,), minval=1 - limits, maxval=1 + limits)
    hue_key, order_key = jax.random.split(jax.random.fold_in(key, 1))
    operations = [
        lambda image: adjust_brightness(image, factors[0]),
        lambda image: adjust_contrast(image, factors[1]),
        lambda image: adjust_saturation(image, factors[2]),
    ]
    if jitter.hue and image.shape[-1] == 3:
        operations.append(lambda image: pix.random_hue(hue_key, image, jitter.hue))
    if jitter.random_order:
        order = jax.random.permutation(order_key, len(operations))
        return jax.lax.scan(lambda x, i: (jax.lax.switch(i, operations, x), None), image, order)[0]
    for operation in operations:
        image = operation(image)
    return image
