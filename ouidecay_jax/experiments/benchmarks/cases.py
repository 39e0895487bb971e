"""What is measured: networks, interfaces and methods."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from flax import linen as nn

import ouidecay_jax as od
from ouidecay_jax.experiments import models
from ouidecay_jax.experiments.benchmarks.towers import CLASS_COUNT, Tower
from ouidecay_jax.experiments.methods import METHODS, Chain, Context, Method
from ouidecay_jax.experiments.models._registry import build_model
from ouidecay_jax.experiments.tasks.presets import PAPER

Interface = Literal["capture", "sow", "TrainState", "nnx", "sharded"]


@dataclass(frozen=True)
class Case:
    model: nn.Module
    batch_size: int
    example_shape: tuple[int, ...]
    interface: Interface = "capture"
    method: Method = METHODS["ouidecay"]


def _build_tikhonov(context: Context) -> Chain:
    """Its operator selects the kernels, which makes it fixed decay by another route."""

    def list_kernels(params: Any) -> list[jax.Array]:
        return [leaf for leaf in jax.tree.leaves(params) if leaf.ndim > 1]

    return context.combine_with_base(od.add_tikhonov_decay(context.weight_decay, list_kernels))


_MLP = Case(Tower(64, 20), 128, (64,))
_TOWER = Case(Tower(32, 8), 64, (16, 16, 3))
_CNN = Case(models.CNN(CLASS_COUNT), 128, (16, 16, 3))


def _list_interfaces(name: str, case: Case) -> dict[str, Case]:
    return {
        f"{name}, capture": case,
        f"{name}, sow": replace(case, model=case.model.clone(sows=True), interface="sow"),
        f"{name}, TrainState": replace(case, interface="TrainState"),
        f"{name}, nnx": replace(case, interface="nnx"),
        f"{name}, scan": replace(case, model=case.model.clone(scan=True)),
        f"{name}, remat": replace(case, model=case.model.clone(remat=True)),
        f"{name}, scan and remat": replace(case, model=case.model.clone(scan=True, remat=True)),
        f"{name}, sharded": replace(case, interface="sharded"),
        f"{name}, adadecay": replace(case, method=METHODS["adadecay"]),
        f"{name}, alphadecay": replace(case, method=METHODS["alphadecay"]),
        f"{name}, tikhonov": replace(case, method=Method(_build_tikhonov)),
        f"{name}, auto": replace(case, method=METHODS["auto"]),
    }


_CLASS_COUNTS = {"cifar10": 10, "cifar100": 100, "food101": 101, "stanfordcars": 196}

SUITES: dict[str, dict[str, Case]] = {
    "quick": {
        "cnn": _CNN,
        "transformer": Case(models.Transformer(96, width=128, depth=4), 16, (64,)),
        "mlp": _MLP,
    },
    "interfaces": _list_interfaces("conv tower", _TOWER) | _list_interfaces("mlp", _MLP),
    "backbones": {
        recipe.model: Case(
            build_model(recipe, _CLASS_COUNTS[recipe.data]),
            recipe.batch_size or 0,
            (recipe.image_size or 0, recipe.image_size or 0, 3),
        )
        for recipe in PAPER.values()
    },
    "growth": {
        "100 layers": Case(Tower(32, 100), 64, (32,)),
        "1,000 layers": Case(Tower(32, 1000), 64, (32,)),
        "batch 128": _MLP,
        "batch 1,280": replace(_MLP, batch_size=1280),
    },
}
