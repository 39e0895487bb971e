"""Next-token prediction."""

import numpy as np

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.data.dataset import Dataset, split_examples
from ouidecay_jax.experiments.tasks.base import Task
from ouidecay_jax.experiments.tasks.preprocessing import Preprocessing

_CONTEXT_LENGTH = 32
_FIRST_CODE, _VOCABULARY_SIZE = ord(" "), 96


class LanguageModeling(Task):
    input_kind = "tokens"


def load_python_docs_task(recipe: Recipe) -> Task:
    """Predicts the next character of the language reference that ships with Python."""
    from pydoc_data.topics import topics

    # Topics repeat one another, and a repeated line must not enter both splits.
    lines = dict.fromkeys(
        " ".join(line.split()) for topic in topics.values() for line in topic.splitlines()
    )
    text = np.frombuffer(" ".join(lines).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    length = _CONTEXT_LENGTH + 1
    sequences = text[: len(text) // length * length].reshape(-1, length) - _FIRST_CODE
    examples = {"inputs": sequences[:, :-1], "targets": sequences[:, 1:]}
    splits = split_examples(examples, recipe.train_size, recipe.val_size)
    preprocessing = Preprocessing((_CONTEXT_LENGTH,), "int32")
    return LanguageModeling(Dataset(*splits, _VOCABULARY_SIZE), preprocessing)
