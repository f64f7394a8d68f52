"""Columns that can be read in two ways, and are refused until a setting decides.

A job that began with an older format keeps the reading that it had.
"""

import re
from collections.abc import Mapping

from orchestrator.data.columns import kinds, markers
from orchestrator.data.columns.numerals import TRUTHS
from orchestrator.data.columns.profile import ColumnProfile, Profile
from orchestrator.errors import InputError, some

_DWARFING = 1e4
_MANY_VALUES = 20
_REGIONS = frozenset({"EMEA", "APAC", "APJ", "LATAM", "ANZ", "MENA", "ASIA", "EUROPE"})


def check_numbers(columns: Mapping[str, ColumnProfile]) -> list[str]:
    """Refuse likely markers among numbers. The notes tell of odd values that are used."""
    undecided = {name: column for name, column in columns.items() if _is_undecided(column)}
    found = {name: values for name, c in undecided.items() if (values := c.markers.likely())}
    if found:
        name = next(iter(found))
        others = list(found)[1:]
        also = f" There are such values in {some(map(repr, others), 5)} too." if others else ""
        every = sorted({value for values in found.values() for value in values})
        described = columns[name].markers.describe(found[name][0])
        raise InputError(f"In column {name!r}, {described}{also} {_decide(every)}")
    for name, column in undecided.items():
        if count := column.magnitudes.isolated:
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
        if values := [value for value in column.markers.likely() if value <= -99]:
            described = column.markers.describe(values[0])
            raise InputError(f"In the target {name!r}, {described} {_decide(values)}")
    elif _may_be_a_class(column, whole):
        raise InputError(
            f"The target {name!r} reads NA in {column.cells['NA']:,} row(s), which may be a class "
            'or a missing label. If it is a class, set data.missing to [""]. If those rows are to '
            "be left out, set data.missing to [NA]."
        )


def check_mixture(name: str, column: ColumnProfile, other_fix: str) -> None:
    """Refuse measurements that their units, or a word for a gap, would turn into categories."""
    cells = column.cells
    if column.format < 3 or kinds.kind_of(column) != "text" or kinds.has_id_name(name):
        return
    many = column.value_counts is None or len(column.value_counts.values) > _MANY_VALUES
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
    """R writes `NA` for a missing label, but it is also Namibia, and North America."""
    count = column.cells["NA"]
    if not count:
        return False
    labels = [label for label in column.texts or () if label.lower() not in TRUTHS]
    codes = [label for label in labels if re.fullmatch("[A-Z]{2}", label)]
    if 2 * len(codes) >= len(labels) > 0 or _REGIONS & {label.upper() for label in labels}:
        return True
    if any(other.cells["NA"] and other.cells["number"] for other in whole.columns.values()):
        return False  # So the file's writer uses it for a gap.
    has_other_gaps = column.cells["present"] + count < whole.rows
    return has_other_gaps or count >= 0.15 * whole.rows > 1


def _odd_values(name: str, column: ColumnProfile) -> list[str]:
    if values := column.markers.possible():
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
