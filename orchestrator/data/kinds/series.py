"""`series`: a table whose rows follow each other in time. Windows are cut when it is fed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data import columns
from orchestrator.data.columns import Profile, match_column
from orchestrator.data.columns.features import Number
from orchestrator.data.columns.numerals import LARGEST
from orchestrator.data.io import Chunk, ReadOptions
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds.base import Encoder, Fitted, Part, Source, first_rows
from orchestrator.data.kinds.table import Tabular, named_values
from orchestrator.data.kinds.table_sources import Table, TableSummary
from orchestrator.data.kinds.time_order import in_time_order
from orchestrator.data.kinds.time_stamps import with_named_index
from orchestrator.datainfo import DataInfo


@dataclass(frozen=True)
class Channel:
    name: str
    mean: float
    std: float
    unit: str

    @classmethod
    def of(cls, number: Number) -> "Channel":
        return cls(number.name, number.mean[0], (number.deviation or [1.0])[0] or 1.0, number.unit)

    def read(self, chunk: Chunk, normalize: bool) -> Array:
        """With NaN for a gap."""
        column = match_column(self.name, chunk.table.column_names, chunk.file)
        values = columns.numbers(chunk, column, unit=self.unit)
        values = np.where(np.abs(values) <= LARGEST, values, np.nan)
        return ((values - self.mean) / self.std if normalize else values).astype(np.float32)


class SeriesKind(Tabular):
    def open(self, source: Any, train: Source | None) -> Table:
        config, table = self.config, super().open(with_named_index(source), train)
        channels = [*(config.features or ()), *config.targets]
        return in_time_order(table, config.ignore, channels, note_absence=train is None)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        table = super().open_unseen(with_named_index(source), encoder, labelled)
        channels = [*encoder.feature_columns, *self.config.targets]
        return in_time_order(table, self.config.ignore, channels)

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        assert self.config.window
        chunks = source.chunks()
        parts = first_rows(chunks, max(rows, 10 * (self.config.window + self.config.horizon)))
        return parts, next(chunks, None) is None

    def fit(self, whole: TableSummary, train: Profile) -> Fitted:
        assert self.config.window
        spec = replace(self.spec(), normalize=True)
        if not spec.targets:
            spec = replace(spec, targets=columns.fit(whole.profile, train, spec).feature_columns)
        fitted = columns.fit(whole.profile, train, spec)
        inputs = {f.name: Channel.of(f) for f in fitted.inputs if isinstance(f, Number)}
        encoder = SeriesEncoder(
            inputs=list(inputs.values()),
            targets=[inputs.get(scale.name) or Channel.of(scale) for scale in fitted.scales],
            window=self.config.window,
            horizon=self.config.horizon,
            normalize=self.config.normalize,
            options=whole.options,
        )
        notes = [note.replace("the training mean", "the value before") for note in fitted.notes]
        both = dict.fromkeys(inputs.keys() & set(fitted.targets), "input and target: a number")
        return Fitted(encoder, notes, [(n, both.get(n, d)) for n, d in fitted.descriptions])


@dataclass(frozen=True)
class SeriesEncoder(Encoder):
    """Gives one row of `inputs` and `labels` for each step in time."""

    inputs: list[Channel]
    targets: list[Channel]
    window: int
    horizon: int
    normalize: bool
    options: ReadOptions

    @property
    def feature_columns(self) -> list[str]:
        return [channel.name for channel in self.inputs]

    @property
    def info(self) -> DataInfo:
        places = [self.inputs.index(target) for target in self.targets if target in self.inputs]
        return DataInfo(
            kind="series",
            input_shape=(self.window, len(self.inputs)),
            problem="regression",
            label_shape=(self.horizon, len(self.targets)),
            target_channels=tuple(places) if len(places) == len(self.targets) else (),
            # Errors are reported on standardised values.
            target_scale=tuple(1.0 if self.normalize else 1 / t.std for t in self.targets),
        )

    def encode(self, chunk: Chunk, labelled: bool) -> Block:
        wanted = {"inputs": self.inputs} | ({"labels": self.targets} if labelled else {})
        return {
            name: np.stack([channel.read(chunk, self.normalize) for channel in channels], axis=1)
            for name, channels in wanted.items()
        }

    def decode(self, values: Array) -> dict[str, pa.Array]:
        values = values.reshape(-1, len(self.targets))
        if self.normalize:
            values = values * [t.std for t in self.targets] + [t.mean for t in self.targets]
        return named_values(values, [target.name for target in self.targets])
