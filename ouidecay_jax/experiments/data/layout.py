"""Tells the splits of an image directory from its classes."""

import itertools
import logging
import re

from ouidecay_jax.experiments.data.file_tree import Directory
from ouidecay_jax.experiments.errors import InputError

EXPECTED_LAYOUT = "Expected DATA/CLASS/IMAGE, or DATA/train/CLASS/IMAGE beside val or test."
_CLASSES_HINT = "If its subdirectories are the classes, pass --layout classes."

_TRAINING_WORDS = ("train", "training")
# In order of preference.
_VALIDATION_WORDS = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "testing")
_UNLABELED_WORDS = ("pred", "predict", "prediction", "unlabeled", "unlabelled", "inference")

_logger = logging.getLogger(__name__)


def find_splits(root: Directory) -> tuple[Directory, Directory | None]:
    """The directories that hold the training classes and, if there is one, the validation classes.

    A split needs both the name of one and class directories inside.
    """
    children = _list_with_images(root)
    if len(children) == 1 and not root.own_images:  # An archive's wrapper directory.
        inner = _list_with_images(children[0])
        if children[0].name == root.name or _match_names(inner, _TRAINING_WORDS):
            return find_splits(children[0])
    candidates = [each for each in _match_names(children, _TRAINING_WORDS) if _holds_classes(each)]
    if not candidates:
        _check_children_are_classes(root, children)
        return root, None
    candidates = [each for each in candidates if each.name.lower() in _TRAINING_WORDS] or candidates
    if len(candidates) > 1:
        raise InputError(
            f"Both {candidates[0].path} and {candidates[1].path} look like the training split of "
            f"{root.path}. {_CLASSES_HINT}"
        )
    siblings = [each for each in children if each is not candidates[0]]
    training = _unwrap_split(candidates[0])
    return training, _find_validation(root, training, siblings)


def _find_validation(
    root: Directory, training: Directory, siblings: list[Directory]
) -> Directory | None:
    candidates = _match_names(siblings, _VALIDATION_WORDS)
    known = {each.path for each in candidates + _match_names(siblings, _UNLABELED_WORDS)}
    others = [each for each in siblings if each.path not in known]
    if others and not candidates:
        raise InputError(
            f"{root.path} is ambiguous: {training.path} looks like a split, and {others[0].path} "
            f"does not. Rename that to val, or pass --data {training.path}. {_CLASSES_HINT}"
        )
    for other in others:
        _logger.warning(
            "Ignored %s: it is neither the training nor a validation split.", other.path
        )
    class_names = {each.name for each in training.subdirectories}
    for candidate in candidates:
        if classes := _list_with_images(candidate):
            return candidate if classes[0].name in class_names else _unwrap_split(candidate)
        _logger.warning("%s has no class directories, so it cannot validate.", candidate.path)
    return None


def _check_children_are_classes(root: Directory, children: list[Directory]) -> None:
    validation = _match_names(children, _VALIDATION_WORDS)
    training = _match_names(children, _TRAINING_WORDS)
    if (
        training
        and validation
        and len(children)
        <= len(training) + len(validation) + (len(_match_names(children, _UNLABELED_WORDS)))
    ):
        raise InputError(
            f"{training[0].path} looks like a split of {root.path}, but needs two class "
            f"directories. {EXPECTED_LAYOUT} {_CLASSES_HINT}"
        )
    for candidate in validation:
        if candidate.name.lower() in _VALIDATION_WORDS and _holds_classes(candidate):
            raise InputError(
                f"{root.path} has the split {candidate.name}, but no train beside it. "
                f"{EXPECTED_LAYOUT} {_CLASSES_HINT}"
            )
    nested = [
        (child, {each.name for each in _list_with_images(_unwrap_split(child))})
        for child in children
        if _holds_classes(child)
    ]
    for (first, first_names), (second, second_names) in itertools.combinations(nested, 2):
        if len(shared := sorted(first_names & second_names)) > 1:
            raise InputError(
                f"{root.path} is ambiguous: {first.name!r} and {second.name!r} both hold "
                f"{shared[0]!r} and {shared[1]!r}. If they are splits, rename them to train and "
                f"val. {_CLASSES_HINT}"
            )


def _list_with_images(directory: Directory) -> list[Directory]:
    return [each for each in directory.subdirectories if each.has_images]


def _holds_classes(directory: Directory) -> bool:
    return len(_list_with_images(_unwrap_split(directory))) > 1


def _unwrap_split(directory: Directory) -> Directory:
    """Descends through a wrapper, as in seg_train/seg_train/CLASS."""
    children = _list_with_images(directory)
    if len(children) == 1 and not directory.own_images and _list_with_images(children[0]):
        return _unwrap_split(children[0])
    return directory


def _match_names(directories: list[Directory], words: tuple[str, ...]) -> list[Directory]:
    """Those with one of `words` in their name: whole names first, then in the order of `words`."""

    def split_words(name: str) -> list[str]:
        parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
        return [re.sub(r"(data)?(set)?$", "", part.lower()) for part in parts]

    matches = {
        each.path: each for word in words for each in directories if word in split_words(each.name)
    }
    return sorted(matches.values(), key=lambda each: each.name.lower() not in words)
