"""RandAugment (Cubuk et al., 2020), with torchvision's fourteen operations and strengths."""

import dm_pix as pix
import jax
import jax.numpy as jnp

_MAX_MAGNITUDE = 30
OPERATIONS = (
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate"),
    *("brightness", "color", "contrast", "sharpness"),
    *("posterize", "solarize", "autocontrast", "equalize"),
)
_WARP_COUNT = 6


def apply_rand_augment(
    key: jax.Array, image: jax.Array, operation_count: int, magnitude: int
) -> jax.Array:
    choice_key, sign_key = jax.random.split(key)
    choices = jax.random.randint(choice_key, (operation_count,), 0, len(OPERATIONS))
    signs = jax.random.rademacher(sign_key, (operation_count,))
    for choice, sign in zip(choices, signs, strict=True):
        image = apply_operation(image, choice, sign, magnitude)
    return image


def apply_operation(
    image: jax.Array, choice: jax.Array, sign: jax.Array, magnitude: int
) -> jax.Array:
    """Applies `OPERATIONS[choice]`. A batch computes every branch, so the warps share one."""
    strength = magnitude / _MAX_MAGNITUDE
    quantum = 2 ** round(4 * strength)
    factor = 1 + 0.9 * strength * sign
    levels = (image * 255).round().astype(jnp.int32)
    return jax.lax.select_n(
        jnp.maximum(choice - _WARP_COUNT + 1, 0),
        _warp(image, jnp.minimum(choice, _WARP_COUNT - 1), sign, strength),
        adjust_brightness(image, factor),
        adjust_saturation(image, factor),
        adjust_contrast(image, factor),
        _blend(image, _smooth_image(image), factor),
        (levels // quantum * quantum).astype(image.dtype) / 255,
        pix.solarize(image, 1 - strength),
        _autocontrast(image),
        jax.vmap(_equalize, -1, -1)(levels).astype(image.dtype) / 255,
    )


def _blend(image: jax.Array, base: jax.Array | float, factor: jax.Array) -> jax.Array:
    """dm-pix adds brightness and saturates in HSV; the recipes blend with a base image."""
    return jnp.clip(base + factor * (image - base), 0, 1)


def _to_grayscale(image: jax.Array) -> jax.Array:
    return pix.rgb_to_grayscale(image) if image.shape[-1] == 3 else image


def adjust_brightness(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend(image, 0.0, factor)


def adjust_contrast(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend(image, _to_grayscale(image).mean(), factor)


def adjust_saturation(image: jax.Array, factor: jax.Array) -> jax.Array:
    return _blend(image, _to_grayscale(image), factor)


def _warp(image: jax.Array, choice: jax.Array, sign: jax.Array, strength: float) -> jax.Array:
    side = len(image)
    shear, shift = 0.3 * strength * sign, int(150 / 331 * side * strength) * sign
    angle = jnp.deg2rad(30 * strength * sign)
    cos, sin, center = jnp.cos(angle), jnp.sin(angle), (side - 1) / 2
    # For each output pixel (row, column, 1), the input pixel that it shows.
    source = jnp.array(
        [
            [[1, 0, 0], [0, 1, 0]],
            [[1, 0, 0], [shear, 1, shear / 2]],
            [[1, shear, shear / 2], [0, 1, 0]],
            [[1, 0, 0], [0, 1, -shift]],
            [[1, 0, -shift], [0, 1, 0]],
            [[cos, sin, center * (1 - cos - sin)], [-sin, cos, center * (1 - cos + sin)]],
        ]
    )[choice]
    row, column = jnp.indices((side, side), source.dtype)
    rows, columns = (jnp.round(a * row + b * column + c).astype(jnp.int32) for a, b, c in source)
    return image.at[rows, columns].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _smooth_image(image: jax.Array) -> jax.Array:
    if len(image) < 3:
        return image
    around = jax.lax.reduce_window(image, 0.0, jax.lax.add, (3, 3, 1), (1, 1, 1), "VALID")
    return image.at[1:-1, 1:-1].set((around + 4 * image[1:-1, 1:-1]) / 13)


def _autocontrast(image: jax.Array) -> jax.Array:
    low, high = image.min((0, 1)), image.max((0, 1))
    return jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-6), image)


def _equalize(levels: jax.Array) -> jax.Array:
    histogram = jnp.bincount(levels.ravel(), length=256)
    step = (levels.size - histogram[levels.max()]) // 255
    table = (histogram.cumsum() - histogram + step // 2) // jnp.maximum(step, 1)
    return jnp.where(step > 0, jnp.minimum(table, 255)[levels], levels)
