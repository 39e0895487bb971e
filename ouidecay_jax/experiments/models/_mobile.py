"""The two backbones made of inverted residual blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen as nn

from ouidecay_jax.experiments.models._backbone import Backbone


class _Stage(NamedTuple):
    expansion: int
    channels: int
    repeats: int
    stride: int
    size: int = 3


class _InvertedResiduals(Backbone):
    @nn.nowrap
    def features(
        self,
        x: jax.Array,
        train: bool,
        stages: list[_Stage],
        activation: Callable[[jax.Array], jax.Array],
        squeeze: bool = False,
        stochastic_depth: float = 0.0,
    ) -> jax.Array:
        def layer(x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
            return activation(self.norm(self.conv(x, *args, **kwargs), train))

        x = layer(x, 32, 3, 1 if self.cifar_stem else 2)
        blocks = [(s, s.stride if i == 0 else 1) for s in stages for i in self.blocks(s.repeats)]
        for index, (stage, stride) in enumerate(blocks):
            inputs = x.shape[-1]
            wide = inputs * stage.expansion
            y = layer(x, wide, 1) if stage.expansion > 1 else x
            y = layer(y, wide, stage.size, stride, feature_group_count=wide)
            if squeeze:
                gate = self.conv(y.mean((1, 2), keepdims=True), inputs // 4, 1, use_bias=True)
                y *= nn.sigmoid(self.conv(activation(gate), wide, 1, use_bias=True))
            y = self.norm(self.conv(y, stage.channels, 1), train)
            if stride == 1 and inputs == stage.channels:
                rate = stochastic_depth * index / len(blocks)
                y = x + nn.Dropout(rate, broadcast_dims=(1, 2, 3), deterministic=not train)(y)
            x = y
        return layer(x, 1280, 1)


class MobileNetV2(_InvertedResiduals):
    """Sandler et al., 2018."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        stages = [
            _Stage(1, 16, 1, 1),
            _Stage(6, 24, 2, 2),
            _Stage(6, 32, 3, 2),
            _Stage(6, 64, 4, 2),
            _Stage(6, 96, 3, 1),
            _Stage(6, 160, 3, 2),
            _Stage(6, 320, 1, 1),
        ]
        x = self.features(x, train, stages, nn.relu6)
        return self.head(x, train, 0.2, nn.initializers.normal(0.01))


class EfficientNetB0(_InvertedResiduals):
    """Tan and Le, 2019."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        stages = [
            _Stage(1, 16, 1, 1),
            _Stage(6, 24, 2, 2),
            _Stage(6, 40, 2, 2, size=5),
            _Stage(6, 80, 3, 2),
            _Stage(6, 112, 3, 1, size=5),
            _Stage(6, 192, 4, 2, size=5),
            _Stage(6, 320, 1, 1),
        ]
        x = self.features(x, train, stages, nn.silu, squeeze=True, stochastic_depth=0.2)
        return self.head(
            x, train, 0.2, nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")
        )
