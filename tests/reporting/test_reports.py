import io
import json

import numpy as np
import optax
import pytest

import oracle
import ouidecay_jax as od
from support import activations, applied_decay, normal, plain_params, run


def report(state):
    od.print_report(state, file=(text := io.StringIO()))
    return text.getvalue()


def test_metrics_are_flat_python_numbers():
    _, state = run(od.adamw(0.01, 0.1, interval=2, window=1), plain_params(), 3)
    scalars = od.metrics(state)
    assert {type(value) for value in scalars.values()} == {int, float}
    assert json.loads(json.dumps(scalars)) == scalars
    for name, multiplier in oracle.multipliers_of(activations(1)).items():
        assert scalars[f"signal/{name}"] == scalars[f"oui/{name}"]
        assert scalars[f"oui/{name}"] == pytest.approx(oracle.oui(activations(1)[name]))
        assert scalars[f"decay/{name}"] == pytest.approx(0.1 * multiplier, rel=1e-4)


def test_before_the_first_refresh_there_is_no_oui():
    _, state = run(od.adamw(0.01, 0.1), plain_params(), 2)
    assert not any(key.startswith("oui/") for key in od.metrics(state))
    assert "no refresh yet" in report(state)
    with pytest.raises(ValueError, match="interval"):
        od.plot_history([od.metrics(state)])


def test_the_table_names_what_is_unwatched_or_undecayed_and_keeps_names_as_text():
    params = plain_params()
    params["[bold]:smile:"] = params["a"]
    text = report(applied_decay(params, activations())[1])
    assert ["[bold]:smile:", "unwatched", "1.00", "1"] in [x.split() for x in text.splitlines()]
    assert "a/bias, b/bias, c/bias" in text


def test_another_optimizer_s_state_is_an_error():
    with pytest.raises(ValueError, match="no state of a layer-wise decay"):
        od.multipliers(optax.adamw(0.1).init(plain_params()))


@pytest.mark.parametrize("depth", [3, 120])
def test_a_history_is_plotted_with_readable_labels(depth):
    values = normal(4, depth)
    history = [
        {"ouidecay/step": step, "ouidecay/refreshes": step + 1}
        | {f"{kind}/$x_{i}^$": v for kind in ("oui", "multiplier") for i, v in enumerate(row)}
        for step, row in enumerate(values)
    ]
    figure = od.plot_history(history)
    figure.savefig(io.BytesIO())
    panel = figure.axes[0]
    drawn = [line.get_ydata() for line in panel.lines] or panel.collections[0].get_array()
    np.testing.assert_array_equal(drawn, values.T)
    assert len(panel.get_yticks()) <= 30
