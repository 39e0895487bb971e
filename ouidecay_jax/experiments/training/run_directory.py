"""The files of a run's directory."""

import csv
import io
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.files import write_atomically
from ouidecay_jax.experiments.training.history import COLUMNS, Row
from ouidecay_jax.experiments.training.record import RunRecord

_FILENAMES = ("run.json", "history.jsonl", "metrics.csv", ".lock")


class RunDirectory:
    """Of a run's processes, only the one with `is_writer` changes it."""

    def __init__(self, path: Path, is_writer: bool = False) -> None:
        self.path, self._is_writer = path.absolute(), is_writer
        self.checkpoint_path = self.path / "checkpoints"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Creates and holds the directory. A new one is removed if its first epoch fails."""
        if not self._is_writer:
            yield
            return
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        is_new = self.read_record() is None
        if is_new and any(not path.name.startswith(".") for path in self.path.iterdir()):
            raise InputError(f"{self.path} is not empty and has no run.json. Choose another --out.")
        try:
            with filelock.FileLock(self.path / ".lock", blocking=False):
                is_new = self.read_record() is None
                yield
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.path}.") from None
        except Exception:
            if is_new and not self._has_rows():
                self._remove(created)
            raise

    def _has_rows(self) -> bool:
        path = self.path / "history.jsonl"
        return path.exists() and "\n" in path.read_text()

    def _remove(self, created: list[Path]) -> None:
        shutil.rmtree(self.checkpoint_path, ignore_errors=True)
        for name in _FILENAMES:
            (self.path / name).unlink(missing_ok=True)
        for path in created:
            if not any(path.iterdir()):
                path.rmdir()

    def read_record(self) -> RunRecord | None:
        path = self.path / "run.json"
        return RunRecord.read(path) if path.exists() else None

    def write_record(self, record: RunRecord) -> None:
        self._replace_file("run.json", record.serialize())

    @property
    def is_finished(self) -> bool:
        return (self.path / "finished").exists()

    def mark_finished(self) -> None:
        self._replace_file("finished", "")

    def read_history(self, epochs: int | None = None) -> list[Row]:
        """The rows of the first `epochs` epochs, or all rows."""
        if epochs == 0:
            return []
        lines = (self.path / "history.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines[:epochs]]

    def write_history(self, rows: list[Row]) -> None:
        for name, text in _serialize_rows(rows, with_header=True).items():
            self._replace_file(name, text)

    def append_row(self, row: Row) -> None:
        if self._is_writer:
            for name, text in _serialize_rows([row], with_header=False).items():
                with (self.path / name).open("a") as file:
                    file.write(text)

    def _replace_file(self, name: str, text: str) -> None:
        if self._is_writer:
            write_atomically(self.path / name, text.encode())


def _serialize_rows(rows: list[Row], with_header: bool) -> dict[str, str]:
    table = io.StringIO()
    writer = csv.DictWriter(table, COLUMNS, extrasaction="ignore", lineterminator="\n")
    if with_header:
        writer.writeheader()
    writer.writerows(rows)
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    return {"history.jsonl": lines, "metrics.csv": table.getvalue()}
