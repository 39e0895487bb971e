"""One plain deep network, written in each of the ways that users write one."""

from typing import Any

import jax
from flax import linen as nn
from flax import nnx

CLASS_COUNT = 10


class _Block(nn.Module):
    width: int
    sows: bool

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        init = nn.initializers.he_normal()
        if x.ndim == 2:
            layer: nn.Module = nn.Dense(self.width, kernel_init=init)
        else:
            layer = nn.Conv(self.width, (3, 3), kernel_init=init)
        x = layer(x)
        if self.sows:
            layer.sow("intermediates", "preactivation", x)
        return nn.relu(x), None


class Tower(nn.Module):
    """`depth` dense layers, or convolutions if it is given images, and a head."""

    width: int
    depth: int
    sows: bool = False
    scan: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        block: Any = nn.remat(_Block) if self.remat else _Block
        x, _ = _Block(self.width, sows=False)(x)
        if self.scan:
            axes: Any = {"params": 0, "intermediates": 0}
            stack = nn.scan(block, axes, split_rngs={"params": True}, length=self.depth - 1)
            x, _ = stack(self.width, self.sows, name="stack")(x, None)
        else:
            for _ in range(self.depth - 1):
                x, _ = block(self.width, self.sows)(x)
        return nn.Dense(CLASS_COUNT)(x.mean(range(1, x.ndim - 1)))


class NnxTower(nnx.Module):
    def __init__(self, tower: Tower, shape: tuple[int, ...]) -> None:
        rngs = nnx.Rngs(jax.random.key(0, impl="rbg"))
        options: Any = {"rngs": rngs, "kernel_init": nn.initializers.he_normal()}
        self.layers = nnx.List(
            nnx.Linear(inputs, tower.width, **options)
            if len(shape) == 2
            else nnx.Conv(inputs, tower.width, (3, 3), **options)
            for inputs in [shape[-1]] + [tower.width] * (tower.depth - 1)
        )
        self.head = nnx.Linear(tower.width, CLASS_COUNT, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x.mean(range(1, x.ndim - 1)))
