"""A run's metrics, in a row for each epoch."""

import math
from collections.abc import Iterable

COLUMNS = ("epoch", "step", "train_loss", "val_loss", "val_accuracy", "mean_decay", "seconds")

Row = dict[str, float]
"""`COLUMNS`, and what `ouidecay_jax.metrics` returned."""


def find_best_row(rows: Iterable[Row]) -> Row:
    """The first row with the lowest validation loss. NaN ranks last."""
    return min(rows, key=lambda row: (math.isnan(row["val_loss"]), row["val_loss"]))
