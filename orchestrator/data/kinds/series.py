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
        std = number.deviation[0] if number.deviation else 1.0
        return cls(number.name, number.mean[0], std or 1.0, number.unit)

    def read(self, chunk: Chunk, normalize: bool) -> Array:
        """Read the channel's values from a chunk, with NaN for a gap."""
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
        """Tell whether an empty row is a step in time, as it is if no column dates the rows."""
        is_file = isinstance(source, str | os.PathLike)
        is_double_spaced = first.skipped >= len(first) - 1
        is_placed_by_columns = timeline.has_clock or bool(timeline.ids)
        return self.format >= 3 and is_file and not (is_placed_by_columns or is_double_spaced)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Table:
        table = super().open_unseen(with_named_index(source), encoder, labelled)
        channels = [*encoder.feature_columns, *self.config.targets]
        chunks = list(table.chunks())
        timeline = self.timeline(iter(chunks), encoder.spacing, channels)
        table = replace(table, parts=[Loaded(chunk) for chunk in chunks], timeline=timeline)
        notes = list(table.notes)
        for note in timeline.notes:
            # Without dates in the training data, their absence is no news.
            if encoder.spacing or "no column of dates" not in note:
                notes.append(note)
        if labelled:
            span = encoder.window + encoder.horizon
            segments = np.bincount(timeline.segment_of)
            _require_rows(timeline, segments, span)
            notes += unused_rows(int(segments[segments < span].sum()), span)
            return replace(table, notes=notes)
        _require_rows(timeline, timeline.last_segments(), encoder.window)
        has_window = timeline.last_segments() >= encoder.window
        if not has_window.all():
            notes.append(_too_short_note(timeline, np.flatnonzero(~has_window), encoder.window))
        forecast_rows = np.flatnonzero(has_window).repeat(encoder.horizon)
        return replace(table, notes=notes, predicted_for=_id_table(timeline, forecast_rows))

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
        numbers = [feature for feature in fitted.inputs if isinstance(feature, Number)]
        inputs = {number.name: Channel.of(number) for number in numbers}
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
        for name in inputs.keys() & set(fitted.targets):
            roles[name] = "input and target: a number"
        descriptions = [(name, roles.get(name, text)) for name, text in fitted.descriptions]
        return Fitted(encoder, notes, descriptions)


def unused_rows(rows: int, span: int) -> list[str]:
    """Return a note on the rows that are in no window, if there are any."""
    if not rows:
        return []
    return [f"{rows:,} row(s) are in no window, as they lie in stretches of fewer than {span:,}."]


def _too_short_note(timeline: Timeline, series: Array, window: int) -> str:
    shown = [identifiers.describe(timeline.ids[index]) for index in series[:5].tolist()]
    if len(series) > len(shown):
        shown.append("…")
    return (
        f"{len(series):,} series get no forecast, as they end in fewer than {window} rows "
        f"without a hole: {'; '.join(shown)}."
    )


def _id_table(timeline: Timeline, series: Array) -> pa.Table | None:
    """Return the ID columns of the given series, or None if the data has none."""
    if not timeline.ids or not timeline.ids[0]:
        return None
    rows = [timeline.ids[index] for index in series.tolist()]
    return pa.table({name: from_values([row[name] for row in rows]) for name in timeline.ids[0]})


def _require_rows(timeline: Timeline, segments: Array, needed: int) -> None:
    if segments.max() >= needed:
        return
    subject = "The longest series" if timeline.ids else "The series"
    has_rows = f"{subject} has {segments.max():,} rows"
    if not len(timeline.holes):
        raise InputError(f"{has_rows}, and the model needs {needed:,}.")
    message = f"{has_rows} to use without crossing a hole, and the model needs {needed:,}."
    raise InputError(" ".join([message, *timeline.notes[-1:]]))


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
        def stacked(channels: list[Channel]) -> Array:
            return np.stack([channel.read(chunk, self.normalize) for channel in channels], axis=1)

        block = {"inputs": stacked(self.inputs)}
        if labelled:
            block["labels"] = stacked(self.targets)
        return block

    def decode(self, values: Array) -> dict[str, pa.Array]:
        values = values.reshape(-1, len(self.targets))
        if self.normalize:
            values = values * [t.std for t in self.targets] + [t.mean for t in self.targets]
        return named_values(values, [target.name for target in self.targets])
