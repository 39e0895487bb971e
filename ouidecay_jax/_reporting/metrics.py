"""The decay's state as numbers."""

from typing import Any

import jax
import optax

from ouidecay_jax._methods.auto.state import UNMEASURED_LOSS_SCALE, AutoDecayState
from ouidecay_jax._reporting.states import fetch_states, find_decay_states, list_layers
from ouidecay_jax._state import DecayState


def multipliers(opt_state: optax.OptState | Any) -> dict[str, Any]:
    """Each decayed layer's factor on the base decay. It works under `jit` and `scan`.

    Args:
        opt_state: the optimizer's state inside any wrappers, a `TrainState` or an `nnx.Optimizer`.

    Returns:
        `{"path/to/layer": multiplier}`, with 1 for an unwatched layer. The slices of a stack are
        named `path/0`, `path/1` and so on. After `vmap` or `pmap`, a value keeps the mapped axis.

    Raises:
        ValueError: if `opt_state` holds no layer-wise decay, or two for one layer.

    Examples:
        >>> import numpy as np
        >>> import ouidecay_jax as od
        >>> float(od.multipliers(od.adamw(0.1, 0.5).init({"w": np.ones((2, 2))}))["w"])
        1.0
    """
    states = [
        state
        if isinstance(state.multiplier, jax.core.Tracer)
        else state._replace(multiplier=jax.device_get(state.multiplier))
        for state in find_decay_states(opt_state)
    ]
    return {name: state.multiplier[..., index][()] for name, index, state in list_layers(states)}


def metrics(opt_state: optax.OptState | Any) -> dict[str, float]:
    """The decay's state as flat Python numbers, for TensorBoard, W&B or `plot_history`.

    It waits for the device, so call it when you log, not on every step.

    | Key | Present for |
    | --- | --- |
    | `ouidecay/{step,refreshes,skipped_refreshes}` | Every method |
    | `multiplier/<layer>`, `decay/<layer>` | Every decayed layer |
    | `signal/<layer>` | Watched layers, after a refresh: the OUI, or AlphaDecay's tail index |
    | `oui/<layer>` | The same value as `signal/<layer>` |
    | `{norm_ratio,shrinkage,pretrained}/<layer>` | Automatic decay, after the first step |
    | `ouidecay/{train_loss,held_out_loss,gap,loss_scale}` | Automatic decay, after a refresh |
    | `ouidecay/steps_past_total` | Automatic decay |

    Args:
        opt_state: the optimizer's state inside any wrappers, a `TrainState` or an `nnx.Optimizer`.

    Returns:
        A dictionary with those keys.

    Raises:
        ValueError: if `opt_state` holds no layer-wise decay, or several runs that differ.

    Examples:
        >>> import numpy as np
        >>> import ouidecay_jax as od
        >>> od.metrics(od.adamw(0.1, 0.5).init({"w": np.ones((2, 2))}))["decay/w"]
        0.5
    """
    return collect_metrics(*fetch_states(opt_state))


def collect_metrics(
    states: list[DecayState], auto_states: list[AutoDecayState]
) -> dict[str, float]:
    scalars: dict[str, float] = {
        "ouidecay/step": max(int(state.steps_done) for state in states),
        "ouidecay/refreshes": min(int(state.refreshes) for state in states),
        "ouidecay/skipped_refreshes": sum(int(state.skipped_refreshes) for state in states),
    }
    for layer, index, state in list_layers(states):
        if state.watched[index] and state.refreshes:
            scalars[f"signal/{layer}"] = scalars[f"oui/{layer}"] = float(state.signal[index])
        scalars[f"multiplier/{layer}"] = multiplier = float(state.multiplier[index])
        scalars[f"decay/{layer}"] = float(state.base_decay) * multiplier
    for auto_state in auto_states:
        scalars |= collect_controller_metrics(auto_state)
    return scalars


def collect_controller_metrics(state: AutoDecayState) -> dict[str, float]:
    decay, controller = state.decay, state.controller
    steps_past_total = max(int(decay.steps_done) - int(controller.total_steps), 0)
    scalars: dict[str, float] = {"ouidecay/steps_past_total": steps_past_total}
    if controller.loss_scale < UNMEASURED_LOSS_SCALE:
        for field in ("train_loss", "held_out_loss", "gap", "loss_scale"):
            scalars[f"ouidecay/{field}"] = float(getattr(controller, field))
    shrinkage = controller.shrinkage + controller.pending_shrinkage * decay.multiplier
    for layer, index, _ in list_layers([decay]) if controller.started else ():
        if initial_norm := controller.initial_norm[index]:
            scalars[f"norm_ratio/{layer}"] = float(controller.norm[index] / initial_norm)
        scalars[f"shrinkage/{layer}"] = float(shrinkage[index])
        scalars[f"pretrained/{layer}"] = int(controller.pretrained[index])
    return scalars
