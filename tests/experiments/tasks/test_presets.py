import dataclasses

import jax.numpy as jnp
import pytest

from images import write_images
from ouidecay_jax.experiments.tasks.presets import PAPER
from ouidecay_jax.experiments.tasks.registry import load_task
from ouidecay_jax.experiments.training.state import build_schedule
from ouidecay_jax.experiments.training.trainer import Trainer


def test_the_paper_s_schedule():
    schedule = build_schedule(PAPER["mobilenetv2-cifar10"], 19_500)
    actual = schedule(jnp.array([0, 500, 19_500])).tolist()
    assert actual == pytest.approx([1e-6, 5e-4, 5e-6], rel=0.01)


@pytest.mark.parametrize("name", PAPER)
def test_the_paper_s_recipes_trace_from_images_to_updates(name, tmp_path):
    """Compiling them takes minutes."""
    reduced = {"depth": 1, "image_size": 32, "batch_size": 8, "interval": 2}
    recipe = dataclasses.replace(PAPER[name], data=str(write_images(tmp_path)), **reduced)
    bias = Trainer(recipe, load_task(recipe)).trace_state().params["Dense_0"]["bias"]
    assert (bias.shape, bias.dtype) == ((2,), jnp.float32)
