"""The decay's state as a printed table."""

from collections.abc import Callable, Iterator
from typing import IO, Any

import optax

from ouidecay_jax._methods.auto.state import AutoDecayState
from ouidecay_jax._reporting.metrics import collect_controller_metrics, collect_metrics
from ouidecay_jax._reporting.states import fetch_states, list_layers
from ouidecay_jax._tree import natural_sort_key

# By the prefix of a key of `metrics`: the column's title, and how to format a value.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "signal": ("signal", "{:.3f}".format),
    "multiplier": ("multiplier", "{:.2f}".format),
    "decay": ("decay", "{:.3g}".format),
    "norm_ratio": ("norm ratio", "{:.2f}".format),
    "shrinkage": ("shrinkage", "{:.2f}".format),
    "pretrained": ("pretrained", lambda flag: "yes" if flag else "no"),
}


def print_report(opt_state: optax.OptState | Any, *, file: IO[str] | None = None) -> None:
    """Prints each layer's row of `metrics`, and what is unwatched or undecayed.

    For automatic decay it also prints the losses, which layers count as pretrained, and a warning
    if the run has outlasted `total_steps`.

    Args:
        opt_state: the optimizer's state inside any wrappers, a `TrainState` or an `nnx.Optimizer`.
        file: where to print. By default, standard output.

    Raises:
        ValueError: as `metrics` does.

    Examples:
        >>> import numpy as np
        >>> import ouidecay_jax as od
        >>> od.print_report(od.adamw(0.1, 0.5).init({"w": np.ones((2, 2))}))  # doctest: +ELLIPSIS
        Step 0; no refresh yet...
    """
    from rich import box  # Imported here, as it would triple the library's import time.
    from rich.console import Console
    from rich.table import Column, Table

    states, auto_states = fetch_states(opt_state)
    scalars, layers = collect_metrics(states, auto_states), list_layers(states)
    kinds = [kind for kind in _COLUMNS if any(key.startswith(f"{kind}/") for key in scalars)]
    if any(state.watched.any() for state in states) and "signal" not in kinds:
        kinds.insert(0, "signal")
    titles = [_COLUMNS[kind][0] for kind in kinds]
    table = Table(
        Column("layer", overflow="fold"), *titles, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    for layer, index, state in layers:
        defaults = {} if state.watched[index] else {"signal": "unwatched"}
        cells = [
            _COLUMNS[kind][1](scalars[key]) if key in scalars else defaults.get(kind, "-")
            for kind, key in ((kind, f"{kind}/{layer}") for kind in kinds)
        ]
        table.add_row(layer, *cells)
    undecayed = sorted((name for state in states for name in state.undecayed), key=natural_sort_key)

    console = Console(file=file, markup=False, highlight=False, emoji=False)
    refreshes = scalars["ouidecay/refreshes"]
    status = f"refreshes: {refreshes}" if refreshes else "no refresh yet, so decay is at its base"
    console.print(
        f"Step {scalars['ouidecay/step']}; {status}; "
        f"skipped as non-finite: {scalars['ouidecay/skipped_refreshes']}."
    )
    for auto_state in auto_states:
        for line in _describe_controller(auto_state):
            console.print(line)
    console.print(table)
    console.print(f"Not decayed: {', '.join(undecayed) or 'none'}")


def _describe_controller(state: AutoDecayState) -> Iterator[str]:
    scalars, controller = collect_controller_metrics(state), state.controller
    if "ouidecay/gap" in scalars:
        yield (
            f"Training loss {controller.train_loss:.4g}; held-out loss "
            f"{controller.held_out_loss:.4g}; gap {controller.gap:.2f}."
        )
        if controller.loss_scale >= 1.5:
            yield (
                f"The held-out loss has always been at least {controller.loss_scale:.2g} times "
                "`value`, so the gap leaves out that factor."
            )
    if controller.started:
        source = "set by `pretrained=`" if controller.pretrained_is_explicit else "detected"
        yield (
            f"Pretrained layers ({source}): {controller.pretrained.sum()} of "
            f"{len(controller.pretrained)}. Decay leaves those all of their initial norm."
        )
    if steps_past_total := scalars["ouidecay/steps_past_total"]:
        yield (
            f"Warning: the run is {steps_past_total} steps past total_steps="
            f"{controller.total_steps}. Set it to the number of optimizer steps of the whole run."
        )
