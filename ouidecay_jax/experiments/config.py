"""The settings of a run, and its identity. It imports no JAX, to keep `--help` quick."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ouidecay_jax.experiments.data.policies import POLICIES
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    type MethodName = str
    type OptimizerName = str
    type PolicyName = str
else:  # The command line takes its choices from these.
    MethodName, OptimizerName, PolicyName = (
        Literal[*registry] for registry in (METHODS, OPTIMIZERS, POLICIES)
    )
ModelName = Literal[
    "cnn", "mlp", "transformer", "mobilenetv2", "resnet50", "densenet121", "efficientnetb0"
]

MAX_INTEGER = 2**31 - 1
MAX_WIDTH = 16_384
_LIMITS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("epochs", "interval", "window", "val_size"), (1, MAX_INTEGER)),
    **dict.fromkeys(("batch_size", "train_size"), (2, MAX_INTEGER)),
    **dict.fromkeys(("seed", "warmup_steps"), (0, MAX_INTEGER)),
    "image_size": (1, 1024),
    "width": (1, MAX_WIDTH),
    "depth": (1, 1000),
    "pixel_range": (-math.inf, math.inf),
}

# The data counts toward a run's identity by its content, so that it may move.
DATA_SETTINGS = ("data", "layout", "pixel_range")
# Every identity lists these. A later setting counts only where it differs from its default, so
# that default must be the behavior from before the setting existed, and must never change.
_FORMAT_1_SETTINGS = frozenset(
    """augmentation batch_size betas cifar_stem clip_norm depth epochs final_learning_rate
    image_size interval label_smoothing learning_rate method model norm optimizer precision
    scale_range seed train_size val_size warmup_steps weight_decay width window""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Settings of a run. Their defaults come from --recipe."""

    data: str = "digits"
    """An image directory, or the name of a data set: digits, cifar10, cifar100, food101,
    stanfordcars, fashion-mnist, diabetes, digit-halves or python-docs."""
    epochs: int = 20
    method: MethodName = "ouidecay"
    """How decay is set. shuffled and reversed move OUIDecay's multipliers between layers."""
    weight_decay: float = 0.05
    """The base decay. The method auto ignores it."""
    interval: int | None = None
    """Steps between refreshes. None: a twentieth of the run, at most 500."""
    scale_range: tuple[float, float] = (0.67, 5.0)
    window: int = 5
    seed: int = 1

    model: ModelName = "cnn"
    width: int = 16
    """Of cnn, mlp and transformer."""
    depth: int | None = None
    """Layers of cnn and mlp, or blocks of transformer (None: 6). For a backbone, the most blocks
    in a stage (None: all)."""
    norm: Literal["batch", "layer", "none"] = "batch"
    """Of cnn, mlp and transformer."""
    cifar_stem: bool = False
    """Keep a backbone's first layers from shrinking the image."""
    head_init: Literal["torchvision", "linear"] = "torchvision"
    """Initialize a backbone's output layer as torchvision does, or as a new torch.nn.Linear."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The type to compute in. Parameters and the optimizer stay float32."""

    optimizer: OptimizerName = "adamw"
    learning_rate: float = 3e-3
    """The peak of a linear warm-up, after which it follows a cosine."""
    final_learning_rate: float = 0.0
    warmup_steps: int | None = None
    """None: 5% of the run's steps. Never more than half of them."""
    betas: tuple[float, float] = (0.9, 0.999)
    clip_norm: float | None = None
    label_smoothing: float = 0.0
    """Applies to the training loss alone."""
    batch_size: int | None = None
    """Over all devices. None: an eighth of the training set, at most 128."""
    keep_last_batch: bool = False
    """Also train on each epoch's last, partial batch."""

    augmentation: PolicyName = "none"
    image_size: int | None = None
    """None: the images' median shorter side, at most 64 for cnn and mlp and 224 for a backbone."""
    train_size: int | None = None
    """Use a fixed random subset of this size."""
    val_size: int | None = None
    """Likewise for validation."""
    layout: Literal["auto", "classes"] = "auto"
    """classes: every subdirectory of --data is a class, even if it resembles a split."""
    pixel_range: tuple[float, float] | None = None
    """Black and white in images of more than 8 bits. None: measured over the data set."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_limits(field.name, getattr(self, field.name))
        optimizers = METHODS[self.method].optimizers or OPTIMIZERS
        doublings = ((self.depth or 6) - 1) // 2 if self.model == "cnn" else 0
        for is_invalid, message in (
            (self.scale_range[0] > self.scale_range[1], "--scale-range must be LOW HIGH"),
            (
                self.pixel_range and self.pixel_range[0] >= self.pixel_range[1],
                "--pixel-range must be LOW HIGH",
            ),
            (max(self.betas) >= 1, "--betas must be below 1"),
            (self.label_smoothing >= 1, "--label-smoothing must be below 1"),
            (self.learning_rate == 0, "--learning-rate must be above 0"),
            (self.clip_norm == 0, "--clip-norm must be above 0, or None"),
            (
                self.optimizer not in optimizers,
                f"--method {self.method} needs --optimizer {' or '.join(optimizers)}",
            ),
            (
                self.width << doublings > MAX_WIDTH,
                f"--model cnn doubles --width {self.width} {doublings} times at this --depth, "
                f"past the limit of {MAX_WIDTH} channels",
            ),
        ):
            if is_invalid:
                raise InputError(f"{message}.")


def restore_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON stores a dataclass's tuples as lists."""
    return {key: tuple(each) if isinstance(each, list) else each for key, each in fields.items()}


def _check_limits(name: str, value: Any) -> None:
    minimum, maximum = _LIMITS.get(name, (0, math.inf))
    for number in value if isinstance(value, tuple) else (value,):
        if not isinstance(number, int | float):
            continue
        if not -math.inf < number < math.inf:
            raise InputError(f"{format_flag(name)} must be finite: got {value}.")
        if not minimum <= number <= maximum:
            bound = f"at least {minimum}" if number < minimum else f"at most {maximum}"
            raise InputError(f"{format_flag(name)} must be {bound}: got {value}.")


def format_flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def find_changed_settings(first: Recipe, second: Recipe) -> list[str]:
    names = (field.name for field in dataclasses.fields(first))
    return [name for name in names if getattr(first, name) != getattr(second, name)]


def get_identity_settings(recipe: Recipe) -> dict[str, Any]:
    """The settings that identify a run."""
    return {
        field.name: value
        for field in dataclasses.fields(recipe)
        for value in [getattr(recipe, field.name)]
        if field.name in _FORMAT_1_SETTINGS
        or (field.name not in DATA_SETTINGS and value != field.default)
    }


def format_run_name(recipe: Recipe, data_identity: Mapping[str, Any]) -> str:
    """The default name of a run's directory."""
    identity = json.dumps([get_identity_settings(recipe), data_identity], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
    return f"{recipe.model}-{recipe.method}-{recipe.weight_decay:.3g}-seed{recipe.seed}-{digest}"
