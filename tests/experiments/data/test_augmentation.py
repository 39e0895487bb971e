import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from scipy.stats import wasserstein_distance

from images import make_image
from ouidecay_jax.experiments.data.augmentation import (
    augment_images,
    erase_boxes,
    jitter_colors,
    sample_box,
)
from ouidecay_jax.experiments.data.policies import POLICIES
from ouidecay_jax.experiments.data.randaugment import (
    OPERATIONS,
    apply_operation,
    apply_rand_augment,
)

KEY = jax.random.key(0)


def make_affine(*coefficients):
    return lambda image: image.transform(image.size, Image.Transform.AFFINE, coefficients)


PILLOW_OPERATIONS = {
    "identity": lambda image: image,
    "shear_x": make_affine(1, 0.09, 0, 0, 1, 0),
    "shear_y": make_affine(1, 0, 0, 0.09, 1, 0),
    "translate_x": make_affine(1, 0, -4, 0, 1, 0),
    "translate_y": make_affine(1, 0, 0, 0, 1, -4),
    "rotate": lambda image: image.rotate(9),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(1.27),
    "color": lambda image: ImageEnhance.Color(image).enhance(1.27),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.27),
    "sharpness": lambda image: ImageEnhance.Sharpness(image).enhance(1.27),
    "posterize": lambda image: ImageOps.posterize(image, 7),
    "solarize": lambda image: ImageOps.solarize(image, 178.5),
    "autocontrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
}
apply_jitted = jax.jit(apply_operation, static_argnums=3)
erase_jitted = jax.jit(erase_boxes, static_argnums=2)


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_randaugment_is_pillow_s(name):
    image = make_image(0, size=(32, 32))
    actual = apply_jitted(np.float32(image) / 255, OPERATIONS.index(name), 1, 9) * 255
    tolerance = 1e-3 if name == "posterize" else 1.5
    assert np.mean(abs(actual - np.float32(PILLOW_OPERATIONS[name](image))) > tolerance) < 0.01


@pytest.mark.parametrize(("kind", "side"), [("crop-flip", 12), ("paper-cars", 10)])
def test_each_image_gets_its_own_draw(kind, side):
    images = np.stack([np.float32(make_image(0)) / 255] * 8)
    actual = jax.jit(augment_images, static_argnums=(3, 4))(
        KEY, images, np.ones(8), POLICIES[kind], side
    )
    assert actual.shape == (8, side, side, 3)
    assert 0 <= actual.min() < actual.max() <= 1
    assert len(np.unique(actual, axis=0)) >= 6


def test_random_crops_stay_inside_the_image():
    aspects = np.geomspace(0.2, 5, 32)
    actual = jax.jit(augment_images, static_argnums=(3, 4))(
        KEY, np.ones((32, 9, 9, 3)), aspects, POLICIES["food"], 8
    )
    assert actual.min() > 0.75
    assert np.ptp(actual, axis=(1, 2, 3)).max() < 1e-4


def test_a_fifth_of_the_images_lose_a_rectangle():
    erased = 1 - np.asarray(
        erase_jitted(KEY, np.ones((1000, 32, 32, 1)), POLICIES["cifar"].erasing)
    ).mean((1, 2, 3))
    assert np.mean(erased > 0) == pytest.approx(0.2, abs=0.04)
    assert erased.max() < 0.37


def sample_boxes(box, aspect):
    return jax.jit(jax.vmap(lambda key: sample_box(key, box, aspect)))(jax.random.split(KEY, 2000))


def test_the_paper_s_crops_of_a_wide_image_are_large_or_central():
    corners, extents = map(np.asarray, sample_boxes(POLICIES["paper-cars"].crop, 1.5))
    assert extents.prod(1).min() >= 0.7
    is_fallback = extents[:, 0] == 1
    assert 0.5 < is_fallback.mean() < 0.9
    np.testing.assert_allclose(corners[is_fallback, 1], (1 - 1.15 / 1.5) / 2, atol=1e-6)


def test_the_paper_s_erasing_fills_small_boxes_with_standard_noise():
    images = np.asarray(
        erase_jitted(KEY, np.full((1000, 32, 32, 1), 9.0), POLICIES["paper-cifar"].erasing)
    )
    assert (images != 9).mean((1, 2, 3)).max() < 0.18
    assert (images[images != 9].mean(), images[images != 9].std()) == pytest.approx(
        (0, 1), abs=0.03
    )


@pytest.fixture
def transforms():
    """Opt in by installing torch and torchvision."""
    pytest.importorskip("torch").manual_seed(0)
    return pytest.importorskip("torchvision.transforms")


def assert_same_distribution(actual, expected, tolerance):
    """Compares the means, deviations and quartiles of each column."""
    for compute in (np.mean, np.std, functools.partial(np.quantile, q=[0.25, 0.75])):
        statistics = (compute(np.asarray(each), axis=0) for each in (actual, expected))
        np.testing.assert_allclose(*statistics, atol=tolerance)


@pytest.mark.parametrize("aspect", [0.75, 1, 1.5])
@pytest.mark.parametrize(
    ("name", "area", "ratio"),
    [("paper-food", (0.6, 1), (3 / 4, 4 / 3)), ("paper-cars", (0.7, 1), (0.85, 1.15))],
)
def test_crops_are_distributed_as_torchvision_s(name, area, ratio, aspect, transforms):
    image = Image.new("L", (int(600 * aspect), 600))
    boxes = [transforms.RandomResizedCrop.get_params(image, area, ratio) for _ in range(2000)]
    actual = np.hstack(sample_boxes(POLICIES[name].crop, aspect))
    assert_same_distribution(actual, np.array(boxes) / (2 * image.size[::-1]), 0.015)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("paper-cifar", (0.2, (0.02, 0.15), (0.3, 3))), ("paper-cars", (0.1, (0.02, 0.12), (0.5, 2)))],
)
def test_erasing_is_distributed_as_torchvision_s(name, arguments, transforms):
    def measure_boxes(images):
        erased = np.asarray(images).squeeze() != 9
        extents = np.stack([erased.any(axis).mean(1) for axis in (1, 2)], 1)
        return erased.any((1, 2)).mean(), extents[extents.any(1)]

    erase = transforms.RandomErasing(*arguments, value="random")
    image = transforms.ToTensor()(np.full((32, 32, 1), 9, np.float32))
    expected = measure_boxes([erase(image).numpy() for _ in range(10_000)])
    images = np.full((10_000, 32, 32, 1), 9.0)
    actual = measure_boxes(erase_boxes(KEY, images, POLICIES[name].erasing))
    assert actual[0] == pytest.approx(expected[0], abs=0.015)
    assert_same_distribution(actual[1], expected[1], 1.01 / 32)
    assert actual[1].prod(1).mean() == pytest.approx(expected[1].prod(1).mean(), rel=0.05)


@pytest.mark.parametrize(
    ("name", "limits"),
    [("paper-food", (0.2, 0.2, 0.2, 0.1)), ("paper-cars", (0.2, 0.2, 0.15, 0.03))],
)
def test_color_jitter_is_distributed_as_torchvision_s(name, limits, transforms):
    image, jitter = make_image(0, size=(2, 2)), transforms.ColorJitter(*limits)
    expected = [jitter(transforms.ToTensor()(image)).permute(1, 2, 0).numpy() for _ in range(3000)]
    actual = jax.vmap(
        lambda key: jitter_colors(key, np.float32(image) / 255, POLICIES[name].jitter)
    )
    assert_same_distribution(actual(jax.random.split(KEY, 3000)), expected, 0.02)


@pytest.mark.parametrize(("name", "arguments"), [("paper-cifar", (2, 9)), ("paper-cars", (1, 7))])
def test_randaugment_changes_images_as_much_as_torchvision_s(name, arguments, transforms):
    def measure_changes(images):
        changes = np.asarray(images) - pixels
        return np.stack([changes.mean((1, 2, 3)), abs(changes).mean((1, 2, 3))], 1)

    image = make_image(0, size=(4, 4)).resize((24, 24))
    pixels, augment = np.float32(image) / 255, transforms.RandAugment(*arguments)
    expected = [np.float32(augment(image)) / 255 for _ in range(10_000)]
    apply = jax.vmap(
        lambda key: apply_rand_augment(key, jnp.array(pixels), *POLICIES[name].rand_augment)
    )
    actual = jax.jit(apply)(jax.random.split(KEY, 10_000))
    # The changes take few distinct values, between which a quartile jumps.
    for columns in zip(measure_changes(actual).T, measure_changes(expected).T, strict=True):
        assert wasserstein_distance(*columns) < 0.005
