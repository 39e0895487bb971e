"""Ratios of times, from interleaved rounds."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_MIN_ROUNDS = 6  # With fewer, a median has no 95% interval.


class Ratio(NamedTuple):
    """The median over rounds, and its 95% confidence interval."""

    median: float
    low: float
    high: float

    @classmethod
    def estimate(cls, ratios: np.ndarray) -> "Ratio":
        interval = stats.quantile_test(ratios).confidence_interval()
        return cls(float(np.median(ratios)), float(interval.low), float(interval.high))

    def __str__(self) -> str:
        return f"{self.median:.3f} ± {(self.high - self.low) / 2:.3f}"


def measure_seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleave_timers(timers: Sequence[Callable[[], float]], seconds: float) -> np.ndarray:
    """`(timers, rounds)` of seconds. The rounds run through every order, so drift cancels."""
    rounds: list[np.ndarray] = []
    orders = itertools.cycle(itertools.permutations(range(len(timers))))
    deadline = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < deadline:
        rounds.append(np.empty(len(timers)))
        for index in next(orders):
            rounds[-1][index] = timers[index]()
    return np.transpose(rounds)
