"""Measures one case against its baseline."""

import functools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ouidecay_jax.experiments.benchmarks.cases import Case
from ouidecay_jax.experiments.benchmarks.counts import Counts, count_operations
from ouidecay_jax.experiments.benchmarks.subjects import Subject, SubjectFactory
from ouidecay_jax.experiments.benchmarks.timing import Ratio, interleave_timers, measure_seconds

_SECONDS_PER_BLOCK = 0.01


class StepCost(NamedTuple):
    """Ratios are to the baseline.

    Attributes:
        mean_step: over a whole interval, its measuring steps included.
        control: that of a second copy of the baseline.
        refresh_step: the last step of an interval.
        window_step: the mean over the measuring steps of an interval, that one included.
    """

    baseline_seconds: float
    mean_step: Ratio
    control: Ratio
    refresh_step: Ratio | None
    window_step: Ratio | None
    compile_seconds: dict[str, float]
    baseline: Counts
    adaptive: Counts
    sample_bytes: int


def measure_step_cost(case: Case, seconds: float) -> StepCost:
    factory = SubjectFactory(case)
    subjects, compile_seconds = {}, {}
    for name in ("baseline", "adaptive", "control"):
        subject = factory.build_subject(name == "adaptive")
        subjects[name], compile_seconds[name] = _compile_subject(subject)
    baseline, adaptive = subjects["baseline"], subjects["adaptive"]
    for subject in subjects.values():
        _time_steps(subject, steps=2)

    def compare_steps(steps: int, start: int) -> Ratio:
        timers = [functools.partial(_time_steps, s, steps, start) for s in (baseline, adaptive)]
        baseline_times, adaptive_times = interleave_timers(timers, 0.15 * seconds)
        return Ratio.estimate(adaptive_times / baseline_times)

    # An accelerator needs several steps queued, or a stall at the `cond` would not show.
    minimum = 1 if jax.default_backend() == "cpu" else 5
    steps = min(max(math.ceil(_SECONDS_PER_BLOCK / _time_steps(baseline)), minimum), 50)
    timers = [functools.partial(_time_steps, subject, steps) for subject in subjects.values()]
    baseline_times, adaptive_times, control_times = interleave_timers(timers, 0.7 * seconds)
    ratios, refresh_step, window_step = adaptive_times / baseline_times, None, None
    if case.method.get_schedule:
        interval, window = case.method.get_schedule(factory.context)
        refresh_step = compare_steps(1, interval - 1)
        window_step = compare_steps(window, interval - window)
        ratios += window / interval * (window_step.median - np.median(ratios))
    return StepCost(
        baseline_seconds=float(np.median(baseline_times)),
        mean_step=Ratio.estimate(ratios),
        control=Ratio.estimate(control_times / baseline_times),
        refresh_step=refresh_step,
        window_step=window_step,
        compile_seconds=compile_seconds,
        baseline=count_operations(baseline.step),
        adaptive=count_operations(adaptive.step),
        sample_bytes=factory.count_sample_bytes(),
    )


def _compile_subject(subject: Subject) -> tuple[Subject, float]:
    """The subject after its first step, and how long compiling that took from cold caches."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = subject.step.lower(subject.state, subject.batch).compile()
    seconds = time.perf_counter() - start
    # Some methods measure on the first step of a run, so it is not an ordinary one.
    state = compiled(copy_state(subject.state, 0), subject.batch)
    return subject._replace(step=compiled, state=state), seconds


def _time_steps(subject: Subject, steps: int = 1, start: int = 1) -> float:
    """Seconds per step, from step `start`. New buffers keep alignment from favoring a subject."""
    state = jax.block_until_ready(copy_state(subject.state, start))

    def run_steps() -> None:
        latest = state
        for _ in range(steps):
            latest = subject.step(latest, subject.batch)
        jax.block_until_ready(latest)

    return measure_seconds(run_steps) / steps


@jax.jit
def copy_state(state: Any, start: int) -> Any:
    """With the decay's step counter set to `start`."""

    def copy_leaf(path: Any, leaf: jax.Array) -> jax.Array:
        return 0 * leaf + start if "steps_done" in jax.tree_util.keystr(path) else jnp.copy(leaf)

    return jax.tree.map_with_path(copy_leaf, state)
