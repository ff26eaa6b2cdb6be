"""Console output. User text is never parsed as markup, and output to a pipe is plain text."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

LOG_INTERVAL = 30  # seconds between progress lines when stdout is not a terminal
_SLOW_THRESHOLD = 3  # seconds
console = Console(markup=False, highlight=False, emoji=False)


def print_line(text: str = "") -> None:
    console.print(text, soft_wrap=True)


def create_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str = "right") -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index and align == "right" else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def print_table(table: Table) -> None:
    table_console = console if console.is_terminal else Console(markup=False, highlight=False, emoji=False, width=200)
    table_console.line()
    table_console.print(table)
    table_console.line()


@contextmanager
def print_status_if_slow(text: str) -> Iterator[None]:
    """Print `text` if the context is still open after `_SLOW_THRESHOLD` seconds."""
    timer = threading.Timer(_SLOW_THRESHOLD, print_line, [f"{text} ..."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def show_progress_bar(text: str) -> Iterator[Callable[[int, int], None]]:
    if console.is_terminal:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True) as bar:
            task = bar.add_task(text, visible=False)
            yield lambda completed, total: bar.update(task, completed=completed, total=total, visible=True)
        return
    last_print_time = -float(LOG_INTERVAL)

    def print_progress(completed: int, total: int) -> None:
        nonlocal last_print_time
        if completed == total or time.monotonic() - last_print_time >= LOG_INTERVAL:
            last_print_time = time.monotonic()
            print_line(f"{text}: {completed} of {total}")

    yield print_progress
