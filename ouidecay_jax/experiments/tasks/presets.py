"""The values of `--recipe`."""

from dataclasses import replace
from typing import Any

from ouidecay_jax.experiments.config import Recipe

_PAPER = Recipe(
    betas=(0.95, 0.95),
    label_smoothing=0.1,
    interval=500,
    epochs=100,
    scale_range=(0.6666, 5.0),
    precision="bfloat16",
    head_init="linear",
)
_CIFAR = replace(
    _PAPER,
    augmentation="paper-cifar",
    scale_range=(0.3333, 5.0),
    image_size=32,
    batch_size=256,
    learning_rate=5e-4,
    final_learning_rate=5e-6,
    warmup_steps=500,
)

# Table 1 of the paper, with what its authors' scripts add. Each has the lower of its two decays.
PAPER = {
    "efficientnetb0-stanfordcars": replace(
        _PAPER,
        model="efficientnetb0",
        data="stanfordcars",
        augmentation="paper-cars",
        image_size=224,
        optimizer="adam",
        weight_decay=1e-5,
        batch_size=64,
        learning_rate=8e-4,
        final_learning_rate=1e-5,
        clip_norm=1.0,
        label_smoothing=0.05,
        keep_last_batch=True,
    ),
    "resnet50-food101": replace(
        _PAPER,
        model="resnet50",
        data="food101",
        augmentation="paper-food",
        image_size=224,
        weight_decay=1e-2,
        epochs=50,
        batch_size=128,
        learning_rate=3e-4,
        final_learning_rate=3e-5,
    ),
    "densenet121-cifar100": replace(
        _CIFAR, model="densenet121", data="cifar100", head_init="torchvision"
    ),
    "mobilenetv2-cifar10": replace(
        _CIFAR,
        model="mobilenetv2",
        data="cifar10",
        cifar_stem=True,
        optimizer="adam",
        weight_decay=1e-4,
        clip_norm=1.0,
    ),
}

# The earlier values of those presets' settings, with which stored runs resume.
FORMER_SETTINGS: dict[str, dict[str, Any]] = {
    name: {
        "augmentation": recipe.augmentation.removeprefix("paper-"),
        "scale_range": (0.67, 5.0),
        "precision": "float32",
        "head_init": "torchvision",
        "keep_last_batch": False,
    }
    for name, recipe in PAPER.items()
}

_TASK = Recipe(batch_size=64, val_size=2000)
_MLP = replace(_TASK, model="mlp", width=128, depth=3, norm="none")
_FASHION = replace(_MLP, data="fashion-mnist", image_size=14, val_size=4000)
_SMALL_CIFAR = replace(_TASK, data="cifar10", image_size=12, depth=4, train_size=5000)
_TEXT = replace(
    _TASK,
    data="python-docs",
    model="transformer",
    norm="layer",
    width=48,
    depth=2,
    batch_size=16,
    val_size=500,
)

# The test bed for `auto_adamw`. Its design was chosen on these tasks ...
DEVELOPMENT_TASKS = {
    "digits-mlp": replace(_MLP, epochs=60),
    "diabetes-mlp": replace(_MLP, data="diabetes", epochs=60, batch_size=32, learning_rate=1e-3),
    "fashion-mlp-long": replace(_FASHION, norm="layer", train_size=5000, epochs=60),
    "fashion-mlp-short": replace(_FASHION, train_size=40000, epochs=3, learning_rate=1e-3),
    "fashion-mlp-fast": replace(
        _FASHION, norm="batch", train_size=10000, epochs=30, learning_rate=1e-2
    ),
    "cifar-cnn-long": replace(
        _TASK,
        data="cifar10",
        image_size=12,
        depth=4,
        train_size=4000,
        epochs=30,
        learning_rate=1e-2,
    ),
    "cifar-mlp": replace(
        _MLP, data="cifar10", image_size=12, train_size=20000, epochs=20, learning_rate=1e-3
    ),
    "text-long": replace(_TEXT, train_size=1500, epochs=25),
    "fashion-cnn": replace(
        _FASHION, model="cnn", width=16, depth=4, train_size=3000, epochs=40, val_size=2000
    ),
    "halves-mlp": replace(_MLP, data="digit-halves", norm="layer", epochs=100),
    "text-short": replace(_TEXT, epochs=2, learning_rate=1e-3),
    "cifar-cnn": replace(_TASK, data="cifar10", image_size=16, train_size=10000, epochs=16),
    "digits-cnn": replace(_TASK, norm="layer", depth=4, epochs=40),
    "halves-mlp-fast": replace(_MLP, data="digit-halves", epochs=100, learning_rate=1e-2),
    "fashion-cnn-small": replace(
        _FASHION, model="cnn", norm="batch", width=16, train_size=1500, epochs=30, val_size=2000
    ),
    "cifar-cnn-short": replace(_SMALL_CIFAR, norm="none", epochs=8, learning_rate=1e-3),
    "cifar-mlp-long": replace(_SMALL_CIFAR, model="mlp", width=128, epochs=30),
    "text-fast": replace(_TEXT, train_size=800, epochs=25, learning_rate=1e-2),
}
# ... and these were first run with it once it was frozen.
HELD_OUT_TASKS = {
    "digits-mlp-bn": replace(_MLP, norm="batch", epochs=40, learning_rate=1e-3),
    "digits-cnn-bn": replace(_TASK, depth=3, epochs=20, learning_rate=1e-2),
    "diabetes-mlp-ln": replace(_MLP, data="diabetes", norm="layer", epochs=40, batch_size=32),
    "halves-mlp-bn": replace(
        _MLP, data="digit-halves", norm="batch", epochs=30, learning_rate=1e-3
    ),
    "fashion-mlp-small": replace(_FASHION, train_size=2000, epochs=40),
    "fashion-cnn-short": replace(
        _FASHION, model="cnn", width=16, norm="layer", train_size=6000, epochs=3, val_size=2000
    ),
    "cifar-mlp-bn": replace(
        _SMALL_CIFAR, model="mlp", width=128, train_size=10000, epochs=10, learning_rate=1e-2
    ),
    "cifar-cnn-plain": replace(_SMALL_CIFAR, norm="none", image_size=8, train_size=3000, epochs=25),
    "text-narrow": replace(_TEXT, width=32, train_size=1000, epochs=12),
}

TESTBED_TASKS = DEVELOPMENT_TASKS | HELD_OUT_TASKS

RECIPES = {"cnn": Recipe(), **PAPER, **TESTBED_TASKS}
