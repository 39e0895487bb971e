"""The NNX counterpart of `support.MLP`, and its training step."""

import jax.numpy as jnp
from flax import nnx

from ouidecay_jax.nnx import capture
from support import KEY, MLP, normal

X = normal(16, 8)


class NnxMLP(nnx.Module):
    """`support.MLP`, with the same names and weights."""

    def __init__(self, params):
        for name, layer in params.items():
            linear = nnx.Linear(*layer["kernel"].shape, rngs=nnx.Rngs(0))
            linear.kernel[...], linear.bias[...] = layer["kernel"], layer["bias"]
            setattr(self, name, linear)

    def __call__(self, x):
        for index in range(4):
            x = nnx.relu(getattr(self, f"Dense_{index}")(x))
        return self.Dense_4(x)


def build_nnx_mlp():
    return NnxMLP(MLP().init(KEY, X)["params"])


def nnx_train_step(model, optimizer, x=X):
    def loss(model):
        y, intermediates = capture(model)(x)
        return jnp.mean((y - 1) ** 2), intermediates

    grads, intermediates = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=True)(
        model
    )
    optimizer.update(model, grads, intermediates=intermediates)
