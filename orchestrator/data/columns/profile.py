"""What is in each column, gathered chunk by chunk before any type is decided."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.dates import DAY, is_date_type, read_dates
from orchestrator.data.columns.keys import as_text, number_key
from orchestrator.data.columns.markers import Magnitudes, Markers
from orchestrator.data.columns.numerals import (
    LARGEST,
    TRUTHS,
    Numerals,
    cell,
    is_number_type,
    read_numerals,
)
from orchestrator.data.columns.statistics import (
    MAX_DISTINCT,
    Moments,
    ValueCounts,
    add_counts,
    add_value_counts,
)
from orchestrator.data.columns.vectors import read_vectors
from orchestrator.data.io import FORMAT, Chunk, arrays

_INTEGER = r"^(0|-?[1-9]\d{0,14})$"
_CODE = r"^(0\d+|\d{16,})$"
"""Matches digits that would not survive being read as a number."""
_LONGEST_CATEGORY = 1000
_MOST_NOTES = 50
_MOST_WORDS = 4


@dataclass
class ColumnProfile:
    """Each kind of cell that a column holds, counted on its own."""

    cells: Counter[str] = field(default_factory=Counter)
    """Counts the cells under each of these keys that applies to them.

    present         has a value
    NA              is missing, and reads `NA`
    number          is a number, which may also be `infinite`, have a `unit`, or be a `code` (007)
    either mark     is a number such as 1,234 whose decimal mark is unknown
    word            is neither a number nor a gap
    date            is a date, which may be valid as `dmy` or `mdy` only, or have a `clock` time
    either order    is a different date day first and month first
    no date         is a word that is no date
    list            is a list of numbers
    opaque          is of a type that cannot be read
    """
    examples: dict[str, str] = field(default_factory=dict)
    """Messages quote the first `word`, `unit`, `no date`, `either mark` and `either order`."""
    numbers: Moments = field(default_factory=Moments)
    magnitudes: Magnitudes = field(default_factory=Magnitudes)
    markers: Markers = field(default_factory=Markers)
    whole: bool = True
    """Whether all the numbers are integers."""
    value_counts: ValueCounts | None = field(default_factory=ValueCounts)
    """Counts each distinct number. It becomes None once there are too many, as do the next two."""
    texts: Counter[str] | None = field(default_factory=Counter)
    """Counts each spelling, in the chunks that `stored` does not cover."""
    stored: ValueCounts | None = field(default_factory=ValueCounts)
    """Counts the numbers whose value tells their spelling: typed ones, and plain integers."""
    units: Counter[str] = field(default_factory=Counter)
    dates: dict[str, Moments] = field(default_factory=dict)
    """The moments of the dates, when they are read in each order."""
    lengths: frozenset[int] = frozenset()
    """The least and the greatest length of the lists."""
    lists: Moments = field(default_factory=Moments)
    words: frozenset[str] = frozenset()
    """The first few spellings of the cells that are no number."""
    format: int = FORMAT
    missing_is_given: bool = False
    """Whether `data.missing` has decided which values are missing."""

    @classmethod
    def of(cls, chunk: Chunk, name: str) -> "ColumnProfile":
        column, style = chunk.table[name], chunk.style
        profile = cls(format=style.format, missing_is_given=style.missing_numbers is not None)
        profile.cells["NA"] = chunk.spelled_na.get(name, 0)
        profile.cells["present"] = len(column) - column.null_count
        if is_date_type(column.type):
            profile._add_dates(chunk, name)
        if is_date_type(column.type) or pa.types.is_boolean(column.type):
            profile._add_texts(as_text(chunk, name))
            profile.cells["word"] = profile.cells["present"]
        elif is_number_type(column.type):
            profile._add_numbers(read_numerals(chunk, name).values)
            profile.cells["present"] = profile.cells["number"]
            profile.stored = profile.value_counts
        elif arrays.is_text(column):
            profile._add_written(chunk, name, read_numerals(chunk, name))
        elif not profile._add_lists(chunk, name):
            profile.cells["opaque"] = profile.cells["word"] = profile.cells["present"]
        return profile

    def merge(self, other: "ColumnProfile") -> "ColumnProfile":
        whole = self.whole and other.whole
        lengths = self.lengths | other.lengths
        dates = {
            order: self.dates.get(order, Moments()).merge(other.dates.get(order, Moments()))
            for order in self.dates | other.dates
        }
        return ColumnProfile(
            cells=self.cells + other.cells,
            examples=other.examples | self.examples,
            numbers=self.numbers.merge(other.numbers),
            magnitudes=self.magnitudes.merge(other.magnitudes),
            markers=self.markers.merge(other.markers),
            whole=whole,
            value_counts=add_value_counts(self.value_counts, other.value_counts, whole),
            texts=add_counts(self.texts, other.texts),
            stored=add_value_counts(self.stored, other.stored, whole),
            units=Counter(dict((self.units + other.units).most_common(20))),
            dates=dates,
            lengths=frozenset({min(lengths), max(lengths)} if lengths else ()),
            lists=self.lists.merge(other.lists) if len(lengths) == 1 else Moments(),
            words=frozenset(sorted(self.words | other.words)[:_MOST_WORDS]),
            format=min(self.format, other.format),
            missing_is_given=self.missing_is_given or other.missing_is_given,
        )

    def counts(self, numeric: bool) -> Counter[str] | None:
        """Count each value, by its number or else as it is written. None means too many."""
        value_counts = self.value_counts if numeric else self.stored
        if value_counts is None:
            return None
        counts: Counter[str] = Counter()
        for value, count in zip(value_counts.values.tolist(), value_counts.counts, strict=True):
            counts[number_key(value)] += int(count)
        return counts if numeric else add_counts(counts, self.texts)

    def truths(self) -> Moments:
        """Return the moments of a column of booleans, taken as 0 and 1."""
        moments = Moments()
        for text, count in (self.texts or {}).items():
            value = TRUTHS[text.lower()]
            moments = moments.merge(Moments(count, value, 0.0, value, value))
        return moments

    def _add_numbers(self, values: arrays.Floats) -> None:
        self.numbers = Moments.of(values)
        self.cells["number"] = len(values)
        if self.numbers.count < len(values):
            self.cells["number"] = int((~np.isnan(values)).sum())
            self.cells["infinite"] = self.cells["number"] - int(self.numbers.count)
            values = values[np.abs(values) <= LARGEST]
        self.magnitudes = Magnitudes.of(values)
        self.markers = Markers.of(values, float(self.numbers.low), float(self.numbers.high))
        # The first few values settle it for most columns of fractions.
        self.whole = _are_whole(values[:32]) and _are_whole(values)
        self.value_counts = ValueCounts.of(values, self.whole)

    def _add_texts(self, column: pa.Array) -> None:
        spellings, places = arrays.distinct(column)
        longest = pc.max(pc.binary_length(spellings)).as_py() or 0
        if len(spellings) > MAX_DISTINCT or longest > _LONGEST_CATEGORY:
            self.texts = None
            return
        counts = np.bincount(places, minlength=len(spellings))[: len(spellings)]
        self.texts = Counter(dict(zip(spellings.to_pylist(), counts.tolist(), strict=True)))

    def _add_written(self, chunk: Chunk, name: str, numerals: Numerals) -> None:
        column = arrays.whole(chunk.table[name])
        self._add_numbers(numerals.values)
        has_words = numerals.other.any()
        if self.whole and not has_words and _are_plain_integers(column):
            self.stored = self.value_counts  # Their numbers say how they are written.
        elif self.value_counts is None and not self.whole and not has_words:
            self.texts = None  # Measurements, which will never be categories.
        else:
            self._add_texts(column)
            if self.whole and not numerals.other.all():
                self.cells["code"] = int(arrays.matches(column, _CODE).sum())
        self._count(chunk, name, "word", numerals.other)
        if self.cells["word"]:
            words = column.filter(arrays.to_arrow(numerals.other)).slice(0, 1000)
            self.words = frozenset(pc.unique(words).slice(0, _MOST_WORDS).to_pylist())
        self._count(chunk, name, "either mark", numerals.doubtful)
        for unit, cells in numerals.units.items():
            self.units[unit] = int(cells.sum())
            self._count(chunk, name, "unit", cells)
        if self.cells["word"] and not self._add_lists(chunk, name):
            self._add_dates(chunk, name)

    def _add_dates(self, chunk: Chunk, name: str) -> None:
        dates = read_dates(chunk, name)
        day_first = ~np.isnan(dates.seconds["dmy"])
        month_first = ~np.isnan(dates.seconds["mdy"])
        self._count(chunk, name, "no date", dates.other)
        if not (day_first | month_first).any():
            return
        self.cells["date"] = int((day_first | month_first).sum())
        self.cells["dmy"] = int((day_first & ~month_first).sum())
        self.cells["mdy"] = int((month_first & ~day_first).sum())
        if name in chunk.style.date_orders:
            self.cells[chunk.style.date_orders[name]] += 1
        self.cells["clock"] = int((dates.in_either_order % DAY > 0).sum())
        self._count(chunk, name, "either order", dates.doubtful)
        self.dates = {order: Moments.of(seconds) for order, seconds in dates.seconds.items()}

    def _add_lists(self, chunk: Chunk, name: str) -> bool:
        """Count the cells as lists of numbers, and return False if they are not such lists."""
        found = read_vectors(chunk, name)
        if found is None:
            return False
        values, lengths = found
        lengths = lengths[lengths > 0]
        self.cells["list"] = self.cells["word"] = len(lengths)
        if len(lengths):
            self.lengths = frozenset({int(lengths.min()), int(lengths.max())})
        if len(self.lengths) == 1:
            self.lists = Moments.of(values.reshape(len(lengths), -1))
        self.texts = None
        return True

    def _count(self, chunk: Chunk, name: str, kind: str, cells: arrays.Mask) -> None:
        if cells.any():
            self.cells[kind] += int(cells.sum())
            self.examples.setdefault(kind, cell(chunk, name, cells))


def _are_whole(values: arrays.Floats) -> bool:
    return np.array_equal(values, np.rint(values))


def _are_plain_integers(column: pa.Array) -> bool:
    return bool(arrays.matches(pc.unique(column).drop_null(), _INTEGER).all())


@dataclass(frozen=True)
class Profile:
    """The profiles of all of a table's columns. `Profile()` describes no rows."""

    rows: int = 0
    columns: dict[str, ColumnProfile] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    skipped: int = 0

    @classmethod
    def of(cls, chunk: Chunk) -> "Profile":
        columns = {name: ColumnProfile.of(chunk, name) for name in chunk.table.column_names}
        return cls(len(chunk), columns, chunk.notes, chunk.skipped)

    def merge(self, other: "Profile") -> "Profile":
        """Return the profile of these rows followed by those of `other`."""
        columns = dict(self.columns)
        for name, column in other.columns.items():
            columns[name] = columns[name].merge(column) if name in columns else column
        notes = tuple(dict.fromkeys(self.notes + other.notes))[:_MOST_NOTES]
        return Profile(self.rows + other.rows, columns, notes, self.skipped + other.skipped)

    @property
    def all_notes(self) -> list[str]:
        """The notes, followed by a total if there were too many to keep."""
        notes = list(self.notes)
        if len(notes) == _MOST_NOTES and self.skipped:
            notes.append(f"In all, {self.skipped:,} row(s) that hold no data were skipped.")
        return notes
