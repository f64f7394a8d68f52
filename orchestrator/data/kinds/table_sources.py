"""Opening the tables that several kinds read."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import pyarrow as pa

from orchestrator.config.data import DataConfig
from orchestrator.data.columns import Profile
from orchestrator.data.io import Chunk, ReadOptions, digests, open_table, users_tasks
from orchestrator.data.io.engines import in_order
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.base import Part, Source
from orchestrator.data.kinds.sources import is_ray_dataset
from orchestrator.data.timeline import Timeline
from orchestrator.errors import InputError


@dataclass(frozen=True)
class Table(Source):
    columns: Sequence[str] = ()
    options: ReadOptions = field(default_factory=ReadOptions)
    """The options that were detected, with which other files like this one are read."""

    def named_like(self, train: "Table") -> "Table":
        """Keep only the columns that `train` has too, under its names for them."""
        pairs = pair_up(train.columns, self.columns)
        parts = [Renamed(part, pairs) for part in self.parts]
        return replace(self, parts=parts, columns=list(pairs))


@dataclass(frozen=True)
class TableSummary:
    profile: Profile
    options: ReadOptions = field(default_factory=ReadOptions)
    timeline: Timeline | None = None
    """The order of the rows, if they are a series' training source."""

    def merge(self, other: "TableSummary") -> "TableSummary":
        return replace(self, profile=self.profile.merge(other.profile))


@dataclass(frozen=True)
class Renamed:
    part: Part
    columns: Mapping[str, str]
    """Maps each new name to the old one."""

    def read(self) -> Iterator[Chunk]:
        new_names = {old: new for new, old in self.columns.items()}

        def renamed(by_column: Mapping[str, Any]) -> dict[str, Any]:
            return {new_names.get(name, name): value for name, value in by_column.items()}

        for chunk in self.part.read():
            style = replace(
                chunk.style,
                decimals=renamed(chunk.style.decimals),
                date_orders=renamed(chunk.style.date_orders),
            )
            table = chunk.table.select(list(new_names)).rename_columns(list(new_names.values()))
            yield replace(chunk, table=table, style=style, spelled_na=renamed(chunk.spelled_na))


@dataclass(frozen=True)
class RayBlock:
    """One block of a user's Ray Dataset, in the object store."""

    reference: Any
    number: int
    options: ReadOptions

    def table(self) -> pa.Table:
        import ray

        return ray.get(self.reference)

    def read(self) -> Iterator[Chunk]:
        table = self.table()
        if table.num_rows:
            for chunk in open_table(table, self.options).read():
                yield replace(chunk, file=f"block {self.number} of the Ray Dataset")


def read_options(config: DataConfig, train: Source | None, format: int) -> ReadOptions:
    """Choose how to read a file. A held-out one follows the training file unless settings say."""
    dialect = (config.separator, config.decimal, config.encoding, config.date_order)
    if isinstance(train, Table):
        if not any(dialect) and config.quoted is None:
            return train.options
        format = train.options.format
    given = config.model_dump(include={option.name for option in fields(ReadOptions)})
    wanted = [*config.targets, *(config.features or ())]
    return ReadOptions(**given, wanted=wanted, held_out=train is not None, format=format)


def open_rows(source: Any, options: ReadOptions) -> Table:
    if is_ray_dataset(source):
        return _open_ray(source, options)
    table = open_table(source, options)
    if table.files:
        content = partial(digests.of_files, table.files)
    else:
        content = partial(_content, table.parts)
    summary = TableSummary(Profile(), table.options)
    return Table(
        table.parts, content, table.notes, summary, columns=table.columns, options=table.options
    )


def _open_ray(dataset: Any, options: ReadOptions) -> Table:
    """Run the dataset once, into Ray's object store, which spills to disk."""
    with users_tasks.may_run():
        references = in_order(dataset.select_columns(dataset.columns() or [])).to_arrow_refs()
    parts = [RayBlock(reference, number, options) for number, reference in enumerate(references)]
    for part in parts:
        table = part.table()
        if table.num_rows:
            return replace(open_rows(table, options), parts=parts, content=partial(_content, parts))
    raise InputError("The Ray Dataset has no rows.")


def _content(parts: Sequence[Part]) -> Iterator[bytes]:
    for part in parts:
        for chunk in part.read():
            yield str(chunk.table.schema.remove_metadata()).encode()
            for batch in chunk.table.to_batches():
                yield hashlib.sha256(batch.serialize()).digest()
