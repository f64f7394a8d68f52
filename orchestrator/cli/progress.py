"""A bar of the rows done, on stderr."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from orchestrator.environment import log_level


@contextlib.contextmanager
def row_bar(doing: str, estimate: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of rows done. Only a terminal gets the bar."""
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

    def show(rows: int) -> None:
        # The estimate may be low, and the bar must not look finished before it is.
        total = max(estimate, rows + 1) if estimate else estimate
        bar.update(task, completed=rows, total=total)

    with bar, _messages():  # In this order, the bar keeps what is logged above itself.
        yield show


@contextlib.contextmanager
def _messages() -> Iterator[None]:
    logger, handler = logging.getLogger("orchestrator.inference"), logging.StreamHandler()
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        with log_level(logger.name, logging.INFO):
            yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
