"""Training set-ups in which an automatic decay can harm a model, and a loop that runs them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ouidecay_jax as od

CHECKPOINT_COUNT = 10
LEARNING_RATE = 3e-3


class Splits(NamedTuple):
    """Each split is `(inputs, labels)`."""

    validation: tuple
    held_out: tuple
    training: tuple


def split_examples(inputs, labels, validation_size):
    order = np.random.RandomState(0).permutation(len(labels))
    parts = np.split(order, [validation_size, validation_size + 128])
    return Splits(*((np.float32(inputs[part]), np.int32(labels[part])) for part in parts))


@functools.cache
def load_digits():
    from sklearn import datasets

    inputs, labels = datasets.load_digits(return_X_y=True)
    return split_examples(inputs / 16, labels, validation_size=450)


class MLP(nn.Module):
    """Flax's default settings throughout, BatchNorm's momentum of 0.99 included."""

    norm: str | None = None
    depth: int = 3
    stop_gradient: bool = False
    lora_rank: int = 0

    @nn.compact
    def __call__(self, x, train):
        for index in range(self.depth):
            y = nn.Dense(64, name=f"hidden_{index}")(x)
            if self.lora_rank:
                a = self.param(f"lora_a{index}", nn.initializers.he_uniform(), (x.shape[1], 4))
                y += x @ a @ self.param(f"lora_b{index}", nn.initializers.zeros, (4, 64))
            if self.norm:
                y = nn.BatchNorm(not train)(y) if self.norm == "batch" else nn.LayerNorm()(y)
            x = jax.lax.stop_gradient(y) if self.stop_gradient and index == 0 else y
            x = nn.relu(x)
        return nn.Dense(10, name="head")(x)


class ZeroInitializedResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x, zeros = nn.Dense(32)(x), nn.initializers.zeros
        for _ in range(2):
            x += nn.Dense(32, kernel_init=zeros)(nn.relu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10, kernel_init=zeros)(x)


class EmbeddingBag(nn.Module):
    """A token for each intensity of 64 pixels. Many are rare, and some never occur."""

    @nn.compact
    def __call__(self, x, train):
        pixels = x[:, np.linspace(0, x.shape[1] - 1, 64, dtype=int)]
        tokens = 9 * jnp.arange(64) + jnp.int32(8 * pixels)
        x = nn.Embed(9 * 64, 16, name="embed")(tokens).sum(1)
        return nn.Dense(10)(nn.relu(nn.Dense(64)(nn.LayerNorm()(x))))


class MixtureOfExperts(nn.Module):
    """Six experts in one array. The router reaches only the first two."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.Dense(32)(x))
        gates = jnp.pad(nn.softmax(nn.Dense(2)(x)), ((0, 0), (0, 4)))
        experts = self.param("experts", nn.initializers.lecun_normal(batch_axis=0), (6, 32, 32))
        x = jnp.einsum("be,bi,eio->bo", gates, x, experts)
        return nn.Dense(10)(nn.relu(nn.LayerNorm()(x)))


def build_cosine_schedule(step_count):
    return optax.cosine_decay_schedule(LEARNING_RATE, step_count)


@dataclasses.dataclass(frozen=True)
class Scenario:
    """A model and how it is trained.

    Attributes:
        schedule: from the step count to a number or a schedule.
        total_steps: what the optimizer is told, if that differs from `step_count`.
        wrap: applied to both optimizers.
        micro_batch_count: calls of `update` for each optimizer step. It also divides `value`.
        pretraining_steps: steps of `optax.adamw` that give the initial weights.
        fine_tuning_size: the examples that pretraining leaves out, and the run then trains on.
        new_head: whether the output layer is initialized again after pretraining.
    """

    model: nn.Module
    step_count: int = 1000
    schedule: Callable = build_cosine_schedule
    total_steps: int | None = None
    batch_size: int = 32
    wrap: Callable = lambda tx: tx
    micro_batch_count: int = 1
    pretraining_steps: int = 0
    fine_tuning_size: int = 0
    new_head: bool = False


def build_constant_schedule(step_count):
    return LEARNING_RATE


def build_restart_schedule(step_count):
    cycle = optax.cosine_decay_schedule(LEARNING_RATE, step_count // 4)
    return lambda step: cycle(step % (step_count // 4))


def build_warmup_stable_decay_schedule(step_count):
    knots = np.array([0, 0.05, 0.8, 1]) * step_count
    return lambda step: LEARNING_RATE * jnp.interp(step, knots, np.array([0, 1, 1, 0]))


def add_reduce_on_plateau(tx):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=2, accumulation_size=25)
    return optax.chain(tx, plateau)


def freeze_all_but_lora(tx):
    def label_parameters(params):
        return {name: "lora" if name.startswith("lora") else "frozen" for name in params}

    return optax.partition({"lora": tx, "frozen": optax.set_to_zero()}, label_parameters)


_FINE_TUNING = {"step_count": 500, "pretraining_steps": 600, "fine_tuning_size": 200}
_LOW_RATE = functools.partial(optax.cosine_decay_schedule, 1e-4)

SCENARIOS = {
    "batch_norm_100_steps": Scenario(MLP("batch"), 100, batch_size=64),
    "batch_norm_500_steps": Scenario(MLP("batch", depth=2), 500, batch_size=64),
    "batch_norm_1200_steps": Scenario(MLP("batch", depth=2), 1200, batch_size=64),
    "batch_norm_8_layers": Scenario(MLP("batch", depth=8), 500, batch_size=64),
    "layer_norm_4000_steps": Scenario(MLP("layer", depth=2), 4000),
    "constant_rate_batch_norm": Scenario(MLP("batch"), schedule=build_constant_schedule),
    "constant_rate_layer_norm": Scenario(MLP("layer"), schedule=build_constant_schedule),
    "constant_rate_no_norm": Scenario(MLP(), schedule=build_constant_schedule),
    "stop_gradient": Scenario(MLP(stop_gradient=True)),
    "total_steps_27_of_1000": Scenario(MLP(), total_steps=27),
    "total_steps_300_of_1000": Scenario(MLP("batch"), total_steps=300),
    "warm_restarts": Scenario(MLP("batch"), schedule=build_restart_schedule),
    "warmup_stable_decay": Scenario(MLP("layer"), schedule=build_warmup_stable_decay_schedule),
    "reduce_on_plateau": Scenario(
        MLP("layer"), schedule=build_constant_schedule, wrap=add_reduce_on_plateau
    ),
    "scaled_value": Scenario(
        MLP(), 300, batch_size=16, wrap=lambda tx: optax.MultiSteps(tx, 4), micro_batch_count=4
    ),
    "rare_embedding_rows": Scenario(EmbeddingBag()),
    "unused_experts": Scenario(MixtureOfExperts()),
    "zero_initialized_layers": Scenario(ZeroInitializedResNet()),
    "fine_tuning": Scenario(MLP("layer"), schedule=_LOW_RATE, **_FINE_TUNING),
    "fine_tuning_batch_norm": Scenario(MLP("batch"), schedule=_LOW_RATE, **_FINE_TUNING),
    "new_head": Scenario(MLP("layer"), new_head=True, **_FINE_TUNING),
    "lora": Scenario(MLP("layer", lora_rank=4), wrap=freeze_all_but_lora, **_FINE_TUNING),
    "half_trained": Scenario(MLP("layer"), pretraining_steps=200),
}


def build_adamw(learning_rate, total_steps):
    return optax.adamw(learning_rate, weight_decay=0.05, mask=od.default_mask)


def build_auto_adamw(learning_rate, total_steps):
    return od.auto_adamw(learning_rate, total_steps=total_steps)


class Outcome(NamedTuple):
    """Every leaf has the seeds on axis 0. `losses` and `accuracies` have checkpoints on axis 1."""

    losses: jax.Array
    accuracies: jax.Array
    initial_variables: dict
    variables: dict
    opt_state: optax.OptState


def _is_masked(node):
    return isinstance(node, optax.MaskedNode)


def _train_model(scenario, tx, variables, key, splits):
    def compute_loss(params, variables, batch, train=True):
        logits, mutated = scenario.model.apply(
            {**variables, "params": params}, batch[0], train, mutable=["batch_stats"]
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
        return loss, (mutated, jnp.mean(logits.argmax(-1) == batch[1]))

    def run_step(carry, indices):
        variables, opt_state = carry
        params, batch = variables["params"], [jnp.asarray(x)[indices] for x in splits.training]
        gradient_fn = jax.value_and_grad(compute_loss, has_aux=True)
        (value, (mutated, _)), grads = gradient_fn(params, variables, batch)

        def held_out_fn(own):  # Under `optax.partition`, `own` lacks the frozen parameters.
            merged = jax.tree.map(
                lambda a, b: b if _is_masked(a) else a, own, params, is_leaf=_is_masked
            )
            return compute_loss(merged, variables, splits.held_out)[0]

        value /= scenario.micro_batch_count
        updates, opt_state = tx.update(
            grads, opt_state, params, value=value, held_out_fn=held_out_fn
        )
        return ({**mutated, "params": optax.apply_updates(params, updates)}, opt_state), None

    def run_to_checkpoint(carry, indices):
        (variables, _) = carry = jax.lax.scan(run_step, carry, indices)[0]
        loss, (_, accuracy) = compute_loss(variables["params"], variables, splits.validation, False)
        return carry, (loss, accuracy)

    call_count = scenario.step_count * scenario.micro_batch_count // CHECKPOINT_COUNT
    shape = (CHECKPOINT_COUNT, call_count, scenario.batch_size)
    indices = jax.random.randint(key, shape, 0, len(splits.training[1]))
    start = (variables, tx.init(variables["params"]))
    end, curves = jax.lax.scan(run_to_checkpoint, start, indices)
    return Outcome(*curves, variables, *end)


def _select_training_rows(splits, rows):
    return splits._replace(training=tuple(x[rows] for x in splits.training))


def initialize_model(scenario, splits, seed):
    key = jax.random.key(seed)
    variables = scenario.model.init(key, splits.held_out[0], True)
    if not scenario.pretraining_steps:
        return variables
    pretraining = Scenario(scenario.model, scenario.pretraining_steps)
    splits = _select_training_rows(splits, slice(scenario.fine_tuning_size, None))
    tx = build_adamw(LEARNING_RATE, None)
    trained = _train_model(pretraining, tx, variables, key, splits).variables
    reset = ("lora", "head") if scenario.new_head else ("lora",)
    fresh = {name: value for name, value in variables["params"].items() if name.startswith(reset)}
    return {**trained, "params": {**trained["params"], **fresh}}


def train_seed(scenario, build_optimizer, splits, variables, seed):
    schedule = scenario.schedule(scenario.step_count)
    tx = scenario.wrap(build_optimizer(schedule, scenario.total_steps or scenario.step_count))
    splits = _select_training_rows(splits, slice(scenario.fine_tuning_size or None))
    return _train_model(scenario, tx, variables, jax.random.key(seed + 1000), splits)


def run_scenario(scenario, splits, seeds):
    """The outcomes of `optax.adamw` at 0.05 and of `od.auto_adamw`, from the same weights."""

    def run_seed(seed):
        variables = initialize_model(scenario, splits, seed)
        return [
            train_seed(scenario, build, splits, variables, seed)
            for build in (build_adamw, build_auto_adamw)
        ]

    return jax.device_get(jax.jit(lambda seeds: jax.lax.map(run_seed, seeds))(np.array(seeds)))
