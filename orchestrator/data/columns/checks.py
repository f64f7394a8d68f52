"""Refusing columns that can be read in two ways, until a setting decides.

A job that began with an older format keeps the reading that it had.
"""

import re
from collections.abc import Mapping

from orchestrator.data.columns import kinds, markers
from orchestrator.data.columns.numerals import TRUTHS, doubtful_decimal
from orchestrator.data.columns.profile import ColumnProfile, Profile
from orchestrator.errors import InputError, some

_DWARFING = 1e4
_REGIONS = frozenset({"EMEA", "APAC", "APJ", "LATAM", "ANZ", "MENA", "ASIA", "EUROPE"})


def check_numbers(columns: Mapping[str, ColumnProfile]) -> list[str]:
    """Refuse likely markers of missing values. Return notes on odd values that are used."""
    undecided = {name: column for name, column in columns.items() if _is_undecided(column)}
    found = {}
    for name, column in undecided.items():
        likely = column.markers.likely()
        if likely:
            found[name] = likely
    if found:
        name, *others = found
        also = f" There are such values in {some(map(repr, others), 5)} too." if others else ""
        every = sorted({value for values in found.values() for value in values})
        described = columns[name].markers.describe(found[name][0])
        raise InputError(f"In column {name!r}, {described}{also} {_decide(every)}")
    for name, column in undecided.items():
        count = column.magnitudes.isolated
        if count:
            raise InputError(
                f"In column {name!r}, {count:,} value(s) as large as {_largest(column):g} are over "
                "a million times all others, which scaling would make alike. Correct them, or "
                "list them in data.missing. If they are real, set data.missing to [NA]."
            )
    return [note for name, column in columns.items() for note in _odd_values(name, column)]


def check_labels(name: str, whole: Profile) -> None:
    """Refuse a target's classes if a marker may be among them, or if `NA` may be one."""
    column = whole.columns[name]
    if not _is_undecided(column):
        return
    if kinds.kind_of(column) == "number":
        values = [value for value in column.markers.likely() if value <= -99]
        if values:
            described = column.markers.describe(values[0])
            raise InputError(f"In the target {name!r}, {described} {_decide(values)}")
    elif _may_be_a_class(column, whole):
        raise InputError(
            f"The target {name!r} reads NA in {column.cells['NA']:,} row(s), which may be a class "
            'or a missing label. If it is a class, set data.missing to [""]. If those rows are to '
            "be left out, set data.missing to [NA]."
        )


def check_marks(column: ColumnProfile) -> None:
    """Refuse a number such as 1,234 whose decimal mark is unknown."""
    if column.cells["either mark"]:
        raise doubtful_decimal(column.examples["either mark"])


def check_strays(name: str, column: ColumnProfile, other_fix: str) -> None:
    """Refuse a column of measurements or dates that a few stray cells would turn into text."""
    cells = column.cells
    if cells["date"] > cells["present"] / 2:
        where = column.examples.get("no date", f"Some numbers in column {name!r}: each")
        raise InputError(
            f"{where} is not a date, unlike most of that column. Correct it, list it in "
            f"data.missing, or {other_fix}."
        )
    plain = cells["number"]
    if kinds.unit_of(column) is None:  # The units differ, so the cells that have one are strays.
        plain -= cells["unit"]
    if column.whole:
        is_measured = kinds.has_many_numbers(column) and plain >= 0.9 * cells["present"]
    else:
        is_measured = plain > cells["present"] / 2
    if is_measured and not kinds.has_id_name(name) and not cells["code"]:
        raise InputError(
            f"{stray_of(name, column)} is not a plain number, unlike most of that column. "
            f"Correct it, list it in data.missing, or {other_fix}."
        )


def stray_of(name: str, column: ColumnProfile) -> str:
    """Describe the first cell that is not a plain number, for a message."""
    return column.examples.get("word") or column.examples.get("unit") or f"A cell of {name!r}"


def check_mixture(name: str, column: ColumnProfile, other_fix: str) -> None:
    """Refuse measurements that their units, or a word for a gap, would turn into categories."""
    cells = column.cells
    if column.format < 3 or kinds.kind_of(column) != "text" or kinds.has_id_name(name):
        return
    many = kinds.has_many_numbers(column)
    if cells["code"] or not cells["number"] or len(column.words) > 3:
        return
    if not cells["word"]:
        # Seats such as 12A and 30F have many "units", and are whole.
        if "%" in column.units or (many and (len(column.units) == 1 or not column.whole)):
            units = some(map(repr, column.units), 4)
            if cells["unit"] < cells["number"]:
                units += " and none"
            raise InputError(
                f"{column.examples['unit']} has a unit that other numbers of that column lack; "
                f"it has {units}. Write them all alike, or {other_fix}."
            )
    elif many and kinds.unit_of(column) is not None:
        raise InputError(
            f"{column.examples['word']} is not a number, unlike the other values of that column. "
            f"Correct it, list it in data.missing, or {other_fix}."
        )


def _is_undecided(column: ColumnProfile) -> bool:
    return column.format > 2 and not column.missing_is_given


def _decide(values: list[float]) -> str:
    return (
        f"If it is one, set data.missing to {markers.listed(values)}. If it is a real value, "
        "set data.missing to [NA]."
    )


def _may_be_a_class(column: ColumnProfile, whole: Profile) -> bool:
    """Tell whether `NA` may be a class: it is R's missing value, but also Namibia's code."""
    count = column.cells["NA"]
    if not count:
        return False
    labels = [label for label in column.texts or () if label.lower() not in TRUTHS]
    codes = [label for label in labels if re.fullmatch("[A-Z]{2}", label)]
    are_country_codes = bool(labels) and 2 * len(codes) >= len(labels)
    are_regions = any(label.upper() in _REGIONS for label in labels)
    if are_country_codes or are_regions:
        return True
    if any(other.cells["NA"] and other.cells["number"] for other in whole.columns.values()):
        return False  # So the file's writer uses it for a gap.
    has_other_gaps = column.cells["present"] + count < whole.rows
    return has_other_gaps or count >= 0.15 * whole.rows > 1


def _odd_values(name: str, column: ColumnProfile) -> list[str]:
    values = column.markers.possible()
    if values:
        return [
            f"{name!r}: {column.markers.describe(value)} It is used as a number unless "
            "data.missing lists it."
            for value in values
        ]
    # A z-score is stored as float32, which resolves about 1e-7 of the mean.
    if abs(column.numbers.mean) < _DWARFING * column.magnitudes.typical:
        return []
    return [
        f"{name!r}: values as large as {_largest(column):g} dwarf the others, which scaling makes "
        "nearly alike. Correct them, list them in data.missing, or take the logarithm."
    ]


def _largest(column: ColumnProfile) -> float:
    return float(max(column.numbers.low, column.numbers.high, key=abs))
