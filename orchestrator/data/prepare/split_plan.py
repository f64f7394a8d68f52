"""Surveying the sources, and planning which split each of their rows goes to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.config.data import RowRange
from orchestrator.data.io.engines import Engine
from orchestrator.data.kinds.base import Part, merged
from orchestrator.data.kinds.series import SeriesKind
from orchestrator.data.prepare import overlap, passes, splitting, strategy
from orchestrator.data.prepare.leak_stats import LeakScan, LeakStats
from orchestrator.data.prepare.passes import PartPlan, Survey
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.series_splitting import SeriesSplits, SeriesSplitter
from orchestrator.data.prepare.splitting import Grouping, HeldOut, RowSet, Splitter, WithKeys
from orchestrator.data.prepare.strategy import Strategy
from orchestrator.errors import InputError

_SAMPLED_FRACTION = 0.2
_MOST_LEFT_OUT = 0.25
"""Training gives up at most this share of its rows because a held-out source has them too."""
_RARE = 0.2
"""A class is rare if it has less than this share of the mean size of a class."""


@dataclass(frozen=True)
class SplitReport:
    """Tells the user how the data was split. It is empty for a job of format 1 or 2."""

    line: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `data` that spell out the choice."""
    leak: str | None = None
    """A sentence on why the held-out scores may be better than those of new data."""

    @property
    def is_by_time(self) -> bool:
        return self.settings.get("split") == "time"

    @property
    def sentences(self) -> list[str]:
        return [text for text in (self.line, self.leak) if text]


@dataclass(frozen=True)
class SplitPlan:
    """Says which split each row of each source goes to."""

    raw: RawData
    """If an entity column was found, its `data.group` names that."""
    survey: Survey
    plans: Sequence[PartPlan]
    partial: bool
    """Whether some of the training source is left out, as by a sample."""
    series: Mapping[str, SeriesSplits] = field(default_factory=dict)
    """The splits of each source, if the data is a series."""
    scan: LeakScan | None = None
    report: SplitReport = SplitReport()

    @property
    def training(self) -> list[PartPlan]:
        return [plan for plan in self.plans if plan.source == "train"]

    def never_drawing(self, row_sets: Sequence[RowSet], sentence: str) -> "SplitPlan":
        """Return a copy that trains on these rows whatever is drawn. `sentence` tells the user."""
        plans = []
        for plan in self.plans:
            if plan.source == "train" and isinstance(plan.splitter, Splitter):
                never_drawn = [*plan.splitter.never_drawn, *row_sets]
                splitter = replace(plan.splitter, never_drawn=never_drawn)
                plans.append(replace(plan, splitter=splitter))
            else:
                plans.append(plan)
        report = replace(self.report, line=f"{self.report.line} {sentence}")
        return replace(self, plans=plans, report=report)


def plan_split(raw: RawData, engine: Engine) -> SplitPlan:
    """Read all sources once, and plan the split from what they hold."""
    parts, partial = _parts(raw)
    # Earlier formats draw rows or the given groups, whatever else the rows have in common.
    scan = LeakScan.of(raw) if raw.kind.format >= 3 else None
    survey = _survey(raw, parts, scan, engine)
    if isinstance(raw.kind, SeriesKind):
        return _plan_series(raw, parts, partial, survey, scan)
    if scan is None:
        splitter = _random_splitter(raw, survey, _held_out(raw, partial), Grouping())
        return SplitPlan(raw, survey, _plans(raw, parts, survey, splitter, partial), partial)
    return _plan_without_leaks(raw, parts, partial, survey, scan, engine)


def _survey(
    raw: RawData, parts: Mapping[str, Sequence[Part]], scan: LeakScan | None, engine: Engine
) -> Survey:
    known = None
    for source in raw.opened.values():
        known = merged(known, source.summary)
    survey = passes.survey(engine, raw.kind, parts, known, scan)
    for name, counts in survey.totals.items():
        if not counts.rows:
            raise InputError(f"data.{name} has no rows.")
        if not counts.usable:
            raise InputError(f"data.{name} has no rows with a target.")
    return survey


def _plan_without_leaks(
    raw: RawData,
    parts: Mapping[str, Sequence[Part]],
    partial: bool,
    survey: Survey,
    scan: LeakScan,
    engine: Engine,
) -> SplitPlan:
    """Keep duplicates, entities and times apart, and check the splits that the user has given."""
    held = _held_out(raw, partial)
    drawn = splitting.drawn_splits(held)
    chosen = strategy.choose(raw, scan, survey)

    # The given splits are the other sources, and ranges of rows of `data.train`.
    leak_stats = dict(survey.leak_stats)
    spans = splitting.ranges(held, survey.totals["train"].rows)
    if spans:
        by_range = _for_parts({"train": Splitter("train", spans)}, parts, survey)
        leak_stats |= passes.leak_stats_of_splits(engine, raw.kind, scan, by_range)
    overlaps = overlap.check_rows(leak_stats, scan.chance)
    left_out = [found for found in overlaps if _can_be_left_out(found, raw, leak_stats)]
    remaining = [found for found in overlaps if found not in left_out]
    leak = _check_entities(raw, scan, survey, leak_stats, chosen) or overlap.sentence_on(remaining)

    raw = strategy.with_group(raw, chosen)
    if drawn and chosen.clock:
        draw = strategy.time_draw(chosen, survey.leak_stats["train"], held)
        splitter = Splitter("train", spans, draw, drawn)
    else:
        grouping = Grouping()
        is_grouped = chosen.copies or chosen.group or survey.totals["train"].has_groups
        if drawn and is_grouped and raw.config.split == "auto":
            grouping = Grouping(scan.keys, _rare_classes(raw, survey))
            survey = passes.count_groups(engine, raw.kind, parts["train"], survey, grouping)
        splitter = _random_splitter(raw, survey, held, grouping)
    if left_out:
        shared_rows = WithKeys(scan.keys, overlap.shared_keys(leak_stats, left_out))
        splitter = replace(splitter, left_out=shared_rows)

    plans = _plans(raw, parts, survey, splitter, partial)
    report = _report(raw, chosen, splitter, left_out, leak, partial)
    return SplitPlan(raw, survey, plans, partial, scan=scan, report=report)


def _report(
    raw: RawData,
    chosen: Strategy,
    splitter: Splitter,
    left_out: Sequence[overlap.Overlap],
    leak: str | None,
    partial: bool,
) -> SplitReport:
    line = strategy.describe(chosen, raw, _held_out(raw, partial), splitter.draw)
    if left_out:
        line += f" {' and '.join(map(str, left_out))}; those are not trained on."
    if not splitter.drawn:
        return SplitReport(line, leak=leak)
    if partial and raw.config.split == "auto":
        line += " A sample shows that much; a job decides from all rows."
    if chosen.overruled and not leak:
        leak = (
            f"data.split is random, so {chosen.overruled} are both trained on and held out, "
            "which may flatter the scores."
        )
    settings = strategy.as_settings(chosen, raw, is_sure=not partial)
    if left_out and settings["split"] == "random":  # That would train on the shared rows.
        settings["split"] = "auto"
    return SplitReport(line, settings, leak)


def _parts(raw: RawData) -> tuple[dict[str, Sequence[Part]], bool]:
    """Return the parts to read, and whether they leave out some of the training source."""
    rows = raw.kind.sample_rows
    if rows is None:
        return {name: source.parts for name, source in raw.opened.items()}, False
    parts, is_whole = {}, {}
    for name, source in raw.opened.items():
        parts[name], is_whole[name] = raw.kind.sample(source, rows)
    return parts, not is_whole["train"]


def _held_out(raw: RawData, partial: bool) -> HeldOut:
    """Return the splits to take from `data.train`. In a sample, a fraction replaces a range."""
    return {
        name: _SAMPLED_FRACTION if partial and isinstance(part, RowRange) else part
        for name, part in splitting.held_out(raw.config, raw.fold).items()
    }


def _can_be_left_out(
    found: overlap.Overlap, raw: RawData, leak_stats: Mapping[str, LeakStats]
) -> bool:
    """Whether training can do without the shared rows, and all of them are known."""
    held_out = leak_stats[found.second].rows
    if found.first != "train" or raw.config.split == "random" or not held_out.is_complete:
        return False
    rows, in_held_out = leak_stats["train"].rows.rows_in(held_out)
    return bool(rows[in_held_out > 0].sum() <= _MOST_LEFT_OUT * rows.sum())


def _check_entities(
    raw: RawData,
    scan: LeakScan,
    survey: Survey,
    leak_stats: Mapping[str, LeakStats],
    chosen: Strategy,
) -> str | None:
    """Refuse a source or a range with many known entities, or return a sentence on it."""
    entity = chosen.group or strategy.find_entity(raw, scan, survey)
    if entity is None:
        return None
    refuse = chosen.group is not None and raw.config.split != "random"
    return overlap.check_entities(leak_stats, entity, refuse)


def _rare_classes(raw: RawData, survey: Survey) -> dict[str, int]:
    total = survey.totals["train"]
    if not (total.labels and raw.kind.stratifies(survey.summary)):
        return {}
    few = total.usable * _RARE / len(total.labels)
    return {label: rows for label, rows in total.labels.items() if rows < few}


def _random_splitter(raw: RawData, survey: Survey, held: HeldOut, grouping: Grouping) -> Splitter:
    stratify = raw.kind.stratifies(survey.summary)
    return splitting.split_rows(held, survey.totals["train"], stratify, raw.seed, grouping)


def _plans(
    raw: RawData,
    parts: Mapping[str, Sequence[Part]],
    survey: Survey,
    train: Splitter,
    partial: bool,
) -> list[PartPlan]:
    labels = survey.totals["train"].labels
    # A sample may lack some of the classes.
    known = None
    if partial and labels and raw.kind.stratifies(survey.summary):
        known = list(labels)
    splitters = {name: Splitter(name, only_labels=known) for name in raw.opened}
    return _for_parts(splitters | {"train": train}, parts, survey)


def _for_parts(
    splitters: Mapping[str, Splitter | SeriesSplitter],
    parts: Mapping[str, Sequence[Part]],
    survey: Survey,
) -> list[PartPlan]:
    plans = []
    for name, splitter in splitters.items():
        first, counts = 0, survey.parts[name]
        each: Iterable[Splitter | SeriesSplitter] = splitter.for_parts(counts)
        for number, part_splitter in enumerate(each):
            plans.append(PartPlan(name, number, parts[name][number], part_splitter, first))
            first += counts[number].rows
    return plans


def _plan_series(
    raw: RawData,
    parts: Mapping[str, Sequence[Part]],
    partial: bool,
    survey: Survey,
    scan: LeakScan | None,
) -> SplitPlan:
    assert isinstance(raw.kind, SeriesKind)
    series: dict[str, SeriesSplits] = {}
    held = _held_out(raw, partial)
    window = raw.config.window or 0
    for name, source_parts in parts.items():  # `train` comes first.
        chunks = (chunk for part in source_parts for chunk in part.read() if len(chunk))
        known_spacing = series["train"].timeline.spacing if series else None
        timeline = raw.kind.timeline(chunks, known_spacing)
        series[name] = SeriesSplits.of(name, timeline, held if name == "train" else {}, window)
    timeline = series["train"].timeline
    survey = replace(survey, summary=replace(survey.summary, timeline=timeline))
    splitters = {name: splits.splitter() for name, splits in series.items()}
    plans = _for_parts(splitters, parts, survey)
    report = SplitReport()
    if scan:
        history = window * len(timeline.lengths)
        leak = overlap.sentence_on(overlap.check_rows(survey.leak_stats, scan.chance, history))
        report = SplitReport(strategy.describe(Strategy(), raw, held, None), leak=leak)
    return SplitPlan(raw, survey, plans, partial, series, scan, report)
