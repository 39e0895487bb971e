import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from images import make_image
from ouidecay_jax.experiments.data.images import decode_image
from ouidecay_jax.experiments.data.pixel_range import measure_pixel_range
from ouidecay_jax.experiments.errors import InputError

LEVELS = np.arange(256).reshape(16, 16)


def encode_with_pillow(image, image_format, **options):
    image.save(encoded := io.BytesIO(), image_format, **options)
    return "image", encoded.getvalue()


def encode_tiff(pixels, **options):
    tifffile.imwrite(encoded := io.BytesIO(), pixels, **options)
    return "image", encoded.getvalue()


def decode_all(*files):
    pixel_range = measure_pixel_range(files)
    return np.array([decode_image(file, 16, 1.0, pixel_range)[0] for file in files], int)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        *[("L", "jpeg"), ("P", "gif"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpeg")],
        *[("RGB", "webp"), ("RGB", "bmp"), ("RGB", "tiff"), ("RGB", "heif")],
    ],
)
def test_every_mode_and_format_gives_the_same_gray(mode, image_format):
    image = Image.new("RGB", (31, 17), (102, 102, 102)).convert(mode)
    np.testing.assert_allclose(decode_all(encode_with_pillow(image, image_format)), 102, atol=2)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *[("uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 16)],
        *[("int16", -1000, 3000), ("int32", 0, 255), ("int32", 2**22, 2**30)],
        *[("uint32", 0, 2**32 - 1), ("float32", 0, 1), ("float32", 0, 1.001)],
        *[("float32", 300, 4380), ("float64", -1, 1), ("float16", 0, 1)],
    ],
)
def test_every_type_and_range_of_tiff_gives_the_8_bit_levels(dtype, black, white):
    pixels = (black + LEVELS / 255 * (white - black) + 0.5 * ("int" in dtype)).astype(dtype)
    np.testing.assert_array_equal(decode_all(encode_tiff(pixels))[0, ..., 0], LEVELS)


@pytest.mark.parametrize(
    "encode",
    [
        lambda pixels: ("image", imagecodecs.png_encode(pixels)),
        lambda pixels: encode_tiff(pixels, photometric="rgb", compression="lzw"),
        lambda pixels: encode_tiff(np.moveaxis(pixels, -1, 0), photometric="rgb", planarconfig=2),
        lambda pixels: ("image", imagecodecs.png_encode(np.insert(pixels, 3, 65535, -1))),
    ],
    ids=["png", "tiff", "planar tiff", "png with alpha"],
)
def test_12_bit_color_gives_the_8_bit_levels(encode):
    expected = np.stack([LEVELS, LEVELS.T, 255 - LEVELS], -1)
    pixels = np.ascontiguousarray((expected / 255 * 4095).round(), np.uint16)
    np.testing.assert_array_equal(decode_all(encode(pixels))[0], expected)


def test_one_range_keeps_a_dark_image_dark():
    images = (Image.fromarray((LEVELS * factor).astype(np.uint16)) for factor in (4, 16))
    pixels = decode_all(*(encode_with_pillow(image, "png") for image in images))
    assert pixels.max((1, 2, 3)).tolist() == [64, 254]


@pytest.mark.parametrize("outlier", [1e9, -9999, np.nan, np.inf])
def test_an_outlier_does_not_flatten_the_contrast(outlier):
    damaged = LEVELS.astype(np.float32)
    damaged[3, 3] = outlier
    files = [encode_tiff(damaged), *[encode_tiff(LEVELS.astype(np.float32))] * 3]
    np.testing.assert_array_equal(decode_all(*files)[1, ..., 0], LEVELS)


def test_images_on_different_scales_are_refused():
    files = (
        encode_tiff((LEVELS / 255).astype("float32")),
        encode_tiff(LEVELS.astype("uint16") * 257),
    )
    with pytest.raises(InputError, match=r"float32 images 1 gray levels.*--pixel-range"):
        decode_all(*files)


def test_a_high_depth_image_needs_a_range():
    with pytest.raises(InputError, match="--pixel-range"):
        decode_image(encode_tiff(LEVELS.astype(np.uint16)), 16, 1.0, None)


@pytest.mark.parametrize("image_format", ["png", "tiff"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_the_exif_orientation_is_applied(image_format, dtype):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = Image.fromarray(np.rot90(LEVELS).astype(dtype))
    actual = decode_all(encode_with_pillow(rotated, image_format, exif=exif))
    np.testing.assert_array_equal(actual[0, ..., 0], LEVELS)


@pytest.mark.parametrize("image_format", ["png", "webp", "jpeg"])
def test_malformed_exif_is_ignored(image_format):
    damaged = encode_with_pillow(make_image(0), image_format, exif=b"Exif\0\0" + bytes(16))
    np.testing.assert_array_equal(
        *decode_all(damaged, encode_with_pillow(make_image(0), image_format))
    )


def test_a_valid_orientation_beside_a_malformed_tag_is_applied():
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\x06") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    rotated = Image.fromarray(np.rot90(LEVELS).astype(np.uint8))
    actual = decode_all(encode_with_pillow(rotated, "jpeg", exif=exif, quality=100))
    np.testing.assert_allclose(actual[0, ..., 0], LEVELS, atol=2)


@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_image_is_named(length):
    with pytest.raises(InputError, match=r"dog/7\.png"):
        decode_all(("dog/7.png", encode_with_pillow(make_image(0), "png")[1][:length]))
