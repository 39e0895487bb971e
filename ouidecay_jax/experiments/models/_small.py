"""Networks that train in seconds on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


class _Small(nn.Module):
    num_classes: int
    width: int = 16
    depth: int = 6
    norm: str = "batch"
    dtype: Any = jnp.float32

    @nn.nowrap
    def normalize(self, x: jax.Array, train: bool) -> jax.Array:
        if self.norm == "batch":
            return nn.BatchNorm(not train, momentum=0.9, dtype=self.dtype)(x)
        return nn.LayerNorm(dtype=self.dtype)(x) if self.norm == "layer" else x

    @nn.nowrap
    def get_hidden_options(self) -> dict[str, Any]:
        init = nn.initializers.he_normal()
        return {"use_bias": self.norm != "batch", "kernel_init": init, "dtype": self.dtype}


class CNN(_Small):
    """`depth` 3x3 convolutions. Each pair after the first halves the image and doubles `width`."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for index in range(self.depth):
            if index and index % 2 == 0 and min(x.shape[1:3]) > 1:
                x = _pool_halves(x)
            x = nn.Conv(self.width * 2 ** (index // 2), (3, 3), **self.get_hidden_options())(x)
            x = nn.relu(self.normalize(x, train))
        return nn.Dense(self.num_classes, dtype=self.dtype)(x.mean((1, 2)))


def _pool_halves(x: jax.Array) -> jax.Array:
    """2x2 max pooling. The gradient of `nn.max_pool` is slow on CPUs."""
    batch, height, width, channels = x.shape
    even = x[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


class MLP(_Small):
    """`depth` hidden layers of `width` units."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for _ in range(self.depth):
            x = nn.relu(self.normalize(nn.Dense(self.width, **self.get_hidden_options())(x), train))
        return nn.Dense(self.num_classes, dtype=self.dtype)(x)


class Transformer(_Small):
    """A causal language model of `depth` blocks, over a vocabulary of `num_classes`."""

    norm: str = "layer"

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(self.num_classes, self.width, dtype=self.dtype)(tokens)
        x += nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length))
        causal = jnp.tri(length, dtype=bool)
        for _ in range(self.depth):
            attend = nn.MultiHeadDotProductAttention(max(self.width // 32, 1), dtype=self.dtype)
            x += attend(self.normalize(x, train), mask=causal)
            hidden = nn.Dense(4 * self.width, dtype=self.dtype)(self.normalize(x, train))
            x += nn.Dense(self.width, dtype=self.dtype)(nn.relu(hidden))
        return nn.Dense(self.num_classes, dtype=self.dtype)(self.normalize(x, train))
