"""DenseNet121."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from ouidecay_jax.experiments.models._backbone import LINEAR_DEFAULT, Backbone

_GROWTH = 32
_FAN_IN = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class DenseNet121(Backbone):
    """Huang et al., 2017."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def layer(x: jax.Array, channels: int, size: int) -> jax.Array:
            return self.conv(nn.relu(self.norm(x, train)), channels, size, kernel_init=_FAN_IN)

        x = self.wide_stem(x, train, kernel_init=_FAN_IN)
        for stage, count in enumerate((6, 12, 24, 16)):
            if stage > 0:
                x = nn.avg_pool(layer(x, x.shape[-1] // 2, 1), (2, 2), (2, 2))
            for _ in self.blocks(count):
                x = jnp.concatenate([x, layer(layer(x, 4 * _GROWTH, 1), _GROWTH, 3)], -1)
        return self.head(nn.relu(self.norm(x, train)), train, 0.0, LINEAR_DEFAULT)
