"""What a column is, judged from all of its cells."""

import re
from typing import Literal

from orchestrator.data.columns.dates import doubtful_order
from orchestrator.data.columns.numerals import TRUTHS, is_currency
from orchestrator.data.columns.profile import ColumnProfile
from orchestrator.data.io.cells import NO_NUMBER

Kind = Literal["empty", "number", "boolean", "date", "list", "text", "opaque"]

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|idx|key|#|n[or]\.?|row[\W_]?(id|n[or]|num(ber)?)?"
    r"|unnamed: 0|column 1)|.*[a-z](Id|ID)"
)
_DATE_NAME = re.compile(
    r"(?i:(^|[\W_])(date|datetime|datum|timestamp|dob)($|[\W_])|^(day|when|birthday|signup)$"
    r"|^(born|joined|created|updated|hired)([\W_]?(at|on))?$)|[a-z]Date$"
)
_FEW = 20


def kind_of(column: ColumnProfile) -> Kind:
    cells = column.cells
    if cells["opaque"]:
        return "opaque"
    if not cells["word"]:
        if not cells["number"]:
            return "text" if cells["present"] else "empty"
        return "number" if unit_of(column) is not None else "text"
    if cells["list"] == cells["word"] and not cells["number"]:
        return "list"
    if cells["date"] == cells["word"] and not cells["number"]:
        return "date"
    words = {text.lower() for text in column.texts or ()} - NO_NUMBER
    is_boolean = not cells["number"] and bool(words) and words <= TRUTHS.keys()
    # A third answer, such as unknown, is a category.
    return "boolean" if is_boolean and cells["word"] == cells["present"] else "text"


def unit_of(column: ColumnProfile) -> str | None:
    """Return the one unit of all the numbers: "" if they have none, and None if they differ."""
    if len(column.units) != 1:
        return None if column.units else ""
    [(unit, count)] = column.units.items()
    return unit if count == column.cells["number"] or is_currency(unit) else None


def by_number(column: ColumnProfile) -> bool:
    """Whether categories and classes are told apart by their value, not by their spelling."""
    return kind_of(column) == "number" and not column.cells["code"] and not column.units


def date_order(column: ColumnProfile) -> str | None:
    orders = [order for order in ("dmy", "mdy") if column.cells[order]]
    if len(orders) == 1:
        return orders[0]
    if column.cells["either order"]:
        raise doubtful_order(column.examples["either order"])
    return None


def has_id_name(name: str) -> bool:
    return _ID_NAME.fullmatch(name) is not None


def has_date_name(name: str) -> bool:
    return _DATE_NAME.search(name) is not None


def is_numeric_id(name: str, column: ColumnProfile) -> bool:
    """Whether these are IDs. Only a name tells them from measurements that never repeat."""
    counts_up = column.numbers.high - column.numbers.low < 2 * column.cells["number"]
    if not column.whole or not (has_id_name(name) or (counts_up and name.lower().endswith("id"))):
        return False
    counts = column.value_counts
    return counts is None or len(counts.values) > 0.9 * column.cells["number"] > 1


def is_day_number(name: str, column: ColumnProfile) -> bool:
    """Whether these are the days since 1900 that a spreadsheet keeps behind its dates."""
    return bool(has_date_name(name) and 20_000 < column.numbers.low <= column.numbers.high < 60_000)


def is_free_text(column: ColumnProfile) -> bool:
    """Whether too many values occur once for a model to learn anything from them."""
    counts = column.counts(numeric=False)
    if counts is None:
        return True
    distinct, total = len(counts), counts.total()
    return (distinct > _FEW and 2 * distinct > total) or distinct == total >= _FEW // 2


def has_many_numbers(column: ColumnProfile) -> bool:
    return column.value_counts is None or len(column.value_counts.values) > _FEW
