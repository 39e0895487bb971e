"""The method in plain NumPy. It shares no code with the library."""

import numpy as np


def oui(values):
    values = np.asarray(values, np.float64)
    batch = len(values)
    active = (values.reshape(batch, -1) > 0).sum(0)
    return np.minimum(active, batch - active).mean() / (batch // 2)


def position(row, positions):
    """SplitMix64's output for a row, less its last mixing step."""
    state = (row + 1) * 0x9E3779B97F4A7C15 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return (state >> 33) % positions


def layer_oui(values):
    values = np.asarray(values, np.float64)
    maps = values.reshape(len(values), -1, values.shape[-1])
    return oui([each[position(row, len(each))] for row, each in enumerate(maps)])


def rescale(signal, low=0.67, high=5.0):
    minimum, maximum = min(signal.values()), max(signal.values())
    return {
        k: low + (high - low) * (v - minimum) / (maximum - minimum + 1e-8)
        for k, v in signal.items()
    }


def multipliers_of(activations):
    return rescale({name: layer_oui(values) for name, values in activations.items()})


def multipliers_by_step(activations, interval, window):
    current, since_refresh = dict.fromkeys(activations[0], 1.0), []
    for step, layers in enumerate(activations, 1):
        since_refresh.append({name: layer_oui(values) for name, values in layers.items()})
        if step % interval == 0:
            recent, since_refresh = since_refresh[-window:], []
            current = rescale({name: np.mean([r[name] for r in recent]) for name in current})
        yield current
