"""`table`: rows of named columns."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.data import columns
from orchestrator.data.columns import ColumnSpec, Profile, TableEncoder, match_column, numbers
from orchestrator.data.columns.numerals import LARGEST, cell, is_number_type, read_numerals
from orchestrator.data.columns.targets import fit_target
from orchestrator.data.io import Chunk, ReadOptions, arrays
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds import soft_targets
from orchestrator.data.kinds.base import Encoder, Fitted, Kind, Source
from orchestrator.data.kinds.table_sources import Table, TableSummary, open_rows, read_options
from orchestrator.datainfo import DataInfo
from orchestrator.errors import DataSettingError, InputError, suggest

_WEIGHT_ADVICE = "data.weight needs a number of 0 or more in each row that has a target."


class Tabular(Kind):
    """What tables and series have in common."""

    def open(self, source: Any, train: Source | None) -> Table:
        return self._open_with(read_options(self.config, train, self.format), source, train)

    def _open_with(self, options: ReadOptions, source: Any, train: Source | None) -> Table:
        table = open_rows(source, options)
        if isinstance(train, Table):
            self._require_columns(table, train)
            notes = _absent_weight_notes(self.config.weight, table.columns, "A held-out table")
            return replace(table.named_like(train), notes=[*table.notes, *notes])
        if self.format == 2:
            table = self._reopened_for_format_2(table, source, options)
        for key, names in self._columns_by_setting().items():
            for name in names:
                match_column(name, table.columns, f"data.{key}")
        self._refuse_reused_weight(table)
        return table

    def _reopened_for_format_2(self, table: Table, source: Any, options: ReadOptions) -> Table:
        """Read the header as format 1 does, if the settings name columns that are absent.

        A job of format 2 could name columns by one row of a header of several, and left no record.
        """
        wanted = {name for names in self._columns_by_setting().values() for name in names}
        if len(pair_up(wanted, table.columns)) == len(wanted):
            return table
        return open_rows(source, replace(options, format=1))

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        if isinstance(source, Mapping):
            source = pa.table(source)
        elif hasattr(source, "__array__") and not hasattr(source, "columns"):
            source = _as_table(np.asarray(source), encoder.feature_columns)
        named = self._columns_by_setting()
        optional = [*named["soft_targets"], *named["weight"]]
        if not labelled:
            optional += named["target"]
        options = replace(
            encoder.options,
            optional=optional,
            keep_empty=encoder.options.empty_is_gap if self.config.window else not labelled,
            format=min(encoder.options.format, self.format),
        )
        table = open_rows(source, options)
        notes = list(table.notes)
        if labelled:
            notes += _absent_weight_notes(self.config.weight, table.columns, "The data")
        return replace(table, notes=notes)

    def survey(self, chunk: Chunk) -> TableSummary:
        return TableSummary(Profile.of(chunk))

    def measure(self, chunk: Chunk, whole: TableSummary) -> Profile:
        return Profile.of(chunk)

    def spec(self) -> ColumnSpec:
        config = self.config
        named = self._columns_by_setting()
        ignored = [*config.ignore, *named["soft_targets"], *named["weight"]]
        if not config.features:
            ignored += named["group"]
        return ColumnSpec(
            targets=config.targets,
            features=config.features,
            ignore=ignored,
            categorical=config.categorical,
            normalize=config.normalize,
            problem=config.problem,
            numeric_only=bool(config.window),
            ordinal=config.categories == "ordinal",
        )

    def _columns_by_setting(self) -> dict[str, list[str]]:
        config = self.config
        return {
            "target": config.targets,
            "features": config.features or [],
            "ignore": config.ignore,
            "categorical": config.categorical,
            "group": [config.group] if config.group else [],
            "series_id": config.series_id or [],
            "time": config.time or [],
            "soft_targets": soft_targets.columns_of(config),
            "weight": [config.weight] if config.weight else [],
        }

    def _refuse_reused_weight(self, table: Table) -> None:
        named = self._columns_by_setting()
        for name in pair_up(named["weight"], table.columns).values():
            for key in ("target", "features", "categorical"):
                if name in pair_up(named[key], table.columns).values():
                    raise DataSettingError(
                        f"data.{key}: {name!r} is data.weight, so it can be nothing else."
                    )

    def _require_columns(self, table: Table, train: Table) -> None:
        """Refuse a held-out table that lacks a column that is used. It may lack the others."""
        present = table.named_like(train).columns
        if len(present) == len(train.columns):
            return
        needed = [match_column(name, train.columns, "data.target") for name in self.config.targets]
        if self.config.window:
            keys = [*(self.config.series_id or ()), *(self.config.time or ())]
            needed += pair_up(keys, train.columns).values()
        with contextlib.suppress(InputError):  # The first rows may be too few to fit anything.
            first = Profile.of(next(train.chunks()))
            needed += columns.fit(first, first, self.spec()).feature_columns
        if absent := [name for name in needed if name not in present]:
            hint = suggest(absent[0], table.columns)
            raise InputError(f"there is no column {absent[0]!r}, which data.train has. {hint}")


class TableKind(Tabular):
    def usable(self, chunk: Chunk) -> Array:
        usable = super().usable(chunk)
        for name in self._targets(chunk):
            usable &= _has_value(chunk, name)
        return usable

    def labels(self, chunk: Chunk) -> pa.Array | None:
        names = self._targets(chunk)
        if len(names) != 1 or self.config.problem == "regression":
            return None
        return columns.label_keys(chunk, names[0])

    def groups(self, chunk: Chunk) -> pa.Array | None:
        if not self.config.group:
            return None
        name = match_column(self.config.group, chunk.table.column_names, "data.group")
        return columns.label_keys(chunk, name)

    def stratifies(self, whole: TableSummary) -> bool:
        if len(self.config.targets) != 1:
            return False
        name = match_column(self.config.targets[0], list(whole.profile.columns), "data.target")
        column = whole.profile.columns[name]
        return bool(fit_target(name, column, column, self.config.problem).classes)

    def fit(self, whole: TableSummary, train: Profile) -> Fitted:
        fitted = columns.fit(whole.profile, train, self.spec())
        shape = tuple(self.config.shape or [fitted.width])
        if math.prod(shape) != fitted.width:
            raise DataSettingError(
                f"data.shape {list(shape)} holds {math.prod(shape)} values, but a row's columns "
                f"give {fitted.width}. {' '.join(fitted.notes[:3])}".strip()
            )
        encoder = RowEncoder(fitted, shape, whole.options, self.spec().ordinal)
        roles = self._roles(encoder.info, list(whole.profile.columns))
        descriptions = []
        for name, description in fitted.descriptions:
            if description == "ignored":
                description = roles.get(name, description)
            descriptions.append((name, description))
        return Fitted(encoder, fitted.notes, descriptions)

    def _roles(self, info: DataInfo, names: list[str]) -> dict[str, str]:
        """Describe the columns that are used, but are neither inputs nor targets."""
        named = self._columns_by_setting()
        roles = dict.fromkeys(named["group"], "groups the rows")
        roles |= dict.fromkeys(named["weight"], "weights the rows")
        for label, name in soft_targets.by_class(self.config, info).items():
            roles[name] = f"soft target for the class {label!r}"
        return {match_column(name, names, "data"): role for name, role in roles.items()}

    def weights(self, chunk: Chunk) -> Array | None:
        return _read_weights(self.config.weight, chunk) if self.config.weight else None

    def soft_logits(self, chunk: Chunk, info: DataInfo) -> Array | None:
        return soft_targets.logits(self.config, chunk, info) if self.config.soft_targets else None

    def _targets(self, chunk: Chunk) -> list[str]:
        names = chunk.table.column_names
        return [match_column(name, names, chunk.file) for name in self.config.targets]


@dataclass(frozen=True)
class RowEncoder(Encoder):
    columns: TableEncoder
    shape: tuple[int, ...]
    options: ReadOptions
    ordinal: bool = False

    @property
    def feature_columns(self) -> list[str]:
        return self.columns.feature_columns

    @property
    def info(self) -> DataInfo:
        return DataInfo(
            kind="table",
            input_shape=self.shape,
            problem=self.columns.problem,
            label_shape=(len(self.columns.scales),) if self.columns.scales else (),
            classes=self.columns.classes,
            target_scale=self.columns.target_scale,
            target_mean=self.columns.target_mean,
            category_sizes=self.columns.category_sizes if self.ordinal else (),
        )

    def encode(self, chunk: Chunk, labelled: bool) -> Block:
        block = {"inputs": self.columns.features(chunk).reshape(len(chunk), *self.shape)}
        if labelled and self.columns.targets:
            block["labels"] = encode_targets(self.columns, chunk)
        return block

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        if not self.columns.scales:
            return None
        names = self.columns.targets
        return named_values(self.columns.decode_targets(values.reshape(-1, len(names))), names)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"columns": self.columns.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return super().from_json({**stored, "columns": TableEncoder.from_json(stored["columns"])})


def encode_targets(encoder: TableEncoder, chunk: Chunk) -> Array:
    labels = encoder.labels(chunk)
    advice = "If it is missing there, list its spelling in data.missing."
    chunk.refuse(np.isnan(labels), f"the target is not a number. {advice}")
    return labels


def named_values(values: Array, targets: list[str]) -> dict[str, pa.Array]:
    """Make columns of [rows, targets]. One is called `prediction`; several keep their names."""
    names = targets if len(targets) > 1 else ["prediction"]
    return {name: pa.array(column) for name, column in zip(names, values.T, strict=True)}


def _has_value(chunk: Chunk, name: str) -> Array:
    """Mark the cells that are not missing. Among numbers, `inf` and words such as `none` are."""
    column = chunk.table[name]
    if arrays.is_text(column) or is_number_type(column.type):
        numerals = read_numerals(chunk, name)
        finite = np.abs(numerals.values) <= LARGEST
        if not arrays.is_text(column) or (finite.any() and not numerals.other.any()):
            return finite
    return arrays.present(column)


def _as_table(values: Array, names: list[str]) -> pa.Table:
    if values.ndim < 2 or math.prod(values.shape[1:]) != len(names):
        raise InputError(
            f"An array needs rows of the model's {len(names)} input columns, in their order, "
            f"but its shape is {list(values.shape)}."
        )
    return pa.table(list(values.reshape(len(values), -1).T), names=names)


def _read_weights(column: str, chunk: Chunk) -> Array:
    """Read the column of `data.weight`. Held-out rows without it all have the weight 1."""
    name = pair_up([column], chunk.table.column_names).get(column)
    if not name:
        return np.ones(len(chunk), np.float32)
    is_text = read_numerals(chunk, name).other
    if is_text.any():
        raise InputError(f"{cell(chunk, name, is_text)} is not a number. {_WEIGHT_ADVICE}")
    values = numbers(chunk, name)
    chunk.refuse(np.isnan(values), f"the weight in column {name!r} is missing. {_WEIGHT_ADVICE}")
    is_out_of_range = (values < 0) | (values > LARGEST)
    if is_out_of_range.any():
        raise InputError(f"{cell(chunk, name, is_out_of_range)} is no weight. {_WEIGHT_ADVICE}")
    return values.astype(np.float32)


def _absent_weight_notes(column: str | None, names: Sequence[str], subject: str) -> list[str]:
    if not column or pair_up([column], names):
        return []
    return [
        f"{subject} has no column {column!r} (data.weight), so its rows count alike in the loss."
    ]
