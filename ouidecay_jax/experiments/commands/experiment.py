"""The flags that `train` and `compare` share."""

from dataclasses import dataclass, field
from typing import Annotated

from tyro.conf import arg

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.errors import InputError


@dataclass(frozen=True)
class Cluster:
    """Data parallelism over processes. Start the same command in each, on one shared --out."""

    distributed: bool = False
    """Join the other processes, finding them as `jax.distributed` does on SLURM or a TPU pod."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where they cannot be found so. It implies --distributed."""
    processes: int | None = None
    process_id: int | None = None

    def join(self) -> None:
        if self == Cluster():
            return
        import jax

        try:
            jax.distributed.initialize(self.coordinator, self.processes, self.process_id)
        except ValueError as error:
            raise InputError(
                f"Cannot join the other processes: {error} Give --coordinator, --processes and "
                "--process-id."
            ) from None


@dataclass(frozen=True)
class Experiment:
    recipe: str = "cnn"
    """The named settings to start from: cnn, mobilenetv2-cifar10, densenet121-cifar100,
    resnet50-food101, efficientnetb0-stanfordcars, or a task of the test bed."""
    settings: Annotated[Recipe, arg(name="")] = field(default_factory=Recipe)
    cluster: Annotated[Cluster, arg(name="")] = field(default_factory=Cluster)
