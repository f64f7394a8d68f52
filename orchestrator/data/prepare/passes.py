"""The three passes over the data: survey all rows, measure the training rows, encode them all."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.data.io import engines, shards
from orchestrator.data.io.arrays import to_arrow
from orchestrator.data.io.blocks import Array, Layout
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import Shard, ShardWriter, StoredSplit
from orchestrator.data.kinds.base import Encoder, Kind, Part, Summary, merged
from orchestrator.data.loader.order import generator
from orchestrator.data.prepare.census import Census, CensusPlan
from orchestrator.data.prepare.draws import mix
from orchestrator.data.prepare.row_keys import RowKeys
from orchestrator.data.prepare.series_splitting import SeriesSplitter
from orchestrator.data.prepare.splitting import Grouping, RowCounts, Splitter, count_labels
from orchestrator.datainfo import DataInfo
from orchestrator.storage import Folder


@dataclass(frozen=True)
class Survey:
    summary: Any
    totals: Mapping[str, RowCounts]
    """Of each source."""
    parts: Mapping[str, Sequence[RowCounts]]
    censuses: Mapping[str, Census]


@dataclass(frozen=True)
class PartPlan:
    """One part of a source, with all that is needed to split it."""

    source: str
    number: int
    part: Part
    splitter: Splitter | SeriesSplitter
    first: int
    """The source's rows before the part."""

    def divided(self, kind: Kind) -> Iterator[tuple[Any, dict[str, Array]]]:
        return self.splitter.divide(kind, self.part.read())

    @property
    def teacher_file(self) -> str:
        """Holds a teacher's logits for the part's training rows: one array for each chunk."""
        return f"teacher/{self.number:05d}.npy"


def survey(
    engine: Engine,
    kind: Kind,
    parts: Mapping[str, Sequence[Part]],
    known: Any,
    plan: CensusPlan | None,
) -> Survey:
    every = [(source, part) for source, own in parts.items() for part in own]
    totals = {source: RowCounts() for source in parts}
    counted: dict[str, list[RowCounts]] = {source: [] for source in parts}
    censuses: dict[str, Census] = {}
    results = engines.run(engine, partial(_survey_part, kind, plan), every)
    for (source, _), (row_counts, summary, census) in zip(every, results, strict=True):
        known = merged(known, summary)
        totals[source].add(row_counts)
        labels = None if totals[source].labels is None else row_counts.labels
        counted[source].append(RowCounts(row_counts.rows, row_counts.usable, labels, None))
        if census := merged(censuses.get(source), census):
            censuses[source] = census
    return Survey(known, totals, counted, censuses)


def _survey_part(
    kind: Kind, plan: CensusPlan | None, item: tuple[str, Part]
) -> tuple[RowCounts, Summary | None, Census | None]:
    source, part = item
    row_counts = RowCounts(groups={} if source == "train" else None)
    summary = census = None
    for chunk in filter(len, part.read()):
        summary = merged(summary, kind.survey(chunk))
        usable = chunk.filter(kind.usable(chunk))
        row_counts.count(kind, usable, len(chunk), Grouping())
        if plan and len(usable):
            census = merged(census, plan.count(usable))
    return row_counts, summary, census


def count_groups(
    engine: Engine, kind: Kind, parts: Sequence[Part], before: Survey, grouping: Grouping
) -> Survey:
    """Read the training source again, once the survey has shown which rows belong together."""
    total = RowCounts(rare=grouping.rare)
    for row_counts in engines.run(engine, partial(_count_part, kind, grouping), parts):
        total.add(row_counts)
    return replace(before, totals={**before.totals, "train": total})


def _count_part(kind: Kind, grouping: Grouping, part: Part) -> RowCounts:
    row_counts = RowCounts(rare=grouping.rare)
    for chunk in filter(len, part.read()):
        row_counts.count(kind, chunk.filter(kind.usable(chunk)), len(chunk), grouping)
    return row_counts


def census_of_splits(
    engine: Engine, kind: Kind, census: CensusPlan, plans: Sequence[PartPlan]
) -> dict[str, Census]:
    """Of the rows that these plans give to each split."""
    censuses: dict[str, Census] = {}
    for found in engines.run(engine, partial(_census_of_part, kind, census), plans):
        for split, own in found.items():
            censuses[split] = censuses[split].merge(own) if split in censuses else own
    return censuses


def _census_of_part(kind: Kind, census: CensusPlan, plan: PartPlan) -> dict[str, Census]:
    censuses: dict[str, Census] = {}
    for chunk, masks in plan.divided(kind):
        for split, mask in masks.items():
            own = census.count(chunk.filter(mask))
            censuses[split] = censuses[split].merge(own) if split in censuses else own
    return censuses


@dataclass
class Measures:
    """What the splits get of the training source."""

    train: Any = None
    """The summary of the training rows."""
    sizes: Counter[str] = field(default_factory=Counter)
    classes: dict[str, Counter[str]] = field(default_factory=dict)
    """By split, the rows of each class."""
    sampled: list[Array] = field(default_factory=list)
    """The keys of some training rows."""

    def add(self, later: "Measures") -> None:
        self.train = merged(self.train, later.train)
        self.sizes.update(later.sizes)
        for split, counts in later.classes.items():
            self.classes.setdefault(split, Counter()).update(counts)
        self.sampled += later.sampled


@dataclass(frozen=True)
class MeasurePass:
    """The second pass."""

    kind: Kind
    whole: Any
    has_classes: bool
    keys: RowKeys | None
    sampled_share: float
    """Of the training rows, whose `keys` are wanted."""

    def run(self, engine: Engine, plans: Sequence[PartPlan]) -> Measures:
        measures = Measures()
        for own in engines.run(engine, self._measure_part, plans):
            measures.add(own)
        return measures

    def _measure_part(self, plan: PartPlan) -> Measures:
        measures, first = Measures(), plan.first
        for chunk, masks in plan.divided(self.kind):
            found = Measures(sizes=Counter({name: int(mask.sum()) for name, mask in masks.items()}))
            if self.has_classes and (labels := self.kind.labels(chunk)) is not None:
                for split, mask in masks.items():
                    found.classes[split] = count_labels(labels.filter(to_arrow(mask))) or Counter()
            if "train" in masks:
                found.train = self.kind.measure(chunk.filter(masks["train"]), self.whole)
                found.sampled = self._sampled_keys(chunk, masks["train"], first)
            measures.add(found)
            first += len(chunk)
        return measures

    def _sampled_keys(self, chunk: Any, is_training: Array, first: int) -> list[Array]:
        numbers = np.arange(first, first + len(chunk), dtype=np.uint64)
        is_sampled = is_training & (mix(numbers) / 2.0**64 <= self.sampled_share)
        return [self.keys.of(chunk.filter(is_sampled))] if self.keys and is_sampled.any() else []


@dataclass(frozen=True)
class EncodePass:
    """The last pass."""

    kind: Kind
    encoder: Encoder
    info: DataInfo
    folder: Folder
    sizes: Mapping[str, int]
    """About how many rows each split is to store."""
    seed: int
    has_teacher: bool

    def run(self, engine: Engine, plans: Sequence[PartPlan]) -> tuple[dict[str, StoredSplit], Any]:
        """With what the encoder has found, if anything."""
        files: dict[str, list[Shard]] = {split: [] for split in self.sizes}
        layouts: dict[str, Layout] = {}
        found = None
        for written, finding in engines.run(engine, self._encode_part, plans):
            found = merged(found, finding)
            for split, (new, layout) in written.items():
                files[split] += new
                layouts[split] = layout
        return {
            split: StoredSplit(self.folder, tuple(own), layouts[split], self._piece_rows(split))
            for split, own in files.items()
            if own
        }, found

    def _encode_part(self, plan: PartPlan) -> tuple[dict[str, tuple[list[Shard], Layout]], Any]:
        writers = {split: self._writer(split, plan) for split in self.sizes}
        taught = self.has_teacher and plan.source == "train"
        teacher = io.BytesIO(self.folder.read(plan.teacher_file)) if taught else None
        info, found = self.info, None
        for chunk, masks in plan.divided(self.kind):
            for split, mask in masks.items():
                rows = chunk.filter(mask)
                block = self.encoder.encode(rows, labelled=info.problem is not None)
                found = merged(found, self.encoder.finding(rows, block))
                if (weights := self.kind.weights(rows)) is not None:
                    block["weights"] = weights
                if split == "train":
                    soft = np.load(teacher) if teacher else self.kind.soft_logits(rows, info)
                    block |= {} if soft is None else {"soft_logits": soft}
                writers[split].add(block)
        for writer in writers.values():
            writer.flush()
        return {split: (w.shards, w.layout) for split, w in writers.items() if w.shards}, found

    def _writer(self, split: str, plan: PartPlan) -> ShardWriter:
        piece_rows = self._piece_rows(split)
        scatters = piece_rows and split == "train" and self.kind.config.shuffle
        scatter = generator(self.seed, plan.number) if scatters else None
        return ShardWriter(self.folder, f"{split}-{plan.number:05d}", piece_rows, scatter)

    def _piece_rows(self, split: str) -> int | None:
        info = self.encoder.info
        if info.kind in ("series", "dataset"):
            return None
        each = self.encoder.input_bytes
        row_bytes = each * math.prod(info.input_shape) + 4 * math.prod(info.label_shape)
        streamed = self.sizes[split] * row_bytes > shards.MEMORY_BYTES
        return max(1, shards.PIECE_BYTES // row_bytes) if streamed else None
