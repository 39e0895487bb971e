import functools
import io

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import ouidecay_jax as od
from nnx_support import build_nnx_mlp
from ouidecay_jax.linen import TrainState
from support import KEY, MLP, ROOT, normal, on_virtual_devices

X, Y = normal(64, 8), normal(64, 3, seed=1)  # Pure noise: all that is learnt is overfitted.
PARAMS = {"layer": {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1)}}


def build_parabola(best_log_scale, minimum=1.0):
    def held_out_fn(params):
        log_scale = jnp.log(params["layer"]["kernel"].sum() * params["layer"]["bias"].sum())
        return minimum + 50 * (log_scale - best_log_scale) ** 2

    return held_out_fn


def run_steps(step_count, tx, value, held_out_fn, state=None, params=PARAMS, **others):
    """Returns the state, and the decay of each step. `params` stay as they are."""
    zeros = optax.tree.zeros_like(params)
    extra = {"value": value, "held_out_fn": held_out_fn, "grad": params, **others}

    def step(state, _):
        return tx.update(zeros, state, params, **extra)[::-1]

    return jax.lax.scan(step, state or tx.init(params), length=step_count)


def prepare_state(tx, params=PARAMS):
    """A state whose weights have grown so much that no floor limits the next refresh."""
    state = tx.init(params)
    tiny = jnp.full_like(state.controller.norm, 1e-3)
    started = {"started": jnp.array(True), "loss_scale": jnp.float32(1)}
    return state._replace(
        controller=state.controller._replace(initial_norm=tiny, norm=tiny, **started)
    )


@pytest.mark.parametrize(
    ("value", "best_log_scale", "level"),
    [
        (0.75, 0.1, 0),  # A gap, but larger weights would do better.
        (2.0, -0.01, 0),  # An excess with no gap is noise.
        (0.5025, -0.01, 400 * 0.5 * 0.01),
        (0.0, -0.2, 40),  # The cap.
    ],
)
def test_the_level_is_the_documented_formula(value, best_log_scale, level):
    tx = od.add_auto_decay(0.01, total_steps=400)
    state, updates = run_steps(19, tx, value, build_parabola(best_log_scale), prepare_state(tx))
    # Without a floor, the most sensitive layer's invariance is exp(-8).
    gap = od.metrics(state)["ouidecay/gap"]
    level = min(level + np.exp(-8) * (8 + 40 * gap), 40)
    expected = [0] * 9 + [level / (400 * 0.01)] * 10
    np.testing.assert_allclose(updates["layer"]["kernel"].ravel(), expected, rtol=2e-3)
    np.testing.assert_array_equal(updates["layer"]["bias"], 0)
    assert od.metrics(state)["decay/layer"] == pytest.approx(expected[-1], rel=2e-3)
    assert od.metrics(state)["shrinkage/layer"] == pytest.approx(0.01 * sum(expected), rel=2e-3)


@pytest.mark.parametrize("clipped_to", [1.0, 1e-6])
@pytest.mark.parametrize(("rate", "prior"), [(0.01, 8), (1e-5, 10 * 1e-5 * 400)])
def test_layers_whose_scale_the_loss_ignores_get_more(rate, prior, clipped_to):
    params = {**PARAMS, "stack": {"kernel": jnp.ones((2, 3, 1))}}
    slopes = np.float32([[1, 0.25, -1], [-1, 0.25, -1]])[..., None]
    grad = optax.tree.scale(clipped_to, {**PARAMS, "stack": {"kernel": slopes}})
    tx = od.add_auto_decay(rate, total_steps=400, stacks={"stack": 1})
    start = prepare_state(tx, params)
    state, updates = run_steps(10, tx, 0.75, build_parabola(0.1), start, params, grad=grad)
    levels = (prior + 40 * 0.5) * np.exp(-8 * np.array([1, 0, 0.5, 2]) / 2)
    actual = [updates["layer"]["kernel"][-1, 0, 0], *updates["stack"]["kernel"][-1, 0, :, 0]]
    np.testing.assert_allclose(actual, levels / (400 * rate), rtol=1e-3)
    assert od.metrics(state)["decay/stack/2"] == pytest.approx(float(actual[-1]))


def test_the_controller_needs_a_gradient_and_skips_a_non_finite_one():
    tx = od.add_auto_decay(0.01, total_steps=200)
    with pytest.raises(ValueError, match="`grad=`"):
        run_steps(1, tx, 0.5, build_parabola(0.1), grad=None)
    grad = optax.tree.scale(np.nan, PARAMS)
    state, _ = run_steps(5, tx, 0.5, build_parabola(0.1), prepare_state(tx), grad=grad)
    assert (state.level, state.decay.skipped_refreshes) == (0, 1)


def test_a_negative_loss_has_a_gap_too():
    tx = od.add_auto_decay(0.01, total_steps=200)
    state, _ = run_steps(5, tx, -3.0, build_parabola(0.1, minimum=-2.5))
    assert od.metrics(state)["ouidecay/gap"] == pytest.approx(0.5)


def test_a_constant_factor_on_value_is_no_gap():
    tx = od.add_auto_decay(0.01, total_steps=200)
    state, _ = run_steps(10, tx, 1.5 / 4, build_parabola(0.1))
    assert od.metrics(state)["ouidecay/gap"] == pytest.approx(0, abs=1e-6)
    scalars = od.metrics(run_steps(5, tx, 0.75 / 4, build_parabola(0.1), state)[0])
    expected = {"train_loss": 0.75 / 4, "held_out_loss": 1.5, "loss_scale": 4, "gap": 0.5}
    assert {key: scalars[f"ouidecay/{key}"] for key in expected} == pytest.approx(expected)


def test_shrinkage_follows_a_power_of_the_learning_rate_however_that_is_given():
    schedule = optax.warmup_cosine_decay_schedule(0, 0.01, 5, 200)
    rates = np.asarray(schedule(np.arange(200)))
    plain = od.add_auto_decay(schedule, total_steps=200)
    injected = optax.inject_hyperparams(od.add_auto_decay)(schedule, total_steps=200)
    start = prepare_state(plain)
    wrapped = injected.init(PARAMS)._replace(inner_state=start)
    for tx, state in ((plain, start), (injected, wrapped)):
        _, updates = run_steps(200, tx, 0.0, build_parabola(-0.01), state)
        decays = updates["layer"]["kernel"].ravel()
        assert np.isfinite(decays).all()
        expected = (400 * 0.01 + 48 * np.exp(-8)) / 200 * (rates / 0.01) ** 0.75
        np.testing.assert_allclose((rates * decays)[10:190], expected[10:190], rtol=2e-3)


@pytest.mark.parametrize(("value", "minimum"), [(np.nan, 1.0), (0.5, np.inf)])
def test_a_non_finite_loss_keeps_the_level_and_is_counted(value, minimum):
    tx = od.add_auto_decay(0.01, total_steps=200)
    good, _ = run_steps(5, tx, 0.5, build_parabola(-0.01), prepare_state(tx))
    grown = optax.tree.scale(2, PARAMS)
    bad, _ = run_steps(5, tx, value, build_parabola(0.1, minimum), good, grown)
    assert bad.level == good.level > 0
    assert od.metrics(bad)["ouidecay/skipped_refreshes"] == 1
    assert od.metrics(bad)["ouidecay/gap"] == od.metrics(good)["ouidecay/gap"]


@pytest.mark.parametrize(
    ("final_rate", "pretrained", "normalized_floor", "other_floor"),
    [(5e-4, False, 0.5, 0.25), (5e-4, True, 1, 1), (0.0064, False, 0.8, 0.8)],
)
def test_decay_alone_stops_at_the_floor_and_spares_weights_with_no_gradient(
    final_rate, pretrained, normalized_floor, other_floor
):
    schedule = optax.linear_schedule(0.01, final_rate, 1)
    decay = od.add_auto_decay(schedule, total_steps=4000, pretrained=pretrained)
    tx = optax.chain(decay, optax.scale_by_learning_rate(schedule))
    initial = {name: jnp.ones((1, 4)) for name in ("normalized", "other", "frozen")}
    rows = {"normalized": [1.0, -1, 0, 0], "other": [1.0, 0, 0, 0], "frozen": [0.0, 0, 0, 0]}
    grad = {name: jnp.array([row]) for name, row in rows.items()}

    def step(carry, index):
        params, state = carry
        updates, state = tx.update(
            optax.tree.zeros_like(params),
            state,
            params,
            grad=grad,
            value=jnp.where(index < 100, 1.0, 0.0),
            held_out_fn=lambda params: params["other"].mean() ** 2,
        )
        return (optax.apply_updates(params, updates), state), params

    _, history = jax.lax.scan(step, (initial, tx.init(initial)), jnp.arange(40000))
    for name, floor in (("normalized", normalized_floor), ("other", other_floor)):
        assert 0.999 * floor <= history[name].min() <= 1.03 * floor
        np.testing.assert_array_equal(history[name][..., 2:], 1)
    np.testing.assert_array_equal(history["frozen"], 1)
    np.testing.assert_array_equal(history["normalized"][:200], 1)
    assert np.diff(np.log(history["normalized"]), axis=0).min() >= -1e-3


def detect_pretrained(params, **options):
    tx = od.add_auto_decay(0.01, total_steps=200, **options)
    start = tx.init(optax.tree.zeros_like(params))  # Weights may be loaded after `init`.
    state, _ = run_steps(1, tx, 1.0, optax.tree.sum, start, params)
    scalars = od.metrics(state)
    return {name for name in state.decay.layers if scalars[f"pretrained/{name}"]}


INITIALIZERS = jax.nn.initializers
RANDOM = {
    "he": INITIALIZERS.he_normal()(KEY, (3, 3, 8, 16)),
    "orthogonal": INITIALIZERS.orthogonal()(KEY, (32, 48)),
    "positive": INITIALIZERS.uniform()(KEY, (300, 20)),
    "zero": jnp.zeros((16, 16)),
    "constant": jnp.full((16, 16), 0.1),
    "identity": jnp.eye(16),
}
TRAINED = normal(64, 64) + normal(64, 1, seed=1) * normal(64, seed=2) / 2


def test_trained_weights_are_told_from_initializers():
    assert detect_pretrained({**RANDOM, "norm": {"scale": jnp.ones(4)}}) == set()
    assert detect_pretrained({**RANDOM, "trained": TRAINED}) == {"trained"}
    stack = {"stack": {"kernel": np.stack([normal(64, 64), TRAINED, normal(64, 64, seed=3)], 1)}}
    assert detect_pretrained(stack, stacks={"stack": 1}) == {"stack/1"}


def test_evidence_of_a_trained_model_protects_all_of_its_layers():
    assert detect_pretrained({"a": TRAINED, "b": TRAINED, "he": RANDOM["he"]}) == {"a", "b", "he"}
    assert detect_pretrained({"he": RANDOM["he"], "norm": {"scale": normal(4)}}) == {"he"}


@pytest.mark.parametrize(
    ("pretrained", "expected"),
    [(True, {"a", "b"}), (False, set()), ({"a": False, "b": True}, {"b"})],
)
def test_the_argument_overrides_the_detection(pretrained, expected):
    assert detect_pretrained({"a": TRAINED, "b": RANDOM["he"]}, pretrained=pretrained) == expected


@pytest.mark.parametrize("pretrained", ["no", 0.5, {"other": True}])
def test_a_bad_pretrained_argument_is_named(pretrained):
    with pytest.raises((TypeError, ValueError), match="`pretrained`"):
        detect_pretrained({"a": TRAINED}, pretrained=pretrained)


def test_the_report_shows_what_the_controller_saw_and_flags_a_long_run():
    tx = od.add_auto_decay(0.01, total_steps=5, pretrained=True)
    state, _ = run_steps(5, tx, 1.5, build_parabola(0.1))
    od.print_report(state, file=(text := io.StringIO()))
    assert "Warning" not in text.getvalue()
    grown = {"layer": {"kernel": jnp.full((1, 1), 2.0), "bias": jnp.full(1, 0.5)}}
    state, _ = run_steps(7, tx, 0.75, build_parabola(0.1), state, grown)
    od.print_report(state, file=(text := io.StringIO()))
    words = " ".join(text.getvalue().split())
    assert "Training loss 0.75; held-out loss 1.5; gap 0.50." in words
    assert "(set by `pretrained=`): 1 of 1" in words
    assert "7 steps past total_steps=5" in words
    assert words.split("Not decayed")[0].endswith("2.00 0.00 yes ")
    assert od.metrics(state)["ouidecay/steps_past_total"] == 7


def test_a_partition_explains_the_masked_parameters():
    optimizers = {"on": od.auto_adamw(0.01, total_steps=200), "off": optax.set_to_zero()}
    tx = optax.partition(optimizers, {"layer": {"kernel": "on", "bias": "off"}})
    with pytest.raises(AttributeError, match="Fill them in"):
        run_steps(1, tx, 1.0, build_parabola(0))


@pytest.mark.parametrize(
    ("value", "held_out_fn", "message"),
    [
        (None, build_parabola(0), "needs `value`"),
        (1.0, None, "`held_out_fn`"),
        (jnp.ones(3), build_parabola(0), "`value` must give one number"),
        (1.0, lambda params: (build_parabola(0)(params), {}), "`held_out_fn` must give one number"),
        (1.0, lambda params: build_parabola(0)(PARAMS), "does not use its argument"),
    ],
)
def test_bad_input_is_named(value, held_out_fn, message):
    with pytest.raises(ValueError, match=message):
        run_steps(1, od.add_auto_decay(0.01, total_steps=200), value, held_out_fn)


@pytest.mark.parametrize("total_steps", [0, 1e4, None])
def test_a_bad_length_is_named(total_steps):
    with pytest.raises((TypeError, ValueError), match="total_steps"):
        od.auto_adamw(0.01, total_steps=total_steps)


def loss(params, x, y):
    return jnp.mean((MLP().apply({"params": params}, x) - y) ** 2)


def train(tx, steps, train_set, held_out, start=None, axis_name=()):
    def step(state, _):
        value, grads = jax.value_and_grad(loss)(state.params, *train_set)
        grads = jax.lax.pmean(grads, axis_name)
        held_out_fn = functools.partial(loss, x=held_out[0], y=held_out[1])
        return state.apply_gradients(grads=grads, value=value, held_out_fn=held_out_fn), None

    return jax.lax.scan(step, start or fresh(tx), length=steps)[0]


def fresh(tx):
    return TrainState.create(apply_fn=None, params=MLP().init(KEY, X)["params"], tx=tx)


SETS = ((X[:32], Y[:32]), (X[32:], Y[32:]))
TX = od.auto_adamw(0.02, total_steps=200)


@functools.cache
def after_23_steps():
    state = train(TX, 23, *SETS)
    assert state.opt_state[1].level > 0
    return state


def test_it_holds_back_a_network_that_would_learn_noise():
    schedule = optax.cosine_decay_schedule(0.02, 200)
    auto, fixed = (
        train(tx, 200, *SETS).params
        for tx in (
            od.auto_adamw(schedule, total_steps=200),
            optax.adamw(schedule, weight_decay=0.05),
        )
    )
    unseen = normal(1000, 8, seed=2), normal(1000, 3, seed=3)
    assert loss(auto, *unseen) < 0.7 * loss(fixed, *unseen)


def test_nnx_trains_as_linen_does():
    @nnx.jit
    def step(model, optimizer):
        def error(model, x, y):
            return jnp.mean((model(x) - y) ** 2)

        graph, _, rest = nnx.split(model, nnx.Param, ...)
        value, grads = nnx.value_and_grad(error)(model, *SETS[0])
        optimizer.update(
            model,
            grads,
            value=value,
            held_out_fn=lambda params: error(nnx.merge(graph, params, rest, copy=True), *SETS[1]),
        )

    model = build_nnx_mlp()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    for _ in range(23):
        step(model, optimizer)
    assert od.metrics(optimizer) == pytest.approx(od.metrics(after_23_steps()), rel=1e-2)


@on_virtual_devices
def test_shards_agree_with_the_whole_batch():
    mesh = jax.sharding.Mesh(jax.devices(), "data")

    def sharded(axis_name):
        tx = od.auto_adamw(0.02, total_steps=200, axis_name=axis_name)
        run = functools.partial(train, tx, 23, axis_name="data")
        return jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P()))(*SETS)

    expected = pytest.approx(od.metrics(after_23_steps()), rel=1e-2)
    assert od.metrics(sharded("data")) == expected
    split = jax.device_put(SETS, jax.NamedSharding(mesh, P("data")))
    assert od.metrics(jax.jit(functools.partial(train, TX, 23))(*split)) == expected
    with pytest.raises(ValueError, match="axis_name"):
        sharded(None)


@pytest.mark.parametrize("checkpointer", ["msgpack", "orbax"])
def test_a_stored_checkpoint_of_format_1_migrates_and_continues(checkpointer, tmp_path):
    stored = serialization.msgpack_restore(
        (ROOT / "tests/stored/auto-format-1.msgpack").read_bytes()
    )
    original = stored["opt_state"]
    if checkpointer == "orbax":
        with ocp.StandardCheckpointer() as orbax:
            orbax.save(tmp_path / "state", list(original.values()))
            orbax.wait_until_finished()
            stored = {**stored, "opt_state": orbax.restore(tmp_path / "state")}
    params = stored["params"]
    opt_state = od.migrate_state(stored["opt_state"], TX, params)
    actual = serialization.to_state_dict(opt_state)
    del actual["1"]["controller"]
    chex.assert_trees_all_equal(actual, original)

    resumed = train(TX, 30, *SETS, start=fresh(TX).replace(params=params, opt_state=opt_state))
    scalars = od.metrics(resumed)
    assert (scalars["ouidecay/step"], scalars["ouidecay/refreshes"]) == (53, 10)
    assert loss(resumed.params, *SETS[0]) < loss(params, *SETS[0])
    assert min(value for key, value in scalars.items() if key.startswith("norm_ratio/")) > 0.95


def test_a_migrated_state_loads_into_an_nnx_optimizer():
    model = build_nnx_mlp()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    stored = nnx.to_pure_dict(nnx.state(optimizer))["opt_state"]
    del stored[1]["controller"]
    stored[1]["decay"]["steps_done"] = np.int32(7)
    opt_state = od.migrate_state(stored, TX, nnx.state(model, nnx.Param))
    structure = jax.tree.structure(optimizer.opt_state)
    optimizer.opt_state = jax.tree.unflatten(structure, jax.tree.leaves(opt_state))
    assert od.metrics(optimizer)["ouidecay/step"] == 7


def test_migration_passes_a_current_state_through_and_refuses_another():
    state = after_23_steps()
    stored = serialization.msgpack_restore(serialization.to_bytes(state))
    migrated = od.migrate_state(stored["opt_state"], TX, state.params)
    chex.assert_trees_all_equal(migrated, state.opt_state)
    with pytest.raises(ValueError, match="not the whole checkpoint"):
        od.migrate_state(stored, TX, state.params)
    with pytest.raises(ValueError, match="has shape"):
        od.migrate_state(stored["opt_state"], TX, MLP().init(KEY, X[:, :3])["params"])
    with pytest.raises(ValueError, match="lacks"):
        od.migrate_state({**stored["opt_state"], "3": 1.0}, TX, state.params)


def test_the_plot_shows_shrinkage_and_norms_in_place_of_the_coefficient():
    row = od.metrics(after_23_steps())
    for panel, kind in zip(od.plot_history([row]).axes, ("shrinkage/", "norm_ratio/"), strict=True):
        expected = [value for key, value in row.items() if key.startswith(kind)]
        assert [line.get_ydata()[0] for line in panel.lines] == expected
