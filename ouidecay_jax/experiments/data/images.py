"""Decodes an image file to an upright 8-bit RGB square."""

import io
from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from ouidecay_jax.experiments.data.image_files import ImageFiles, ImageSource, read_encoded

PixelRange = tuple[float, float] | Literal["nominal"] | None
"""Black and white in images of more than 8 bits. With None, such an image is an error.

"nominal" takes the range from each image's type. Runs of format 1 were trained so.
"""

_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_PREFIX, _TIFF_PREFIXES = b"\xff\xd8", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class HighDepthImage(NamedTuple):
    """An image of more than 8 bits. `color` has one or three channels, and `alpha` one."""

    color: np.ndarray
    alpha: np.ndarray | None
    orientation: int


def decode_image(
    file: ImageSource, image_size: int, crop_fraction: float | None, pixel_range: PixelRange
) -> tuple[np.ndarray, float]:
    """The pixels, and the width over the height of the region that they show.

    That region is a central square of `crop_fraction` of the shorter side, or with None the
    whole image.
    """
    with read_encoded(file) as encoded:
        image = _decode_upright(encoded, image_size, pixel_range)
    width, height = image.size
    box = None
    if crop_fraction is not None:
        half = crop_fraction * min(width, height) / 2
        box = (width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half)
    pixels = np.asarray(image.resize((image_size, image_size), Image.Resampling.BILINEAR, box))
    return pixels, width / height if box is None else 1.0


def measure_median_size(files: ImageFiles) -> int:
    """The median shorter side of 33 evenly spaced images."""
    sizes = []
    for file in files.select(np.linspace(0, len(files.labels) - 1, 33, dtype=int)):
        with read_encoded(file) as encoded:
            image = decode_high_depth(encoded)
            sizes.append(min(image.color.shape[:2] if image else _open_image(encoded).size))
    return int(np.median(sizes))


def decode_high_depth(encoded: bytes) -> HighDepthImage | None:
    """None for an 8-bit image. Pillow would truncate 16-bit color, and lacks many TIFF types."""
    if encoded.startswith(_JPEG_PREFIX):
        return None
    if encoded.startswith(_TIFF_PREFIXES):
        return _decode_high_depth_tiff(encoded)
    image = _open_image(encoded)
    if image.format == "PNG" and ";16" in str(image.tile[0].args):
        import imagecodecs

        pixels = np.atleast_3d(imagecodecs.png_decode(encoded))
        return _split_channels(pixels, pixels.shape[-1] in (2, 4), _read_orientation(image))
    if image.mode[0] in "IF":
        return HighDepthImage(np.atleast_3d(np.asarray(image)), None, _read_orientation(image))
    return None


def _decode_high_depth_tiff(encoded: bytes) -> HighDepthImage | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(encoded)) as tiff:
        page = tiff.pages.first
        # Pillow converts the other color spaces, such as CMYK.
        if page.dtype is None or page.dtype.itemsize == 1 or page.photometric > 2:
            return None
        pixels = np.atleast_3d(page.asarray())
        pixels = np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels
        orientation = page.tags.valueof(ExifTags.Base.Orientation, 1)
        return _split_channels(pixels, any(page.extrasamples), orientation)


def _split_channels(pixels: np.ndarray, has_alpha: bool, orientation: int) -> HighDepthImage:
    color, alpha = (pixels[..., :-1], pixels[..., -1:]) if has_alpha else (pixels, None)
    if color.shape[-1] not in (1, 3):
        raise ValueError(f"it has {color.shape[-1]} channels, and only gray and RGB are supported")
    return HighDepthImage(color, alpha, orientation)


def quantize_pixels(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Maps `low` and NaN to 0, and `high` to 255."""
    scaled = (values.astype(np.promote_types(values.dtype, np.float32)) - low) / (high - low)
    return (np.nan_to_num(scaled).clip(0, 1) * 255).round().astype(np.uint8)


def _open_image(encoded: bytes) -> ImageFile:
    return Image.open(io.BytesIO(encoded))


def _read_orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` also rewrites the metadata, and fails where that is malformed."""
    image.load()
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels have loaded, so only the metadata is invalid.
        return 1


def _decode_upright(encoded: bytes, image_size: int, pixel_range: PixelRange) -> Image.Image:
    if pixel_range != "nominal" and (high_depth := decode_high_depth(encoded)):
        image, orientation = _reduce_depth(high_depth, pixel_range), high_depth.orientation
    else:
        image = _open_image(encoded)
        image.draft(None, (2 * image_size, 2 * image_size))  # A JPEG decodes faster at low scale.
        orientation = _read_orientation(image)
        if image.mode[0] in "IF":
            values = np.asarray(image, np.float32)
            white = 65535 if image.mode[0] == "I" else 1 if values.max() <= 1 else 255
            image = Image.fromarray(quantize_pixels(values, 0, white))
    if orientation in _TRANSPOSITIONS:
        image = image.transpose(_TRANSPOSITIONS[orientation])
    if image.has_transparency_data:
        # Dropping alpha would reveal the arbitrary color of transparent pixels.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduce_depth(image: HighDepthImage, pixel_range: tuple[float, float] | None) -> Image.Image:
    if pixel_range is None:
        raise ValueError(
            f"its pixels are {image.color.dtype}, and the run has only seen 8-bit images. Pass "
            "--pixel-range BLACK WHITE"
        )
    pixels = quantize_pixels(image.color, *pixel_range)
    if image.alpha is not None:
        opaque = 1 if image.alpha.dtype.kind == "f" else np.iinfo(image.alpha.dtype).max
        pixels = np.concatenate([pixels, quantize_pixels(image.alpha, 0, opaque)], -1)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
