import pytest

from ouidecay_jax.experiments.analysis import plots


def test_the_final_spike_of_automatic_decay_does_not_set_the_scale(monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "_save_figure", lambda figure, _: figures.append(figure))
    constants = {"train_loss": 1.0, "val_loss": 1.0, "ouidecay/steps_past_total": 0}
    history = [
        {"epoch": epoch, "mean_decay": decay, **constants}
        for epoch, decay in enumerate([1, 2, 2, 2, 12], 1)
    ]
    plots.plot_run(history, None)
    assert figures[0].axes[1].get_ylim() == pytest.approx((0, 2.2))
