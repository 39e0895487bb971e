"""The values of `--method`. It imports JAX on first use, to keep `--help` quick."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ouidecay_jax as od
from ouidecay_jax.experiments.optimizers import OPTIMIZERS

if TYPE_CHECKING:
    import jax
    import optax

    from ouidecay_jax.experiments.config import Recipe

type Chain = list[optax.GradientTransformation]


@dataclass(frozen=True)
class Context:
    """What a method builds its optimizer from.

    `weight_decay` and `key` may be traced, so that the runs of a sweep share one compilation.
    """

    recipe: Recipe
    total_steps: int
    learning_rate: optax.ScalarOrSchedule
    weight_decay: Any
    key: jax.Array
    stacks: Mapping[str, int] | None = None

    @property
    def interval(self) -> int:
        return self.recipe.interval or min(max(self.total_steps // 20, 1), 500)

    def combine_with_base(
        self, decay: optax.GradientTransformation, coupled: bool = False
    ) -> Chain:
        """Puts `decay` in the chain of `--optimizer`. `coupled` forces it to the front."""
        import optax

        base = OPTIMIZERS[self.recipe.optimizer]
        direction = base.build(self.recipe)
        ordered = (decay, direction) if coupled or base.coupled else (direction, decay)
        return [*ordered, optax.scale_by_learning_rate(self.learning_rate)]


@dataclass(frozen=True)
class Method:
    """A way to set the weight decay.

    Attributes:
        build_chain: returns the transformations that follow gradient clipping.
        settings: which of `weight_decay`, `interval` and `scale_range` affect it.
        needs_intermediates: its `update` takes `intermediates`.
        needs_held_out: its `update` takes `value` and `held_out_fn`.
        changes_mean: `compare` adds fixed decay at its mean as a control.
        get_schedule: returns the steps between refreshes, and how many of those steps measure.
            It is set for exactly the methods that `ouidecay_jax.metrics` reports on.
        optimizers: the values of `--optimizer` that it supports. None: all.
        changed_since_format_1: a finished run of format 1 does not stand for the present method.
    """

    build_chain: Callable[[Context], Chain]
    settings: tuple[str, ...] = ("weight_decay",)
    needs_intermediates: bool = False
    needs_held_out: bool = False
    changes_mean: bool = False
    get_schedule: Callable[[Context], tuple[int, int]] | None = None
    optimizers: tuple[str, ...] | None = None
    changed_since_format_1: bool = False

    def build_optimizer(self, context: Context) -> optax.GradientTransformationExtraArgs:
        import optax

        clip_norm = context.recipe.clip_norm
        clipping = [optax.clip_by_global_norm(clip_norm)] if clip_norm else []
        return optax.chain(*clipping, *self.build_chain(context))


def _build_fixed(context: Context) -> Chain:
    import optax

    decay = optax.add_decayed_weights(context.weight_decay, od.default_mask)
    return context.combine_with_base(decay)


def _build_ada_decay(context: Context) -> Chain:
    # It reads the gradient, and the paper's runs add it there even with AdamW.
    return context.combine_with_base(od.add_ada_decay(context.weight_decay), coupled=True)


def _build_alpha_decay(context: Context) -> Chain:
    decay = od.add_alpha_decay(
        context.weight_decay,
        interval=context.interval,
        scale_range=context.recipe.scale_range,
        stacks=context.stacks,
    )
    return context.combine_with_base(decay)


def _build_oui_decay(
    context: Context,
    permute: Callable[[jax.Array, jax.Array], jax.Array] = lambda multipliers, oui: multipliers,
) -> Chain:
    """The controls pass `permute`, which moves the multipliers between layers."""
    decay = od.add_oui_decay(
        context.weight_decay,
        interval=context.interval,
        window=context.recipe.window,
        stacks=context.stacks,
        rule=lambda oui: permute(od.rescale(oui, context.recipe.scale_range), oui),
    )
    return context.combine_with_base(decay)


def _build_shuffled(context: Context) -> Chain:
    import jax

    return _build_oui_decay(context, lambda values, _: jax.random.permutation(context.key, values))


def _build_reversed(context: Context) -> Chain:
    return _build_oui_decay(
        context, lambda values, oui: values.sort(descending=True)[oui.argsort().argsort()]
    )


def _build_auto(context: Context) -> Chain:
    b1, b2 = context.recipe.betas
    options: dict[str, Any] = {"total_steps": context.total_steps, "stacks": context.stacks}
    return [od.auto_adamw(context.learning_rate, b1=b1, b2=b2, **options)]


_LAYERWISE_SETTINGS = ("weight_decay", "interval", "scale_range")
_OUI_DECAY = Method(
    _build_oui_decay,
    _LAYERWISE_SETTINGS,
    needs_intermediates=True,
    changes_mean=True,
    get_schedule=lambda context: (context.interval, min(context.recipe.window, context.interval)),
)

METHODS = {
    "fixed": Method(_build_fixed),
    "ouidecay": _OUI_DECAY,
    "adadecay": Method(_build_ada_decay),
    "alphadecay": Method(
        _build_alpha_decay,
        _LAYERWISE_SETTINGS,
        changes_mean=True,
        get_schedule=lambda context: (context.interval, 1),
        changed_since_format_1=True,
    ),
    "shuffled": replace(_OUI_DECAY, build_chain=_build_shuffled, changes_mean=False),
    "reversed": replace(_OUI_DECAY, build_chain=_build_reversed, changes_mean=False),
    "auto": Method(
        _build_auto,
        settings=(),
        needs_held_out=True,
        changes_mean=True,
        get_schedule=lambda context: (max(context.total_steps // 40, 5), 5),
        optimizers=("adamw",),
        changed_since_format_1=True,
    ),
}
