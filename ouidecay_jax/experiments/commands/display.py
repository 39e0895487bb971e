"""What the commands print. Nothing is read as markup, so that paths and names stay as they are."""

from collections.abc import Mapping, Sequence

import jax
from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table


def create_console(stderr: bool = False) -> Console:
    """Of several processes, only the first prints."""
    quiet = jax.process_index() > 0
    return Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet
    )


def create_progress(console: Console) -> Progress:
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """As Markdown, at its natural width, and without the columns that no row fills."""
    columns = [name for name in rows[0] if any(row.get(name) for row in rows)]
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(row.get(name, "") for name in columns))
    console = create_console()
    console.width = 1000
    console.print(table)


def update_bar(progress: Progress, bar: TaskID, completed: int, total: int) -> None:
    progress.update(bar, completed=completed, total=total)
