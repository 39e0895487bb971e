"""Lists the images below a directory."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ouidecay_jax.experiments.data.image_files import IMAGE_SUFFIXES
from ouidecay_jax.experiments.errors import InputError

MAX_DEPTH = 32
MAX_VISITS = 8
_IGNORED_FILENAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}

_logger = logging.getLogger(__name__)


@dataclass
class Directory:
    """A directory's entries, sorted by name. `real_path` has its symbolic links resolved."""

    path: Path
    real_path: Path
    entries: list["Path | Directory"] = field(default_factory=list)

    @property
    def name(self) -> str:
        return _normalize_name(self.path.name)

    @property
    def subdirectories(self) -> list["Directory"]:
        return [entry for entry in self.entries if isinstance(entry, Directory)]

    @property
    def own_images(self) -> list[Path]:
        return [entry for entry in self.entries if isinstance(entry, Path) and is_image(entry)]

    @property
    def has_images(self) -> bool:
        return any(is_image(file) for _, file in self.walk_files())

    def walk_files(self, visited: set[Path] | None = None) -> Iterator[tuple["Directory", Path]]:
        """Each file below, with its parent. A directory that is linked twice is listed once."""
        visited = set() if visited is None else visited
        if self.real_path not in visited:
            visited.add(self.real_path)
            for entry in self.entries:
                if isinstance(entry, Directory):
                    yield from entry.walk_files(visited)
                else:
                    yield self, entry


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def scan_directory(root: Path) -> Directory:
    """Follows symbolic links, except cycles. It omits hidden files and the output of runs."""
    visit_counts: dict[Path, int] = {}

    def scan(path: Path, real_path: Path, ancestors: tuple[Path, ...]) -> Directory:
        if len(ancestors) > MAX_DEPTH:
            top = root / path.relative_to(root).parts[0]
            raise InputError(f"{top} nests directories past the limit of {MAX_DEPTH} levels.")
        # Links that branch and rejoin would multiply the work at each level.
        visit_counts[real_path] = visit_counts.get(real_path, 0) + 1
        if visit_counts[real_path] > MAX_VISITS:
            raise InputError(f"Symbolic links reach {real_path} more than {MAX_VISITS} times.")
        directory, ancestors = Directory(path, real_path), (*ancestors, real_path)
        for entry in _list_entries(path):
            child = path / entry.name
            if not _is_directory(entry):
                directory.entries.append(child)
                continue
            target = child.resolve() if entry.is_symlink() else real_path / entry.name
            if any(ancestor.is_relative_to(target) for ancestor in ancestors):
                _logger.warning("Ignored %s: it links to a directory that contains it.", child)
            elif not _is_run_output(child):
                directory.entries.append(scan(child, target, ancestors))
        return directory

    return scan(root, root.resolve(), ())


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [
            entry
            for entry in entries
            if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED_FILENAMES
        ]
    return sorted(visible, key=lambda entry: _normalize_name(entry.name))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """`entry.is_dir` raises on a link to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _normalize_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _is_run_output(directory: Path) -> bool:
    """Runs save plots, which would become a class if `--out` lies inside `--data`."""
    with os.scandir(directory) as entries:
        candidates = [directory, *(Path(entry) for entry in entries if _is_directory(entry))]
    return any(
        (path / "run.json").exists() and (path / "history.jsonl").exists() for path in candidates
    )


def list_images(path: Path) -> list[Path]:
    """`path` itself if it is a file, and otherwise the images below it."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{path} is neither a file nor a directory.")
    files = [file for _, file in scan_directory(path).walk_files()]
    warn_of_ignored_files([file for file in files if not is_image(file)])
    if images := list(filter(is_image, files)):
        return images
    raise InputError(f"{path} holds no images.")


def warn_of_ignored_files(files: list[Path]) -> None:
    if files:
        _logger.warning(
            "Ignored %d files of no known image type, such as %s.", len(files), files[0]
        )
