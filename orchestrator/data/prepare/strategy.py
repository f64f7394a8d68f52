"""Deciding how `data.train` is split: at random, by group, or by time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.data.columns.dates import doubtful_order
from orchestrator.data.prepare import chronology, duplicates, entities, tally
from orchestrator.data.prepare.census import Census, CensusPlan
from orchestrator.data.prepare.chronology import GroupStarts, TimeDraw
from orchestrator.data.prepare.draws import GroupDraw
from orchestrator.data.prepare.entities import Entity, Rank
from orchestrator.data.prepare.folds import GroupFold
from orchestrator.data.prepare.passes import Survey
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.splitting import Draw, Held, drawn_splits, fold_of, fractions_of
from orchestrator.data.timeline.clock import Clock
from orchestrator.errors import InputError

_NOTABLE = 0.1
"""A share of the rows."""


@dataclass(frozen=True)
class Strategy:
    """With none of its fields, single rows are drawn at random."""

    group: Entity | None = None
    """The column whose equal values stay together."""
    clock: Clock | None = None
    """The latest rows are held out; with a `group`, the groups that begin last."""
    copies: bool = False
    """Duplicate rows stay together."""
    overruled: str | None = None
    """What `data.split: random` lets through."""


def choose(raw: RawData, plan: CensusPlan, survey: Survey) -> Strategy:
    config, train = raw.config, survey.censuses["train"]
    given = None
    if config.group and plan.entities:
        [(column, rank)] = plan.entities.items()
        given = Entity(column, rank, train.entities[column])
    if survey.totals["train"].has_groups and not given:  # They come from an array.
        return Strategy()
    if config.split == "time" or config.time:
        return Strategy(given, plan.clock)
    # Where each class is one row over and over, keeping copies together would hold out nothing.
    can_hold_out = len(train.rows.keys) > _classes(raw, survey)
    copies = can_hold_out and duplicates.are_copies(train.rows, plan.chance)
    found = _automatic(given or find_entity(raw, plan, survey), bool(given), copies, plan, train)
    if config.split == "auto":
        return found
    if found.group and not given:
        overruled = f"rows of one {found.group.column!r}"
    elif found.clock:
        overruled = f"rows from the same time in {found.clock}"
    else:
        overruled = "duplicate rows" if found.copies else ""
    return Strategy(given, overruled=overruled or None)


def find_entity(raw: RawData, plan: CensusPlan, survey: Survey) -> Entity | None:
    """Stores that a held-out source has too are a category, which new rows will share."""
    censuses = survey.censuses
    entity = entities.choose(plan.entities, censuses["train"].entities, _classes(raw, survey))
    if entity is None or entity.rank <= Rank.EPISODE or entity.gives_target_away:
        return entity
    held_out = (census for name, census in censuses.items() if name != "train")
    shares = (known_share(entity.column, censuses["train"], census) for census in held_out)
    return None if max(shares, default=0) > _NOTABLE else entity


def _classes(raw: RawData, survey: Survey) -> int:
    labels = survey.totals["train"].labels
    return len(labels) if labels and raw.kind.stratifies(survey.summary) else 0


def known_share(column: str, train: Census, held_out: Census) -> float:
    """The share of a held-out source's rows whose entity `data.train` has too."""
    if column not in held_out.entities:
        return 0.0
    rows, in_train = held_out.entities[column].rows_in(train.entities[column])
    return float(rows[in_train > 0].sum() / max(1, rows.sum()))


def _automatic(
    entity: Entity | None, is_given: bool, copies: bool, plan: CensusPlan, train: Census
) -> Strategy:
    times = train.chronology
    # A few repeats among IDs matter less than the time, or than many copies with IDs of their own.
    matters = entity is not None and (is_given or entity.tally.repeated_share >= _NOTABLE)
    if not (times and plan.clock and times.orders_the_rows(plan.clock)):
        outweighs_copies = entity and entity.tally.repeated_share >= train.rows.repeated_share
        if entity and (matters or outweighs_copies or not copies):
            return Strategy(entity)
        return Strategy(copies=copies)
    if entity is None or not matters:
        return Strategy(clock=plan.clock)
    if entity.is_short_lived(times.order):
        return Strategy(entity, plan.clock if entity.tally.is_complete else None)
    # Each entity has rows throughout, so no split can keep both the entities and the times apart.
    is_personal = entity.rank <= Rank.EPISODE and entity.hints_at_target
    if is_given or is_personal or entity.gives_target_away:
        return Strategy(entity)
    return Strategy(clock=plan.clock)


def time_draw(strategy: Strategy, train: Census, held: Held) -> TimeDraw:
    clock, times, group = strategy.clock, train.chronology, strategy.group
    assert clock and times
    if times.is_doubtful:
        raise doubtful_order(f"data.time: {clock}")
    splits, shares = zip(*chronology.stretches(fractions_of(held), fold_of(held)), strict=True)
    if group is None or not group.count:
        edges = chronology.cut(times.times, times.rows_by_time, shares, f"{clock} has")
        return TimeDraw(clock, times.order, edges, np.array(splits))
    if not group.tally.is_complete:
        raise InputError(
            f"data.group: a split by time can keep up to {tally.MAX_KEYS:,} groups whole, and "
            f"{group.column!r} has more. Remove data.group, or data.split and data.time."
        )
    starts = GroupStarts(group.column, group.tally.keys, group.starts(times.order))
    what = f"the groups in {group.column!r} begin at"
    edges = chronology.cut(starts.times, group.tally.rows, shares, what)
    return TimeDraw(clock, times.order, edges, np.array(splits), starts)


def as_settings(strategy: Strategy, raw: RawData, is_sure: bool) -> dict[str, Any]:
    """The `data` settings that spell out the choice. `is_sure` if all the rows were seen."""
    group = {"group": strategy.group.column} if strategy.group else {}
    if strategy.clock and (is_sure or not group):
        names = list(strategy.clock.roles)
        return {"split": "time", "time": names[0] if len(names) == 1 else names, **group}
    is_plain = is_sure and not (group or strategy.copies) and raw.kind_name in ("table", "text")
    return {"split": "random" if is_plain else "auto", **group}


def describe(strategy: Strategy, raw: RawData, held: Held, draw: Draw | None) -> str:
    """One line for the user."""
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


def _describe_time(strategy: Strategy, draw: TimeDraw, held: Held) -> str:
    what = "the latest rows are held out"
    if strategy.group:
        what = f"the rows of each {strategy.group.column!r} stay together, and {what}"
    if fold_of(held):
        what += "; each fold trains on the rows before its own"
    elif len(draw.clock.roles) == 1:
        what += f", from {draw.clock.shown(draw.start_of(0))} on"
    return f"Split by time in {draw.clock}: {what}."


def with_group(raw: RawData, strategy: Strategy) -> RawData:
    """As if `data.group` named the entity that was found, which is then no input."""
    if strategy.group is None or raw.config.group:
        return raw
    update = {"group": strategy.group.column}
    kind = replace(raw.kind, config=raw.kind.config.model_copy(update=update))
    return replace(raw, config=raw.config.model_copy(update=update), kind=kind)
