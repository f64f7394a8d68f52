"""`series`: a table whose rows follow each other in time. Windows are cut when it is fed."""

import os
from collections.abc import Iterator, Sequence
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
from orchestrator.data.io.cells import from_values
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.base import Encoder, Fitted, Loaded, Part, Source, first_rows
from orchestrator.data.kinds.table import Tabular, named_values
from orchestrator.data.kinds.table_sources import Table, TableSummary, read_options
from orchestrator.data.timeline import Spacing, Timeline, identifiers, read_timeline
from orchestrator.data.timeline.spellings import with_named_index
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError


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
        values = Number(self.name, [self.mean], [self.std], self.unit).read(chunk, column)
        values = np.where(np.abs(values) <= LARGEST, values, np.nan)
        return ((values - self.mean) / self.std if normalize else values).astype(np.float32)


class SeriesKind(Tabular):
    def open(self, source: Any, train: Source | None) -> Table:
        source = with_named_index(source)
        table = super().open(source, train)
        # Most mistakes show in the first rows, and so before Ray is started.
        first = next(table.chunks())
        timeline = self.timeline(iter([first]), None)
        if self._has_gaps_as_empty_rows(source, first, timeline) and not table.options.keep_empty:
            options = read_options(self.config, train, self.format)
            options = replace(options, keep_empty=True, empty_is_gap=True)
            return self._open_with(options, source, train)
        return table

    def _has_gaps_as_empty_rows(self, source: Any, first: Chunk, timeline: Timeline) -> bool:
        """Where only its place says when a row was recorded, an empty row is a step in time."""
        is_file = isinstance(source, str | os.PathLike)
        is_double_spaced = first.skipped >= len(first) - 1
        is_placed_by_columns = timeline.has_clock or bool(timeline.ids)
        return self.format >= 3 and is_file and not (is_placed_by_columns or is_double_spaced)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        table = super().open_unseen(with_named_index(source), encoder, labelled)
        channels = [*encoder.feature_columns, *self.config.targets]
        chunks = list(table.chunks())
        timeline = self.timeline(iter(chunks), encoder.spacing, channels)
        # Without dates in the training data, their absence is no news.
        notes = [n for n in timeline.notes if encoder.spacing or "no column of dates" not in n]
        table = replace(table, parts=[Loaded(chunk) for chunk in chunks], timeline=timeline)
        if labelled:
            span = encoder.window + encoder.horizon
            segments = np.bincount(timeline.segment_of)
            _require_rows(timeline, segments, span)
            notes += unused_rows(int(segments[segments < span].sum()), span)
            return replace(table, notes=[*table.notes, *notes])
        ready = timeline.last_segments() >= encoder.window
        _require_rows(timeline, timeline.last_segments(), encoder.window)
        if short := [timeline.ids[place] for place in np.flatnonzero(~ready).tolist()]:
            notes.append(
                f"{len(short):,} series get no forecast, as they end in fewer than "
                f"{encoder.window} rows without a hole: "
                f"{'; '.join(map(identifiers.describe, short[:5]))}{'; …' * (len(short) > 5)}."
            )
        places = np.flatnonzero(ready).repeat(encoder.horizon).tolist()
        names = timeline.ids[0] if timeline.ids else ()
        ids = {name: from_values([timeline.ids[p][name] for p in places]) for name in names}
        predicted_for = pa.table(ids) if ids else None
        return replace(table, notes=[*table.notes, *notes], predicted_for=predicted_for)

    def timeline(
        self, chunks: Iterator[Chunk], known: Spacing | None, channels: Sequence[str] = ()
    ) -> Timeline:
        channels = channels or self._channels
        return read_timeline(chunks, self.config, channels, known, self.format)

    @property
    def _channels(self) -> list[str]:
        return [*(self.config.features or ()), *self.config.targets]

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        assert self.config.window
        if self.config.series_id:  # Sorted by date, the first rows hold too few of any one series.
            return source.parts, True
        chunks = source.chunks()
        parts = first_rows(chunks, max(rows, 10 * (self.config.window + self.config.horizon)))
        return parts, next(chunks, None) is None

    def fit(self, whole: TableSummary, train: Profile) -> Fitted:
        assert self.config.window and whole.timeline
        named = pair_up(self._channels, list(whole.profile.columns)).values()
        roles = {name: role for name, role in whole.timeline.roles.items() if name not in named}
        spec = replace(self.spec(), normalize=True, ignore=[*self.config.ignore, *roles])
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
            spacing=whole.timeline.spacing,
            masks_gaps=self.format >= 3,
        )
        notes = [note.replace("the training mean", "the value before") for note in fitted.notes]
        both = dict.fromkeys(inputs.keys() & set(fitted.targets), "input and target: a number")
        roles |= both
        return Fitted(encoder, notes, [(n, roles.get(n, d)) for n, d in fitted.descriptions])


def unused_rows(rows: int, span: int) -> list[str]:
    note = f"{rows:,} row(s) are in no window, as they lie in stretches of fewer than {span:,}."
    return [note] * bool(rows)


def _require_rows(timeline: Timeline, segments: Array, needed: int) -> None:
    if segments.max() < needed:
        what = "The longest series" if timeline.ids else "The series"
        unbroken = " to use without crossing a hole" * bool(len(timeline.holes))
        holes = "".join(f" {note}" for note in timeline.notes[-1:] if unbroken)
        raise InputError(
            f"{what} has {segments.max():,} rows{unbroken}, and the model needs {needed:,}.{holes}"
        )


@dataclass(frozen=True)
class SeriesEncoder(Encoder):
    """Gives one row of `inputs` and `labels` for each step in time."""

    inputs: list[Channel]
    targets: list[Channel]
    window: int
    horizon: int
    normalize: bool
    options: ReadOptions
    spacing: Spacing | None = None
    masks_gaps: bool = False
    """Models of the formats 1 and 2 are scored on their filled-in targets too."""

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
            masks_gaps=self.masks_gaps,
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
