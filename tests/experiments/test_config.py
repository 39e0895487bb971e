import dataclasses

import pytest

from ouidecay_jax.experiments.config import Recipe, format_run_name, get_identity_settings
from tiny_runs import TINY

DATA_IDENTITY = {"train": 256, "validation": 449, "outputs": 10, "digest": "6beb6a5f768edeaf"}
RELEASED_NAME = "mlp-ouidecay-0.05-seed1-f3170ea0"


def test_a_new_setting_changes_the_identity_only_when_it_is_set():
    extended = dataclasses.make_dataclass(
        "Extended", [("momentum", float, 0.9)], bases=(Recipe,), frozen=True
    )
    settings = dataclasses.asdict(TINY)
    assert format_run_name(TINY, DATA_IDENTITY) == RELEASED_NAME
    assert format_run_name(extended(**settings), DATA_IDENTITY) == RELEASED_NAME
    assert format_run_name(extended(**settings, momentum=0.8), DATA_IDENTITY) != RELEASED_NAME


@pytest.mark.parametrize(("name", "value"), [("head_init", "linear"), ("keep_last_batch", True)])
def test_the_defaults_of_later_settings_stay_out_of_the_identity(name, value):
    assert name not in get_identity_settings(Recipe())
    assert get_identity_settings(Recipe(**{name: value}))[name] == value
