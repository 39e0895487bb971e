"""`ouidecay predict`."""

from __future__ import annotations

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ouidecay_jax.experiments.config import Recipe
from ouidecay_jax.experiments.errors import InputError
from ouidecay_jax.experiments.files import write_atomically

_HEADER = b"path,class,probability\n"
_FORMULA_START = re.compile(r"[=+\-@\t\r]")


@dataclass(frozen=True)
class Predict:
    """Classify images with a trained run, and write path, class and probability as CSV."""

    run_directory: Annotated[Positional[Path], arg(metavar="RUN_DIRECTORY")]
    paths: Annotated[Positional[tuple[Path, ...]], arg(metavar="PATH ...")]
    """Image files, or directories to search for them."""
    out: Path | None = None
    """The CSV file. None: standard output."""
    checkpoint: Literal["best", "last"] = "best"
    data: str | None = None
    """For a run of format 1: its training data, if that has moved."""
    pixel_range: tuple[float, float] | None = None
    """Black and white in images of more than 8 bits. None: the run's."""

    @staticmethod
    def run(plans: Sequence[Predict], arguments: Sequence[str]) -> None:
        [options] = plans
        options._check_flags()
        from ouidecay_jax.experiments.data.file_tree import list_images
        from ouidecay_jax.experiments.inference import load_run

        paths = [image for path in options.paths for image in list_images(path)]
        run = load_run(options.run_directory, checkpoint=options.checkpoint, data=options.data)
        if options.pixel_range:
            preprocessing = replace(run.preprocessing, pixel_range=options.pixel_range)
            run = replace(run, preprocessing=preprocessing)
        probabilities = run.classify_images(paths)
        names = [run.class_names[index] for index in probabilities.argmax(1)]
        table = format_csv(zip(paths, names, probabilities.max(1).tolist(), strict=True))
        if options.out:
            write_atomically(options.out, table)
        else:
            sys.stdout.buffer.write(table)
        print(f"Classified {len(paths)} images with epoch {run.metrics['epoch']}.", file=sys.stderr)

    def _check_flags(self) -> None:
        Recipe(pixel_range=self.pixel_range)  # It validates the range.
        if not self.paths:
            raise InputError("Give one or more images or directories after the run's directory.")
        if self.out and self.out.exists():
            with self.out.open("rb") as file:
                if file.readline(len(_HEADER)) not in (_HEADER, b""):
                    raise InputError(f"--out {self.out} exists and does not hold predictions.")


def format_csv(rows: Iterable[tuple[Path, str, float]]) -> bytes:
    """Quotes all text, and keeps a spreadsheet from evaluating it as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for path, name, probability in rows:
        path_cell = f"./{path}" if _FORMULA_START.match(str(path)) else str(path)
        is_formula = _FORMULA_START.match(name) and not re.fullmatch(r"[+-]\d+(\.\d+)?", name)
        writer.writerow([path_cell, f"'{name}" if is_formula else name, round(probability, 6)])
    return _HEADER + text.getvalue().encode(errors="surrogateescape")
