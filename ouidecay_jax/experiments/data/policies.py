"""The values of `--augmentation`. Stored runs name them, so an entry never changes."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Box:
    """A distribution of rectangles in an image.

    Attributes:
        area: the range of the fraction of the image's area.
        ratio: the range of width over height.
        center_fallback: if no attempt fits, take the largest central rectangle with a valid
            ratio. Otherwise clip the first attempt.
    """

    area: tuple[float, float]
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    center_fallback: bool = False


@dataclass(frozen=True)
class ColorJitter:
    """The largest relative changes. `hue` is a fraction of the color circle."""

    brightness: float
    contrast: float
    saturation: float
    hue: float = 0.0
    random_order: bool = False


@dataclass(frozen=True)
class Erasing:
    """Fills the box with standard normal noise if `noise` is set, and otherwise with zeros."""

    probability: float
    box: Box
    noise: bool = False


@dataclass(frozen=True)
class Policy:
    """Every policy also flips horizontally.

    Attributes:
        crop: the box to crop and resize. None pads by an eighth and crops to the same size.
        rand_augment: RandAugment's operation count and its magnitude out of 30.
    """

    crop: Box | None = None
    jitter: ColorJitter | None = None
    rand_augment: tuple[int, int] | None = None
    erasing: Erasing | None = None


_CIFAR = Policy(rand_augment=(2, 9), erasing=Erasing(0.2, Box((0.02, 0.33), (0.3, 3.3))))
_FOOD = Policy(Box((0.08, 1.0)), ColorJitter(0.2, 0.2, 0.2))

POLICIES: dict[str, Policy | None] = {
    "none": None,
    "crop-flip": Policy(),
    "cifar": _CIFAR,
    "food": _FOOD,
    "cars": replace(_CIFAR, crop=_FOOD.crop, jitter=_FOOD.jitter),
    # The runs behind the paper's tables. torchvision's erasing ratio is height over width.
    "paper-cifar": Policy(
        rand_augment=(2, 9), erasing=Erasing(0.2, Box((0.02, 0.15), (1 / 3, 1 / 0.3)), noise=True)
    ),
    "paper-food": Policy(
        Box((0.6, 1.0), center_fallback=True), ColorJitter(0.2, 0.2, 0.2, 0.1, random_order=True)
    ),
    "paper-cars": Policy(
        Box((0.7, 1.0), (0.85, 1.15), center_fallback=True),
        ColorJitter(0.2, 0.2, 0.15, 0.03, random_order=True),
        rand_augment=(1, 7),
        erasing=Erasing(0.1, Box((0.02, 0.12), (0.5, 2.0)), noise=True),
    ),
}
