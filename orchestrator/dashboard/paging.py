"""Sorting a table by one of its columns, and cutting it into pages."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from orchestrator.runs.leaderboard import Cell

T = TypeVar("T")


@dataclass(frozen=True)
class Order:
    """What the address asks for."""

    column: str
    descending: bool
    page: int


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T]
    order: Order
    number: int
    count: int
    """How many pages there are."""
    first: int
    """The number of the page's first row, counted from 1."""
    total: int
    """How many rows all pages have."""


def page_of(rows: Sequence[T], cell_of: Callable[[T], Cell], order: Order, size: int) -> Page[T]:
    """Sort numbers before texts, and empty cells last in either direction."""
    numbers: list[tuple[Any, T]] = []
    texts: list[tuple[Any, T]] = []
    empty: list[T] = []
    for row in rows:
        cell = cell_of(row)
        if cell.number is not None:
            numbers.append((cell.number, row))
        elif cell.text:
            texts.append((_natural(cell.text), row))
        else:
            empty.append(row)
    for group in (numbers, texts):
        group.sort(key=lambda pair: pair[0], reverse=order.descending)
    ordered = [row for _, row in numbers + texts] + empty

    count = max(1, math.ceil(len(rows) / size))
    number = min(max(order.page, 1), count)
    start = (number - 1) * size
    return Page(ordered[start : start + size], order, number, count, start + 1, len(rows))


def _natural(text: str) -> str:
    """Return a key by which run-9 comes before run-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text.casefold())
