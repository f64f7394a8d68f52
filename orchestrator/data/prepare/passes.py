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
from orchestrator.data.prepare.draws import mix
from orchestrator.data.prepare.leak_stats import LeakScan, LeakStats
from orchestrator.data.prepare.row_keys import RowKeys
from orchestrator.data.prepare.series_splitting import SeriesSplitter
from orchestrator.data.prepare.splitting import Grouping, RowCounts, Splitter, count_labels
from orchestrator.datainfo import DataInfo
from orchestrator.storage import Folder


@dataclass(frozen=True)
class Survey:
    """What the first pass has found. The mappings have an entry for each source."""

    summary: Any
    totals: Mapping[str, RowCounts]
    parts: Mapping[str, Sequence[RowCounts]]
    leak_stats: Mapping[str, LeakStats]


@dataclass(frozen=True)
class PartPlan:
    """One part of a source, with all that is needed to split it."""

    source: str
    number: int
    part: Part
    splitter: Splitter | SeriesSplitter
    first: int
    """How many of the source's rows come before the part."""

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
    scan: LeakScan | None,
) -> Survey:
    """Run the first pass. `known` is the summary that the sources gave without being read."""
    every = [(source, part) for source in parts for part in parts[source]]
    totals = {source: RowCounts() for source in parts}
    counted: dict[str, list[RowCounts]] = {source: [] for source in parts}
    leak_stats: dict[str, LeakStats] = {}
    results = engines.run(engine, partial(_survey_part, kind, scan), every)
    for (source, _), (row_counts, summary, stats) in zip(every, results, strict=True):
        known = merged(known, summary)
        totals[source].add(row_counts)
        labels = None if totals[source].labels is None else row_counts.labels
        counted[source].append(RowCounts(row_counts.rows, row_counts.usable, labels, None))
        if stats:
            _add_leak_stats(leak_stats, source, stats)
    return Survey(known, totals, counted, leak_stats)


def _survey_part(
    kind: Kind, scan: LeakScan | None, item: tuple[str, Part]
) -> tuple[RowCounts, Summary | None, LeakStats | None]:
    source, part = item
    row_counts = RowCounts(groups={} if source == "train" else None)
    summary = stats = None
    for chunk in filter(len, part.read()):
        summary = merged(summary, kind.survey(chunk))
        usable = chunk.filter(kind.usable(chunk))
        row_counts.count(kind, usable, len(chunk), Grouping())
        if scan and len(usable):
            stats = merged(stats, scan.count(usable))
    return row_counts, summary, stats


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


def leak_stats_of_splits(
    engine: Engine, kind: Kind, scan: LeakScan, plans: Sequence[PartPlan]
) -> dict[str, LeakStats]:
    """Gather the statistics of the rows that these plans give to each split."""
    leak_stats: dict[str, LeakStats] = {}
    for found in engines.run(engine, partial(_leak_stats_of_part, kind, scan), plans):
        for split, of_part in found.items():
            _add_leak_stats(leak_stats, split, of_part)
    return leak_stats


def _leak_stats_of_part(kind: Kind, scan: LeakScan, plan: PartPlan) -> dict[str, LeakStats]:
    leak_stats: dict[str, LeakStats] = {}
    for chunk, masks in plan.divided(kind):
        for split, mask in masks.items():
            _add_leak_stats(leak_stats, split, scan.count(chunk.filter(mask)))
    return leak_stats


def _add_leak_stats(leak_stats: dict[str, LeakStats], split: str, later: LeakStats) -> None:
    leak_stats[split] = leak_stats[split].merge(later) if split in leak_stats else later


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
    """The second pass, which summarizes the training rows and counts those of each split."""

    kind: Kind
    whole: Any
    has_classes: bool
    keys: RowKeys | None
    sampled_share: float
    """The share of the training rows whose `keys` are recorded."""

    def run(self, engine: Engine, plans: Sequence[PartPlan]) -> Measures:
        measures = Measures()
        for of_part in engines.run(engine, self._measure_part, plans):
            measures.add(of_part)
        return measures

    def _measure_part(self, plan: PartPlan) -> Measures:
        measures, first = Measures(), plan.first
        for chunk, masks in plan.divided(self.kind):
            found = Measures(sizes=Counter({name: int(mask.sum()) for name, mask in masks.items()}))
            labels = self.kind.labels(chunk) if self.has_classes else None
            if labels is not None:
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
        if self.keys is None or not is_sampled.any():
            return []
        return [self.keys.of(chunk.filter(is_sampled))]


@dataclass(frozen=True)
class EncodePass:
    """The last pass, which encodes the rows of all splits and writes them as shards."""

    kind: Kind
    encoder: Encoder
    info: DataInfo
    folder: Folder
    sizes: Mapping[str, int]
    """About how many rows each split is to store."""
    seed: int
    has_teacher: bool

    def run(self, engine: Engine, plans: Sequence[PartPlan]) -> tuple[dict[str, StoredSplit], Any]:
        """Return the stored splits, and what the encoder has to tell the user, if anything."""
        files: dict[str, list[Shard]] = {split: [] for split in self.sizes}
        layouts: dict[str, Layout] = {}
        found = None
        for written, finding in engines.run(engine, self._encode_part, plans):
            found = merged(found, finding)
            for split, (new, layout) in written.items():
                files[split] += new
                layouts[split] = layout
        splits = {}
        for split, written_shards in files.items():
            if written_shards:
                splits[split] = StoredSplit(
                    self.folder, tuple(written_shards), layouts[split], self._piece_rows(split)
                )
        return splits, found

    def _encode_part(self, plan: PartPlan) -> tuple[dict[str, tuple[list[Shard], Layout]], Any]:
        writers = {split: self._writer(split, plan) for split in self.sizes}
        teacher_logits = None
        if self.has_teacher and plan.source == "train":
            teacher_logits = io.BytesIO(self.folder.read(plan.teacher_file))
        found = None
        for chunk, masks in plan.divided(self.kind):
            for split, mask in masks.items():
                rows = chunk.filter(mask)
                block = self.encoder.encode(rows, labelled=self.info.problem is not None)
                found = merged(found, self.encoder.finding(rows, block))
                weights = self.kind.weights(rows)
                if weights is not None:
                    block["weights"] = weights
                if split == "train":
                    if teacher_logits:
                        soft_logits = np.load(teacher_logits)  # This reads the next array.
                    else:
                        soft_logits = self.kind.soft_logits(rows, self.info)
                    if soft_logits is not None:
                        block["soft_logits"] = soft_logits
                writers[split].add(block)
        written = {}
        for split, writer in writers.items():
            writer.flush()
            if writer.shards:
                written[split] = (writer.shards, writer.layout)
        return written, found

    def _writer(self, split: str, plan: PartPlan) -> ShardWriter:
        piece_rows = self._piece_rows(split)
        scatter = None
        if piece_rows and split == "train" and self.kind.config.shuffle:
            scatter = generator(self.seed, plan.number)
        return ShardWriter(self.folder, f"{split}-{plan.number:05d}", piece_rows, scatter)

    def _piece_rows(self, split: str) -> int | None:
        """Return the rows of a Parquet row group if the split is to be streamed, or else None."""
        info = self.encoder.info
        if info.kind in ("series", "dataset"):
            return None
        input_bytes = self.encoder.input_bytes * math.prod(info.input_shape)
        row_bytes = input_bytes + 4 * math.prod(info.label_shape)
        if self.sizes[split] * row_bytes <= shards.MEMORY_BYTES:
            return None
        return max(1, shards.PIECE_BYTES // row_bytes)
