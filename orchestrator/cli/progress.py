"""A bar of the rows done, on stderr."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn


class _AboveTheBar(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        self._console.out(record.getMessage(), style=style, highlight=False)


@contextlib.contextmanager
def row_bar(doing: str, estimate: int | None) -> Iterator[Callable[[int], None]]:
    """Yields the function to tell the rows done. Only a terminal gets the bar."""
    console = Console(file=sys.stderr)
    bar = Progress(
        doing,
        BarColumn(),
        TaskProgressColumn(),
        "{task.completed:,.0f} rows",
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task(doing, total=estimate)
    with _messages(console), bar:
        # The estimate may be low, and the bar must not look finished before it is.
        yield lambda rows: bar.update(
            task, completed=rows, total=estimate and max(estimate, rows + 1)
        )


@contextlib.contextmanager
def _messages(console: Console) -> Iterator[None]:
    logger, handler = logging.getLogger("orchestrator.inference"), _AboveTheBar(console)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
