"""A picture of the decay over a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MAX_LINE_COUNT = 10  # The colours in Matplotlib's cycle.
_MAX_LABEL_COUNT = 30
_TITLES = {
    "oui": "Signal (OUI or tail index)",
    "multiplier": "Multiplier",
    "shrinkage": "Accumulated log-shrinkage",
    "norm_ratio": "Norm / initial norm",
}


def plot_history(history: Sequence[Mapping[str, float]], axes: Sequence[Any] | None = None) -> Any:
    """Plots each layer's signal and multiplier over time. Needs Matplotlib.

    Up to ten layers get a line each; more become the rows of a heat map. For `auto_adamw`, which
    reads no OUI, the panels show the accumulated shrinkage and the norms.

    Args:
        history: what `metrics` returned, at several steps.
        axes: two Matplotlib axes to draw on. By default it makes a figure.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: if `history` holds no refresh.

    Examples:
        >>> row = {"ouidecay/step": 500, "ouidecay/refreshes": 1, "oui/a": 0.5, "multiplier/a": 2.0}
        >>> [panel.get_title() for panel in plot_history([row]).axes]
        ['Signal (OUI or tail index)', 'Multiplier']
    """
    from matplotlib import pyplot

    keys = dict.fromkeys(key for row in history for key in row)
    # Automatic decay's coefficient spikes as the learning rate vanishes, but its effect does not.
    is_automatic = any(key.startswith("shrinkage/") for key in keys)
    first, second = ("shrinkage", "norm_ratio") if is_automatic else ("oui", "multiplier")
    layers = [key.removeprefix(f"{first}/") for key in keys if key.startswith(f"{first}/")]
    if not any(row.get("ouidecay/refreshes") for row in history):
        raise ValueError(
            "`history` holds no refresh. Collect `metrics(opt_state)` in a list, and train past "
            "step `interval`, where the first refresh happens."
        )
    steps = [row["ouidecay/step"] for row in history]
    if axes is None:
        size = (12, 4 if len(layers) <= _MAX_LINE_COUNT else 7)
        _, axes = pyplot.subplots(1, 2, figsize=size, layout="constrained")
    labels = [layer.replace("$", r"\$") for layer in layers]

    for panel, kind in zip(axes, (first, second), strict=True):
        values = np.array([[row.get(f"{kind}/{n}", np.nan) for row in history] for n in layers])
        panel.set(title=_TITLES[kind], xlabel="step")
        if len(layers) <= _MAX_LINE_COUNT:
            lines = panel.plot(steps, values.T, drawstyle="steps-post")
            if kind == second:
                panel.legend(
                    lines, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
                )
        else:
            rows = np.arange(len(layers))
            panel.figure.colorbar(
                panel.pcolormesh(steps, rows, values, shading="nearest"), ax=panel
            )
            stride = -(-len(layers) // _MAX_LABEL_COUNT)
            shown = labels[::stride] if kind == first else []
            panel.set_yticks(rows[::stride], shown, fontsize="small")
            panel.invert_yaxis()
    return axes[0].figure
