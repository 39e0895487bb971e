"""A case's training step, with its method or with fixed decay."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

from ouidecay_jax import linen
from ouidecay_jax import nnx as od_nnx
from ouidecay_jax.experiments import models
from ouidecay_jax.experiments.benchmarks.cases import Case
from ouidecay_jax.experiments.benchmarks.towers import CLASS_COUNT, NnxTower, Tower
from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.methods import METHODS, Context, Method
from ouidecay_jax.experiments.training.feeding import get_sharding
from ouidecay_jax.experiments.training.step import TrainingStep, record_nothing

_LEARNING_RATE, _WEIGHT_DECAY = 1e-4, 0.05
_TOTAL_STEPS, _INTERVAL, _HELD_OUT_SIZE = 5000, 500, 128


class Subject(NamedTuple):
    """`step(state, batch)` is jitted, and returns the next state."""

    step: Any
    state: Any
    batch: Any


def _make_examples(case: Case, count: int) -> tuple[np.ndarray, np.ndarray]:
    random, shape = np.random.default_rng(count), (count, *case.example_shape)
    if isinstance(case.model, models.Transformer):
        tokens = random.integers(0, CLASS_COUNT, shape, np.int32)
        return tokens, np.roll(tokens, -1, 1)
    labels = random.integers(0, CLASS_COUNT, count, np.int32)
    return random.standard_normal(shape, np.float32), labels


def _compute_loss(logits: jax.Array, batch: Any) -> jax.Array:
    logits = logits.astype(np.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


def _record_sown(apply: Callable[..., Any]) -> Callable[..., Any]:
    def apply_and_record(*args: Any, mutable: list[str], **kwargs: Any) -> Any:
        outputs, mutated = apply(*args, mutable=[*mutable, "intermediates"], **kwargs)
        return (outputs, mutated), mutated["intermediates"]

    return apply_and_record


class SubjectFactory:
    """Each step that it builds is a new function, so none reuses another's compilation."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._batch = _make_examples(case, case.batch_size)
        key = jax.random.key(0, impl="rbg")
        self._variables = jax.jit(case.model.init)(key, self._batch[0][:2])
        self._variables.pop("intermediates", None)
        stacks = {"stack": 0} if getattr(case.model, "scan", False) else None
        self.context = Context(
            Recipe(interval=_INTERVAL), _TOTAL_STEPS, _LEARNING_RATE, _WEIGHT_DECAY, key, stacks
        )

    def count_sample_bytes(self) -> int:
        """A byte for each sample and watched channel: what OUIDecay may add to memory."""
        apply = linen.capture(self._case.model.apply)
        _, intermediates = jax.eval_shape(apply, self._variables, self._batch[0])
        return sum(codes.size for codes in jax.tree.leaves(intermediates))

    def build_subject(self, is_adaptive: bool) -> Subject:
        """The baseline, fixed decay, is the chain that `optax.adamw` builds."""
        case = self._case
        method = case.method if is_adaptive else METHODS["fixed"]
        optimizer = method.build_optimizer(self.context)
        if case.interface == "nnx":
            return self._build_nnx_subject(method, optimizer)
        params, batch_stats = self._variables["params"], self._variables.get("batch_stats", {})
        held_out = _make_examples(case, _HELD_OUT_SIZE) if case.method.needs_held_out else None
        if case.interface == "TrainState":
            state_type = linen.TrainState if is_adaptive else train_state.TrainState
            created = state_type.create(apply_fn=None, params=params, tx=optimizer)
            state: Any = (created.replace(step=np.int32(0)), batch_stats)
        else:
            state = (params, batch_stats, jax.jit(optimizer.init)(params))
        is_sharded, device = case.interface == "sharded", jax.devices()[0]
        return Subject(
            jax.jit(functools.partial(self._step, method, optimizer), donate_argnums=0),
            jax.device_put(state, get_sharding() if is_sharded else device),
            jax.device_put(
                (self._batch, held_out), get_sharding("batch") if is_sharded else device
            ),
        )

    def _step(self, method: Method, optimizer: Any, state: Any, batches: Any) -> Any:
        case = self._case
        record = _record_sown if case.interface == "sow" else linen.capture
        step = TrainingStep(
            case.model, method, lambda batch: batch[0], _compute_loss, jax.random.key(0), record
        )
        if case.interface != "TrainState":
            return step.apply(optimizer, *state, *batches)[1:]
        state, batch_stats = state
        _, grads, batch_stats, keywords = step.compute_gradients(
            state.params, batch_stats, *batches
        )
        return state.apply_gradients(grads=grads, **keywords), batch_stats

    def _build_nnx_subject(self, method: Method, optimizer: Any) -> Subject:
        """NNX has its own transformations, whose cost this case measures."""
        record: Any = od_nnx.capture if method.needs_intermediates else record_nothing

        def step(state: Any, batch: Any) -> Any:
            def compute_loss(model: Any) -> tuple[jax.Array, Any]:
                logits, intermediates = record(model)(batch[0])
                return _compute_loss(logits, batch), intermediates

            model, nnx_optimizer = state
            grads, intermediates = nnx.grad(compute_loss, has_aux=True)(model)
            nnx_optimizer.update(model, grads, intermediates=intermediates)
            return state

        assert isinstance(self._case.model, Tower)
        model = NnxTower(self._case.model, self._batch[0].shape)
        state = (model, nnx.Optimizer(model, optimizer, wrt=nnx.Param))
        return Subject(nnx.jit(step, donate_argnums=0), state, jax.device_put(self._batch))
