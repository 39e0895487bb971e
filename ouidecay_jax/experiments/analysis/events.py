"""Writes a run's history as TensorBoard events."""

from collections.abc import Sequence
from pathlib import Path

from tensorboardX import SummaryWriter

from ouidecay_jax.experiments.training.history import Row


class EventWriter:
    """Starts again from the first epoch, so that a resumed run shows each epoch once."""

    def __init__(self, path: Path) -> None:
        self._path, self._row_count = path, 0
        self._writer: SummaryWriter | None = None

    def write_history(self, history: Sequence[Row]) -> None:
        """Appends the rows that it has not written yet."""
        if self._writer is None:  # Only now is the directory known to hold this run.
            for stale in self._path.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writer = SummaryWriter(str(self._path))
        for row in history[self._row_count :]:
            for tag, value in row.items():
                if tag != "step":
                    self._writer.add_scalar(tag, value, int(row["step"]))
        self._row_count = len(history)
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
