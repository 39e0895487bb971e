"""ResNet50."""

import jax
from flax import linen as nn

from ouidecay_jax.experiments.models._backbone import LINEAR_DEFAULT, Backbone


class ResNet50(Backbone):
    """He et al., 2016, with the dropout before its head that the OUIDecay paper's runs have."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = self.wide_stem(x, train)
        for stage, count in enumerate((3, 4, 6, 3)):
            width = 64 * 2**stage
            for block in self.blocks(count):
                stride = 2 if stage > 0 and block == 0 else 1
                y = nn.relu(self.norm(self.conv(x, width, 1), train))
                y = nn.relu(self.norm(self.conv(y, width, 3, stride), train))
                y = self.norm(self.conv(y, 4 * width, 1), train)
                if block == 0:
                    x = self.norm(self.conv(x, 4 * width, 1, stride), train)
                x = nn.relu(x + y)
        return self.head(x, train, 0.2, LINEAR_DEFAULT)
