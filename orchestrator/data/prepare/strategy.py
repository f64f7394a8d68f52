"""Deciding how `data.train` is split: at random, by group, or by time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.data.columns.dates import doubtful_order
from orchestrator.data.prepare import chronology, duplicates, entities, sketch
from orchestrator.data.prepare.chronology import GroupStarts, TimeDraw
from orchestrator.data.prepare.draws import GroupDraw, GroupFold
from orchestrator.data.prepare.entities import Entity, Rank
from orchestrator.data.prepare.leak_stats import LeakScan, LeakStats
from orchestrator.data.prepare.passes import Survey
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.splitting import Draw, HeldOut, drawn_splits, fold_of, fractions_of
from orchestrator.data.timeline.clock import Clock
from orchestrator.errors import InputError

_NOTABLE = 0.1
"""An entity matters once this share of the rows repeats it."""


@dataclass(frozen=True)
class Strategy:
    """How to split. If no field is set, single rows are drawn at random."""

    group: Entity | None = None
    """The column whose equal values stay together."""
    clock: Clock | None = None
    """The latest rows are held out; with a `group`, the groups that begin last."""
    copies: bool = False
    """Duplicate rows stay together."""
    overruled: str | None = None
    """What `data.split: random` lets through."""


def choose(raw: RawData, scan: LeakScan, survey: Survey) -> Strategy:
    config, train = raw.config, survey.leak_stats["train"]
    given = None
    if config.group and scan.entities:
        [(column, rank)] = scan.entities.items()
        given = Entity(column, rank, train.entities[column])
    if survey.totals["train"].has_groups and not given:  # They come from an array.
        return Strategy()
    if config.split == "time" or config.time:
        return Strategy(given, scan.clock)
    # Where each class is one row over and over, keeping copies together would hold out nothing.
    can_hold_out = len(train.rows.keys) > _classes(raw, survey)
    copies = can_hold_out and duplicates.are_copies(train.rows, scan.chance)
    found = _automatic(given or find_entity(raw, scan, survey), bool(given), copies, scan, train)
    if config.split == "auto":
        return found
    if found.group and not given:
        return Strategy(overruled=f"rows of one {found.group.column!r}")
    if found.clock:
        return Strategy(given, overruled=f"rows from the same time in {found.clock}")
    if found.copies:
        return Strategy(given, overruled="duplicate rows")
    return Strategy(given)


def find_entity(raw: RawData, scan: LeakScan, survey: Survey) -> Entity | None:
    """Find the column whose rows should stay together, if there is one.

    Things such as stores that a held-out source has too are a category, which new rows will share.
    """
    leak_stats = survey.leak_stats
    entity = entities.choose(scan.entities, leak_stats["train"].entities, _classes(raw, survey))
    if entity is None or entity.rank <= Rank.EPISODE or entity.gives_target_away:
        return entity
    for name, held_out in leak_stats.items():
        if name != "train" and known_share(entity.column, leak_stats["train"], held_out) > _NOTABLE:
            return None
    return entity


def _classes(raw: RawData, survey: Survey) -> int:
    labels = survey.totals["train"].labels
    return len(labels) if labels and raw.kind.stratifies(survey.summary) else 0


def known_share(column: str, train: LeakStats, held_out: LeakStats) -> float:
    """The share of a held-out source's rows whose entity `data.train` has too."""
    if column not in held_out.entities:
        return 0.0
    rows, in_train = held_out.entities[column].rows_in(train.entities[column])
    return float(rows[in_train > 0].sum() / max(1, rows.sum()))


def _automatic(
    entity: Entity | None, is_given: bool, copies: bool, scan: LeakScan, train: LeakStats
) -> Strategy:
    times = train.chronology
    # A few repeats among IDs matter less than the time, or than many copies with IDs of their own.
    matters = entity is not None and (is_given or entity.sketch.repeated_share >= _NOTABLE)
    if not (times and scan.clock and times.orders_the_rows(scan.clock)):
        outweighs_copies = entity and entity.sketch.repeated_share >= train.rows.repeated_share
        if entity and (matters or outweighs_copies or not copies):
            return Strategy(entity)
        return Strategy(copies=copies)
    if entity is None or not matters:
        return Strategy(clock=scan.clock)
    if entity.is_short_lived(times.order):
        return Strategy(entity, scan.clock if entity.sketch.is_complete else None)
    # Each entity has rows throughout, so no split can keep both the entities and the times apart.
    is_personal = entity.rank <= Rank.EPISODE and entity.hints_at_target
    if is_given or is_personal or entity.gives_target_away:
        return Strategy(entity)
    return Strategy(clock=scan.clock)


def time_draw(strategy: Strategy, train: LeakStats, held: HeldOut) -> TimeDraw:
    clock, times, group = strategy.clock, train.chronology, strategy.group
    assert clock and times
    if times.is_doubtful:
        raise doubtful_order(f"data.time: {clock}")
    splits, shares = zip(*chronology.stretches(fractions_of(held), fold_of(held)), strict=True)
    if group is None or not group.count:
        edges = chronology.cut(times.times, times.rows_by_time, shares, f"{clock} has")
        return TimeDraw(clock, times.order, edges, np.array(splits))
    if not group.sketch.is_complete:
        raise InputError(
            f"data.group: a split by time can keep up to {sketch.MAX_KEYS:,} groups whole, and "
            f"{group.column!r} has more. Remove data.group, or data.split and data.time."
        )
    starts = GroupStarts(group.column, group.sketch.keys, group.starts(times.order))
    what = f"the groups in {group.column!r} begin at"
    edges = chronology.cut(starts.times, group.sketch.rows, shares, what)
    return TimeDraw(clock, times.order, edges, np.array(splits), starts)


def as_settings(strategy: Strategy, raw: RawData, is_sure: bool) -> dict[str, Any]:
    """Return the `data` settings that spell out the choice. `is_sure` says all rows were seen."""
    group = {"group": strategy.group.column} if strategy.group else {}
    if strategy.clock and (is_sure or not group):
        names = list(strategy.clock.roles)
        return {"split": "time", "time": names[0] if len(names) == 1 else names, **group}
    is_plain = is_sure and not (group or strategy.copies) and raw.kind_name in ("table", "text")
    return {"split": "random" if is_plain else "auto", **group}


def describe(strategy: Strategy, raw: RawData, held: HeldOut, draw: Draw | None) -> str:
    """Tell the user in one line how the data is split."""
    if not drawn_splits(held):
        if held or len(raw.opened) > 1:
            return "Split as given: the held-out rows are named in the settings."
        return "Not split: every row is trained on."
    if raw.kind_name == "series":
        return "Split by time: the latest rows of the series are held out."
    if isinstance(draw, TimeDraw):
        return _describe_time(strategy, draw, held)
    if strategy.group:
        column, count = strategy.group.column, strategy.group.count
        return f"Split by {column!r}: the rows of each of its {count:,} values stay together."
    if strategy.copies:
        return "Split at random, keeping duplicate rows together."
    if isinstance(draw, GroupDraw | GroupFold):
        return f"Split by {raw.config.group or 'groups'!r}: the rows of each group stay together."
    return "Split at random, row by row."


def _describe_time(strategy: Strategy, draw: TimeDraw, held: HeldOut) -> str:
    what = "the latest rows are held out"
    if strategy.group:
        what = f"the rows of each {strategy.group.column!r} stay together, and {what}"
    if fold_of(held):
        what += "; each fold trains on the rows before its own"
    elif len(draw.clock.roles) == 1:
        what += f", from {draw.clock.shown(draw.start_of(0))} on"
    return f"Split by time in {draw.clock}: {what}."


def with_group(raw: RawData, strategy: Strategy) -> RawData:
    """Set `data.group` to the entity column that was found, which is then no input."""
    if strategy.group is None or raw.config.group:
        return raw
    update = {"group": strategy.group.column}
    kind = replace(raw.kind, config=raw.kind.config.model_copy(update=update))
    return replace(raw, config=raw.config.model_copy(update=update), kind=kind)
