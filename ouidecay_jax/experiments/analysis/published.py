"""Figures from Fernández-Hernández et al., "OUIDecay", arXiv:2605.10161 (CC BY 4.0)."""

from typing import NamedTuple

from ouidecay_jax.experiments.config import Recipe, find_changed_settings
from ouidecay_jax.experiments.methods import METHODS
from ouidecay_jax.experiments.tasks.presets import PAPER

TABLE_2_METHODS = ("fixed", "adadecay", "ouidecay")

# Best validation loss by recipe and base decay, for each of those methods.
TABLE_2: dict[str, dict[float, tuple[str, ...]]] = {
    "efficientnetb0-stanfordcars": {
        1e-5: ("1.27 ± 0.03", "1.29 ± 0.02", "1.17 ± 0.02"),
        5e-5: ("1.20 ± 0.03", "1.21 ± 0.03", "1.06 ± 0.02"),
    },
    "resnet50-food101": {
        1e-2: ("1.03 ± 0.01", "1.12 ± 0.03", "1.03 ± 0.00"),
        5e-2: ("1.02 ± 0.01", "1.58 ± 0.16", "1.00 ± 0.01"),
    },
    "densenet121-cifar100": {
        5e-2: ("1.37 ± 0.01", "1.17 ± 0.01", "1.33 ± 0.01"),
        1e-1: ("1.35 ± 0.01", "1.29 ± 0.00", "1.28 ± 0.00"),
    },
    "mobilenetv2-cifar10": {
        1e-4: ("0.39 ± 0.00", "0.40 ± 0.00", "0.36 ± 0.00"),
        5e-4: ("0.35 ± 0.00", "0.36 ± 0.00", "0.33 ± 0.00"),
    },
}

# Where the authors' logs of an OUIDecay row show another range than the recipe's.
TABLE_2_RANGES = {
    ("efficientnetb0-stanfordcars", 5e-5): (0.6666, 3.0),
    ("resnet50-food101", 5e-2): (0.6666, 3.0),
}
_MIXED_ROWS = {
    ("efficientnetb0-stanfordcars", 5e-5): "interval 128 and scale_range (0.6666, 5.0) in seed 1"
}

# The recipe and base decay of each ablation. The paper gives no decay for Table 5, but its
# authors' runs with those ranges have this one.
ABLATED = {3: ("efficientnetb0-stanfordcars", 5e-5), 5: ("resnet50-food101", 5e-2)}

# By interval.
TABLE_3: dict[int | None, str] = {
    1: "1.1029",
    4: "1.0758",
    16: "1.0448",
    64: "1.0342",
    128: "1.0004",
    256: "1.0085",
    512: "1.0026",
    1024: "1.0225",
}

# One OUI and decay update, as a percentage of an iteration.
TABLE_4 = {"efficientnetb0": 0.029, "resnet50": 0.168, "densenet121": 0.153, "mobilenetv2": 0.142}

# By scale range.
TABLE_5 = {
    (0.6666, 5.0): "0.9951 ± 0.0146",
    (0.6666, 3.0): "1.0083 ± 0.0165",
    (0.3333, 3.0): "1.0135 ± 0.0112",
    (0.3333, 5.0): "0.9962 ± 0.0213",
}


_ROW_SETTINGS = ("method", "seed", "weight_decay", "interval", "scale_range")


class Figure(NamedTuple):
    """A best validation loss, and the settings of its runs that differ from the row's."""

    loss: str
    differences: tuple[str, ...]


def find_figure(preset: str, recipe: Recipe, table: int | None) -> Figure | None:
    """The published result for a variant of the recipe `preset`, if there is one."""
    if preset not in PAPER:
        return None
    row, mixed = (preset, recipe.weight_decay), None
    interval, scale_range = PAPER[preset].interval, PAPER[preset].scale_range
    if table in ABLATED and (row != ABLATED[table] or recipe.method != "ouidecay"):
        return None
    if table == 3:
        interval, loss = recipe.interval, TABLE_3.get(recipe.interval)
    elif table == 5:  # The paper prints two decimals.
        ranges = {(round(low, 2), high): (low, high) for low, high in TABLE_5}
        low, high = recipe.scale_range
        scale_range = ranges.get((round(low, 2), high), recipe.scale_range)
        loss = TABLE_5.get(scale_range)
    else:
        losses = TABLE_2[preset].get(recipe.weight_decay, ())
        loss = dict(zip(TABLE_2_METHODS, losses, strict=False)).get(recipe.method)
        scale_range = TABLE_2_RANGES.get(row, scale_range)
        mixed = _MIXED_ROWS.get(row) if recipe.method == "ouidecay" else None
    differences = [
        f"{name} {value}"
        for name, value in (("interval", interval), ("scale_range", scale_range))
        if name in METHODS[recipe.method].settings and value != getattr(recipe, name)
    ]
    return Figure(loss, (*differences, *filter(None, [mixed]))) if loss else None


def find_overrides(preset: str, recipe: Recipe) -> list[str]:
    """The settings, common to all rows, in which a rerun differs from the paper's recipe."""
    changed = find_changed_settings(PAPER.get(preset, recipe), recipe)
    return [name for name in changed if name not in _ROW_SETTINGS]
