"""Training, comparison and benchmarks behind the `ouidecay` command."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from ouidecay_jax.experiments.inference import TrainedRun as TrainedRun
    from ouidecay_jax.experiments.inference import load_run as load_run
else:
    __getattr__, __dir__, __all__ = lazy_loader.attach(
        __name__, submod_attrs={"inference": ["TrainedRun", "load_run"]}
    )
