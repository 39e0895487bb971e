"""The contents of run.json."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from ouidecay_jax.experiments.config import (
    DATA_SETTINGS,
    Recipe,
    find_changed_settings,
    get_identity_settings,
    restore_tuples,
)
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing

FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """A run's identity, and what inference needs. Format 1 has only the first two fields."""

    recipe: Recipe
    data_identity: dict[str, Any]
    content_digest: str | None = None
    class_names: tuple[str, ...] = ()
    preprocessing: Preprocessing | None = None
    evaluation_batch_size: int = 256

    @classmethod
    def describe(cls, recipe: Recipe, task: Task, evaluation_batch_size: int) -> "RunRecord":
        dataset = task.dataset
        return cls(
            recipe,
            dataset.identity,
            dataset.content_digest,
            dataset.class_names,
            task.preprocessing,
            evaluation_batch_size,
        )

    @classmethod
    def read(cls, path: Path) -> "RunRecord":
        try:
            fields = restore_tuples(json.loads(path.read_text()))
            if (version := fields.pop("format")) > FORMAT_VERSION:
                raise ValueError(f"it has format {version}, which needs a later ouidecay_jax")
            identity, digest = fields.pop("dataset"), fields.pop("content_digest", None)
            inference = restore_tuples(fields.pop("inference", {}))
            if inference:
                preprocessing = restore_tuples(inference["preprocessing"])
                inference["preprocessing"] = Preprocessing(**preprocessing)
            return cls(Recipe(**fields), identity, digest, **inference)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None

    def serialize(self) -> str:
        fields = dataclasses.asdict(self)
        inference = ("class_names", "preprocessing", "evaluation_batch_size")
        document = {
            "format": FORMAT_VERSION,
            **get_identity_settings(self.recipe),
            **{name: getattr(self.recipe, name) for name in DATA_SETTINGS},
            "dataset": self.data_identity,
            "content_digest": self.content_digest,
            "inference": {name: fields[name] for name in inference},
        }
        return json.dumps(document, indent=2)

    def has_data(self, task: Task) -> bool:
        dataset = task.dataset
        return self.data_identity == dataset.identity and (
            self.content_digest is None or self.content_digest == dataset.content_digest
        )

    def list_differences(self, recipe: Recipe, task: Task) -> list[str]:
        """Why a run of `recipe` on `task` is not this one."""
        differences = [
            f"{name} was {getattr(self.recipe, name)}, is {getattr(recipe, name)}"
            for name in find_changed_settings(self.recipe, recipe)
            if name not in DATA_SETTINGS
        ]
        if not self.has_data(task):
            differences.append("the training data, validation data or class names have changed")
        return differences
