"""Ready-made optimizers.

Their keywords are written out because `optax.inject_hyperparams` reads the signature.
"""

from typing import Any

import optax
from jax.typing import DTypeLike

from ouidecay_jax._allocation import Rule
from ouidecay_jax._devices import AxisName
from ouidecay_jax._methods.auto.pretrained import Pretrained
from ouidecay_jax._methods.auto.transformation import add_auto_decay
from ouidecay_jax._methods.oui import add_oui_decay
from ouidecay_jax._tree import Mask, Stacks


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    interval: int = 500,
    scale_range: tuple[float, float] = (0.67, 5.0),
    window: int = 5,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
    rule: Rule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW with OUIDecay: the decay bypasses Adam's moments.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: the base decay, a number or a schedule.
        b1: the decay rate of the first moment, as in `optax.adam`.
        b2: the decay rate of the second moment.
        eps: added to the denominator outside the square root.
        eps_root: added to the denominator inside the square root.
        mu_dtype: the type of the first moment. By default, that of the parameters.
        nesterov: whether to use Nesterov momentum.
        interval: optimizer steps between refreshes. A shorter run never adapts.
        scale_range: the multipliers of the lowest and the highest OUI.
        window: a refresh uses the mean OUI of this many steps.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.
        rule: replaces the linear rule and `scale_range`; see `add_oui_decay`.

    Returns:
        An optimizer whose `update` requires `params` and the keyword `intermediates`.

    Raises:
        ValueError: as `add_oui_decay` does.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"a": jnp.ones((1, 1)), "b": jnp.ones((1, 1))}
        >>> outputs = {"a": jnp.array([[1.0], [-1.0]]), "b": jnp.array([[1.0], [2.0]])}
        >>> tx, grads = adamw(0.1, weight_decay=0.1, interval=1), optax.tree.zeros_like(params)
        >>> updates, _ = tx.update(grads, tx.init(params), params, intermediates=outputs)
        >>> round(updates["a"].item(), 3)
        -0.05
    """
    decay = add_oui_decay(
        weight_decay,
        interval=interval,
        scale_range=scale_range,
        window=window,
        mask=mask,
        axis_name=axis_name,
        stacks=stacks,
        rule=rule,
    )
    moments = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optax.chain(moments, decay, optax.scale_by_learning_rate(learning_rate))


def adam(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    interval: int = 500,
    scale_range: tuple[float, float] = (0.67, 5.0),
    window: int = 5,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
    rule: Rule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Adam with OUIDecay added to the gradient (coupled L2), as in PyTorch.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: the base decay, a number or a schedule.
        b1: the decay rate of the first moment, as in `optax.adam`.
        b2: the decay rate of the second moment.
        eps: added to the denominator outside the square root.
        eps_root: added to the denominator inside the square root.
        mu_dtype: the type of the first moment. By default, that of the parameters.
        nesterov: whether to use Nesterov momentum.
        interval: optimizer steps between refreshes. A shorter run never adapts.
        scale_range: the multipliers of the lowest and the highest OUI.
        window: a refresh uses the mean OUI of this many steps.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.
        rule: replaces the linear rule and `scale_range`; see `add_oui_decay`.

    Returns:
        An optimizer whose `update` requires `params` and the keyword `intermediates`.

    Raises:
        ValueError: as `add_oui_decay` does.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"a": jnp.ones((1, 1)), "b": jnp.ones((1, 1))}
        >>> outputs = {"a": jnp.array([[1.0], [-1.0]]), "b": jnp.array([[1.0], [2.0]])}
        >>> tx, grads = adam(0.1, weight_decay=0.1, interval=1), optax.tree.zeros_like(params)
        >>> updates, _ = tx.update(grads, tx.init(params), params, intermediates=outputs)
        >>> round(updates["a"].item(), 3)
        -0.1
    """
    decay = add_oui_decay(
        weight_decay,
        interval=interval,
        scale_range=scale_range,
        window=window,
        mask=mask,
        axis_name=axis_name,
        stacks=stacks,
        rule=rule,
    )
    moments = optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)
    return optax.chain(decay, moments, optax.scale_by_learning_rate(learning_rate))


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: optax.ScalarOrSchedule,
    *,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    interval: int = 500,
    scale_range: tuple[float, float] = (0.67, 5.0),
    window: int = 5,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
    rule: Rule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SGD with OUIDecay added to the gradient, before momentum, as in PyTorch.

    Args:
        learning_rate: a number or a schedule.
        weight_decay: the base decay, a number or a schedule.
        momentum: the decay rate of the momentum, as in `optax.sgd`. By default, there is none.
        nesterov: whether to use Nesterov momentum.
        accumulator_dtype: the type of the momentum. By default, that of the parameters.
        interval: optimizer steps between refreshes. A shorter run never adapts.
        scale_range: the multipliers of the lowest and the highest OUI.
        window: a refresh uses the mean OUI of this many steps.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.
        rule: replaces the linear rule and `scale_range`; see `add_oui_decay`.

    Returns:
        An optimizer whose `update` requires `params` and the keyword `intermediates`.

    Raises:
        ValueError: as `add_oui_decay` does.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"a": jnp.ones((1, 1)), "b": jnp.ones((1, 1))}
        >>> outputs = {"a": jnp.array([[1.0], [-1.0]]), "b": jnp.array([[1.0], [2.0]])}
        >>> tx, grads = sgd(0.1, weight_decay=0.1, interval=1), optax.tree.zeros_like(params)
        >>> updates, _ = tx.update(grads, tx.init(params), params, intermediates=outputs)
        >>> round(updates["a"].item(), 3)
        -0.05
    """
    decay = add_oui_decay(
        weight_decay,
        interval=interval,
        scale_range=scale_range,
        window=window,
        mask=mask,
        axis_name=axis_name,
        stacks=stacks,
        rule=rule,
    )
    return optax.chain(decay, optax.sgd(learning_rate, momentum, nesterov, accumulator_dtype))


def auto_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    total_steps: int,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = False,
    pretrained: Pretrained = None,
    mask: Mask = None,
    axis_name: AxisName = None,
    stacks: Stacks = None,
) -> optax.GradientTransformationExtraArgs:
    """AdamW that sets its own decay, as `add_auto_decay` describes.

    Args:
        learning_rate: a number or a schedule.
        total_steps: the optimizer steps of the whole run.
        b1: the decay rate of the first moment, as in `optax.adam`.
        b2: the decay rate of the second moment.
        eps: added to the denominator outside the square root.
        eps_root: added to the denominator inside the square root.
        mu_dtype: the type of the first moment. By default, that of the parameters.
        nesterov: whether to use Nesterov momentum.
        pretrained: which weights are already trained: `True`, `False`, or a selection given like
            `mask`. By default, the first step detects it from the weights.
        mask: which leaves to decay, as in optax. By default, no biases or scales.
        axis_name: under `pmap` or `shard_map`, the axis or axes that split the batch.
        stacks: `{path: axis}` for modules whose parameters stack layers, as `scan` makes them.

    Returns:
        An optimizer whose `update` requires `params` and two keywords: `value`, the batch's loss,
        and `held_out_fn`, a function from `params` to that loss on about 128 held-out samples.

    Raises:
        ValueError: as `add_auto_decay` does.

    Examples:
        >>> import jax.numpy as jnp
        >>> tx, params = auto_adamw(0.1, total_steps=1000), {"kernel": jnp.ones((1, 1))}
        >>> losses = {"value": 1.0, "held_out_fn": lambda params: params["kernel"].sum()}
        >>> updates, _ = tx.update(params, tx.init(params), params, **losses)
        >>> round(updates["kernel"].item(), 3)
        -0.1
    """
    chain = optax.chain(
        optax.scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_auto_decay(
            learning_rate,
            total_steps=total_steps,
            pretrained=pretrained,
            mask=mask,
            axis_name=axis_name,
            stacks=stacks,
        ),
        optax.scale_by_learning_rate(learning_rate),
    )

    def update_fn(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return chain.update(updates, state, params, **{**extra_args, "grad": updates})

    return optax.GradientTransformationExtraArgs(chain.init, update_fn)
