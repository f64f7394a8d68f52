"""Statistics on what could leak between splits: duplicate rows, entities and time."""

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataConfig
from orchestrator.data.columns.numerals import LARGEST, read_numerals
from orchestrator.data.io import Chunk
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds import soft_targets
from orchestrator.data.kinds.base import Source, merged
from orchestrator.data.kinds.table_sources import Table
from orchestrator.data.prepare import chronology, duplicates, entities
from orchestrator.data.prepare.chronology import Chronology
from orchestrator.data.prepare.entities import Rank
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.row_keys import RowKeys, cell_hashes, names_in
from orchestrator.data.prepare.sketch import Sketch
from orchestrator.data.timeline.clock import Clock
from orchestrator.errors import InputError

_HEAD_ROWS = 2000
_MOST_MEASURED = 3


@dataclass(frozen=True)
class LeakStats:
    """The statistics of one source, or of one part of it."""

    rows: Sketch
    """How often each distinct row occurs."""
    entities: Mapping[str, Sketch]
    """An entry for each column that may name an entity."""
    chronology: Chronology | None

    def merge(self, later: "LeakStats") -> "LeakStats":
        return LeakStats(
            self.rows.merge(later.rows),
            {name: sketch.merge(later.entities[name]) for name, sketch in self.entities.items()},
            merged(self.chronology, later.chronology),
        )


@dataclass(frozen=True)
class LeakScan:
    """What to count, as chosen from the first rows of `data.train`.

    `features` and `ignore` have no say in it, so that trials which differ in them share a split.
    """

    keys: RowKeys
    chance: float
    """The probability that two unrelated rows have the same key."""
    targets: Sequence[str] = ()
    entities: Mapping[str, Rank] = field(default_factory=dict)
    clock: Clock | None = None
    strict: bool = False
    """Whether a cell of the clock that is no time is an error."""
    measured: Sequence[str] = ()
    """A few columns of numbers, which may show that rows belong to one entity."""

    @classmethod
    def of(cls, raw: RawData) -> "LeakScan":
        head = _head(raw.opened["train"])
        if isinstance(head, Chunk):
            return cls._of_table(raw, head)
        keys = RowKeys(["inputs" if "inputs" in head.arrays else "identity"])
        targets = ["labels"] if "labels" in head.arrays else []
        return cls(keys, duplicates.chance_of_a_match(head, keys), targets)

    @classmethod
    def _of_table(cls, raw: RawData, head: Chunk) -> "LeakScan":
        config, columns = raw.config, names_in(head)

        def among_columns(*names: str | None) -> list[str]:
            return list(pair_up([name for name in names if name], columns).values())

        targets = among_columns(*config.targets)
        others = [*targets, *among_columns(config.weight, *soft_targets.columns_of(config))]
        free = [name for name in columns if name not in others]
        if raw.kind_name == "series":
            keys = RowKeys(_in_every_source(raw, columns))
            return cls(keys, duplicates.chance_of_a_match(head, keys), targets)
        if raw.kind_name == "table":
            inputs = duplicates.without_row_ids(head, _in_every_source(raw, free))
        else:
            summary = raw.opened["train"].summary
            inputs = among_columns(*getattr(summary, "features", None) or config.features or ())
            free = [name for name in free if name not in inputs]
        keys = RowKeys(sorted(inputs))

        if config.group:
            ranks = dict.fromkeys(among_columns(config.group), Rank.PERSON)
        else:
            categories = among_columns(*config.categorical)
            ranks = entities.candidates(head, [name for name in free if name not in categories])
            is_the_only_input = len(ranks) == 1 and list(ranks) == keys.names
            if is_the_only_input:  # As a group it would leave nothing to learn from.
                ranks = {}
        clock = _time_columns(config, head, free)
        return cls(
            keys=keys,
            chance=duplicates.chance_of_a_match(head, keys),
            targets=targets,
            entities=ranks,
            clock=clock,
            strict=bool(config.time) or config.split == "time",
            measured=_first_number_columns(head, keys.names, ranks) if ranks else [],
        )

    def count(self, chunk: Any) -> LeakStats:
        """Gather a chunk's statistics. A held-out source may lack the time and the entities."""
        present = names_in(chunk)
        times = None
        if self.clock and set(self.clock.roles) <= set(present):
            times = chronology.read_times(self.clock, chunk, self.strict)
        sketches = {}
        entity_columns = [name for name in self.entities if name in present]
        if entity_columns:
            target = _values(chunk, self.targets[0]) if self.targets else np.zeros(len(chunk))
            inputs = [_values(chunk, name) for name in self.measured if name in present]
            for name in entity_columns:
                sketches[name] = entities.sketch(chunk, name, [target, *inputs], times)
        keys = self.keys.of(chunk) if self.keys.fit(chunk) else np.zeros(0, np.uint64)
        return LeakStats(Sketch.of(keys), sketches, Chronology.of(times) if times else None)


def _time_columns(config: DataConfig, head: Chunk, names: Sequence[str]) -> Clock | None:
    if config.time:
        return Clock.named(config.time, head)
    clock = chronology.best_clock(head, names)
    if config.split == "time" and not clock:
        raise InputError("data.split is time, but no column holds dates. Set data.time.")
    return clock


def _first_number_columns(head: Chunk, names: Sequence[str], excluded: Container[str]) -> list[str]:
    others = (name for name in names if name not in excluded)
    numbers = (name for name in others if not read_numerals(head, name).other.any())
    return list(itertools.islice(numbers, _MOST_MEASURED))


def _values(chunk: Chunk, name: str) -> Array:
    """Return a column's numbers. Any other cell, such as a class, gets one from its hash."""
    values = read_numerals(chunk, name).values
    is_number = np.abs(values) <= LARGEST
    if is_number.all():
        return values
    return np.where(is_number, values, cell_hashes(chunk, name) / 2.0**64)


def _in_every_source(raw: RawData, names: Sequence[str]) -> list[str]:
    for source in raw.opened.values():
        if isinstance(source, Table):
            names = list(pair_up(names, source.columns))
    return list(names)


def _head(source: Source) -> Any:
    """Return a source's first rows. Those of a table may come from several files."""
    chunks = source.chunks()
    head = next(chunks, None)
    if head is None:
        raise InputError("data.train has no rows.")
    while isinstance(head, Chunk) and len(head) < _HEAD_ROWS:
        following = next(chunks, None)
        if following is None or following.table.schema != head.table.schema:
            break
        table = pa.concat_tables([head.table, following.table])
        head = replace(head, table=table, rows=np.append(head.rows, following.rows))
    return head.filter(np.arange(len(head)) < _HEAD_ROWS)
