"""Surveying the sources, and planning which split each of their rows goes to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.config.data import RowRange
from orchestrator.data.io.engines import Engine
from orchestrator.data.kinds.base import Part, merged
from orchestrator.data.kinds.series import SeriesKind
from orchestrator.data.prepare import overlap, passes, splitting, strategy
from orchestrator.data.prepare.census import Census, CensusPlan
from orchestrator.data.prepare.passes import PartPlan, Survey
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.row_sets import RowSet, WithKeys
from orchestrator.data.prepare.series_splitting import SeriesSplits, SeriesSplitter
from orchestrator.data.prepare.splitting import Grouping, Held, Splitter
from orchestrator.data.prepare.strategy import Strategy
from orchestrator.errors import InputError

_SAMPLED_FRACTION = 0.2
_MOST_LEFT_OUT = 0.25
"""Of the training rows."""
_RARE = 0.2
"""Of the mean size of a class."""


@dataclass(frozen=True)
class SplitReport:
    """How the data was split. Empty for a job of format 1 or 2."""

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
class Division:
    raw: RawData
    """With the entity that was found as its `data.group`."""
    survey: Survey
    plans: Sequence[PartPlan]
    partial: bool
    """Whether some of the training source is left out, as by a sample."""
    series: Mapping[str, SeriesSplits] = field(default_factory=dict)
    """By source."""
    census: CensusPlan | None = None
    report: SplitReport = SplitReport()

    @property
    def training(self) -> list[PartPlan]:
        return [plan for plan in self.plans if plan.source == "train"]

    def never_drawing(self, row_sets: Sequence[RowSet], sentence: str) -> "Division":
        """With these rows in training, whatever the draw says. `sentence` tells the user."""
        plans = []
        for plan in self.plans:
            if plan.source == "train" and isinstance(own := plan.splitter, Splitter):
                own = replace(own, never_drawn=[*own.never_drawn, *row_sets])
                plans.append(replace(plan, splitter=own))
            else:
                plans.append(plan)
        report = replace(self.report, line=f"{self.report.line} {sentence}")
        return replace(self, plans=plans, report=report)


def divide(raw: RawData, engine: Engine) -> Division:
    parts, partial = _parts(raw)
    held = _held_out(raw, partial)
    # Earlier formats draw rows or the given groups, whatever else the rows have in common.
    census = CensusPlan.of(raw) if raw.kind.format >= 3 else None
    known = None
    for source in raw.opened.values():
        known = merged(known, source.summary)
    survey = passes.survey(engine, raw.kind, parts, known, census)
    for name, row_counts in survey.totals.items():
        if not row_counts.usable:
            raise InputError(
                f"data.{name} has no rows{' with a target' if row_counts.rows else ''}."
            )
    if isinstance(raw.kind, SeriesKind):
        return _divide_series(raw, parts, partial, survey, census)
    if census is None:
        splitter = _random_splitter(raw, survey, held, Grouping())
        return Division(raw, survey, _plans(raw, parts, survey, splitter, partial), partial)

    chosen = strategy.choose(raw, census, survey)
    censuses = dict(survey.censuses)
    if spans := splitting.ranges(held, survey.totals["train"].rows):
        by_range = _for_parts({"train": Splitter("train", spans)}, parts, survey)
        censuses |= passes.census_of_splits(engine, raw.kind, census, by_range)
    overlaps = overlap.check_rows(censuses, census.chance)
    left_out = [found for found in overlaps if _can_be_left_out(found, raw, censuses)]
    leak = _check_entities(raw, census, survey, censuses, chosen)
    leak = leak or overlap.sentence_on([found for found in overlaps if found not in left_out])
    raw = strategy.with_group(raw, chosen)
    drawn = splitting.drawn_splits(held)
    if drawn and chosen.clock:
        draw = strategy.time_draw(chosen, survey.censuses["train"], held)
        splitter = Splitter("train", spans, draw, drawn)
    else:
        grouping = Grouping()
        is_grouped = chosen.copies or chosen.group or survey.totals["train"].has_groups
        if drawn and is_grouped and raw.config.split == "auto":
            grouping = Grouping(census.keys, _rare_classes(raw, survey))
            survey = passes.count_groups(engine, raw.kind, parts["train"], survey, grouping)
        splitter = _random_splitter(raw, survey, held, grouping)
    line = strategy.describe(chosen, raw, held, splitter.draw)
    if left_out:
        copies = WithKeys(census.keys, overlap.shared_keys(censuses, left_out))
        splitter = replace(splitter, left_out=copies)
        line += f" {' and '.join(map(str, left_out))}; those are not trained on."
    if partial and drawn and raw.config.split == "auto":
        line += " A sample shows that much; a job decides from all rows."
    if drawn and chosen.overruled:
        leak = leak or (
            f"data.split is random, so {chosen.overruled} are both trained on and held out, "
            "which may flatter the scores."
        )
    settings = strategy.as_settings(chosen, raw, is_sure=not partial) if drawn else {}
    if left_out and settings.get("split") == "random":  # Which would train on the shared rows.
        settings["split"] = "auto"
    plans = _plans(raw, parts, survey, splitter, partial)
    return Division(raw, survey, plans, partial, {}, census, SplitReport(line, settings, leak))


def _parts(raw: RawData) -> tuple[dict[str, Sequence[Part]], bool]:
    """The parts to read, and whether they leave out some of the training source."""
    rows = raw.kind.sample_rows
    if rows is None:
        return {name: source.parts for name, source in raw.opened.items()}, False
    samples = {name: raw.kind.sample(source, rows) for name, source in raw.opened.items()}
    return {name: parts for name, (parts, _) in samples.items()}, not samples["train"][1]


def _held_out(raw: RawData, partial: bool) -> Held:
    """A sample does not have the file's row numbers."""
    return {
        name: _SAMPLED_FRACTION if partial and isinstance(part, RowRange) else part
        for name, part in splitting.held_out(raw.config, raw.fold).items()
    }


def _can_be_left_out(found: overlap.Overlap, raw: RawData, censuses: Mapping[str, Census]) -> bool:
    """Whether training can do without the shared rows, and all of them are known."""
    held_out = censuses[found.second].rows
    if found.first != "train" or raw.config.split == "random" or not held_out.is_complete:
        return False
    rows, in_held_out = censuses["train"].rows.rows_in(held_out)
    return bool(rows[in_held_out > 0].sum() <= _MOST_LEFT_OUT * rows.sum())


def _check_entities(
    raw: RawData, plan: CensusPlan, survey: Survey, censuses: Mapping[str, Census], chosen: Strategy
) -> str | None:
    """Refuse a source or a range with many known entities, or return a sentence on it."""
    entity = chosen.group or strategy.find_entity(raw, plan, survey)
    if entity is None:
        return None
    refuse = chosen.group is not None and raw.config.split != "random"
    return overlap.check_entities(censuses, entity, refuse)


def _rare_classes(raw: RawData, survey: Survey) -> dict[str, int]:
    total = survey.totals["train"]
    if not (total.labels and raw.kind.stratifies(survey.summary)):
        return {}
    few = total.usable * _RARE / len(total.labels)
    return {label: rows for label, rows in total.labels.items() if rows < few}


def _random_splitter(raw: RawData, survey: Survey, held: Held, grouping: Grouping) -> Splitter:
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
    known = list(labels) if partial and labels and raw.kind.stratifies(survey.summary) else None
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
        for number, own in enumerate(each):
            plans.append(PartPlan(name, number, parts[name][number], own, first))
            first += counts[number].rows
    return plans


def _divide_series(
    raw: RawData,
    parts: Mapping[str, Sequence[Part]],
    partial: bool,
    survey: Survey,
    census: CensusPlan | None,
) -> Division:
    assert isinstance(raw.kind, SeriesKind)
    series: dict[str, SeriesSplits] = {}
    held, window = _held_out(raw, partial), raw.config.window or 0
    for name, own in parts.items():
        chunks = (chunk for part in own for chunk in part.read() if len(chunk))
        timeline = raw.kind.timeline(chunks, series["train"].timeline.spacing if series else None)
        series[name] = SeriesSplits.of(name, timeline, held if name == "train" else {}, window)
    timeline = series["train"].timeline
    survey = replace(survey, summary=replace(survey.summary, timeline=timeline))
    plans = _for_parts({name: own.splitter() for name, own in series.items()}, parts, survey)
    report = SplitReport()
    if census:
        history = window * len(timeline.lengths)
        leak = overlap.sentence_on(overlap.check_rows(survey.censuses, census.chance, history))
        report = SplitReport(strategy.describe(Strategy(), raw, held, None), leak=leak)
    return Division(raw, survey, plans, partial, series, census, report)
