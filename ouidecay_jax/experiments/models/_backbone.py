"""The parts that the paper's backbones share, with torchvision's conventions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

FAN_OUT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
# What `torch.nn.Linear` does by default.
LINEAR_DEFAULT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class Backbone(nn.Module):
    """An image classifier.

    Attributes:
        num_classes: the number of logits.
        cifar_stem: keep the first layers from shrinking a small image.
        max_blocks: cuts each stage to this many blocks, for quick trials.
        dtype: the type to compute in. Parameters stay float32.
        head_init: "torchvision" initializes the output layer as that library does for this
            model, and "linear" as a new `torch.nn.Linear`.
    """

    num_classes: int = 1000
    cifar_stem: bool = False
    max_blocks: int | None = None
    dtype: Any = jnp.float32
    head_init: str = "torchvision"

    @nn.nowrap
    def blocks(self, count: int) -> range:
        return range(min(count, self.max_blocks or count))

    @nn.nowrap
    def conv(
        self, x: jax.Array, channels: int, size: int, stride: int = 1, **kwargs: Any
    ) -> jax.Array:
        kwargs = {"use_bias": False, "kernel_init": FAN_OUT, **kwargs}
        # PyTorch pads both sides alike, and "SAME" does not when the stride is 2.
        return nn.Conv(channels, (size, size), stride, size // 2, dtype=self.dtype, **kwargs)(x)

    @nn.nowrap
    def norm(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, dtype=self.dtype)(x)

    @nn.nowrap
    def wide_stem(self, x: jax.Array, train: bool, **kwargs: Any) -> jax.Array:
        """The first layers of ResNet and DenseNet."""
        size, stride = (3, 1) if self.cifar_stem else (7, 2)
        x = nn.relu(self.norm(self.conv(x, 64, size, stride, **kwargs), train))
        return x if self.cifar_stem else nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    @nn.nowrap
    def head(self, x: jax.Array, train: bool, dropout: float, kernel_init: Any) -> jax.Array:
        x = nn.Dropout(dropout, deterministic=not train)(x.mean((1, 2)))
        initializers = {"kernel_init": kernel_init}
        if self.head_init == "linear":
            bound = x.shape[-1] ** -0.5
            initializers = {
                "kernel_init": LINEAR_DEFAULT,
                "bias_init": functools.partial(jax.random.uniform, minval=-bound, maxval=bound),
            }
        return nn.Dense(self.num_classes, dtype=self.dtype, **initializers)(x)
