"""From opened sources to shards and the manifest that describes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.config.data import RowRange
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.kinds.base import Part, merged
from orchestrator.data.kinds.series import SeriesKind, unused_rows
from orchestrator.data.loader.examples import Examples
from orchestrator.data.prepare import passes, splitting
from orchestrator.data.prepare.passes import EncodePass, PartPlan, Survey
from orchestrator.data.prepare.quantiles import bin_edges
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.series_splitting import SeriesSplits, SeriesSplitter
from orchestrator.data.prepare.splitting import Splitter
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_SAMPLED_FRACTION = 0.2


def build(raw: RawData, folder: Folder, engine: Engine) -> dict[str, Any]:
    kind, known = raw.kind, None
    for source in raw.opened.values():
        known = merged(known, source.summary)
    parts, partial = _parts(raw)
    survey = passes.survey(engine, kind, parts, known)
    notes = [note for source in raw.opened.values() for note in source.notes]
    notes += _count_rows(survey, partial)

    series = _split_series(raw, parts, partial)
    notes += [note for own in series.values() for note in own.timeline.notes]
    splitters: Mapping[str, Splitter | SeriesSplitter]
    if series:
        splitters = {name: own.splitter() for name, own in series.items()}
        survey = replace(survey, summary=replace(survey.summary, timeline=series["train"].timeline))
    else:
        splitters = _splitters(raw, survey, partial)

    by_part: Mapping[str, Iterable[Splitter | SeriesSplitter]] = {
        name: splitter.for_parts(survey.parts[name]) for name, splitter in splitters.items()
    }
    plans = [
        PartPlan(name, number, parts[name][number], own)
        for name in by_part
        for number, own in enumerate(by_part[name])
    ]
    training = [plan for plan in plans if plan.source == "train"]
    train, sizes = passes.measure(engine, kind, survey.summary, training)
    sizes.update({name: own.usable for name, own in survey.totals.items() if name != "train"})
    _require_rows(raw, sizes, survey.totals["train"].usable)
    fitted = kind.fit(survey.summary, train)
    if raw.inherited:
        fitted = replace(fitted, encoder=raw.inherited.encoder(fitted.encoder, raw.config))
    info = fitted.encoder.info
    notes += _count_windows(series, Examples(info).span, raw)
    notes += [] if partial else _never_validated(raw, survey)
    notes += [] if partial else _true_shares(raw, sizes, survey.totals["train"].usable)

    if raw.teacher:
        from orchestrator.data.prepare.teacher import Teacher

        dataset = raw.loaded["train"] if info.kind == "dataset" else None
        Teacher(raw.teacher, kind, info, dataset).write(training, folder)
    stored = {name: kind.stored_rows(rows, survey.summary) for name, rows in sizes.items()}
    encoding = EncodePass(kind, fitted.encoder, folder, stored, raw.seed, bool(raw.teacher))
    splits, finding = encoding.run(engine, plans)
    notes += [str(finding)] * bool(finding)
    for name in (name for name in sizes if sizes[name] and name not in splits):
        raise InputError(f"data.{name}: its rows hold no text.")
    if raw.config.weight and not partial:
        _require_weight(raw.config.weight, splits)
    for own in series.values():
        splits |= {name: own.arranged(name, splits[name]) for name in own.taken}
    if info.category_sizes:
        info = replace(info, bin_edges=bin_edges(splits["train"], info.category_sizes))
        if raw.inherited:
            info = raw.inherited.with_bin_edges(info, fitted.encoder)
    return {
        "splits": {name: split.to_json() for name, split in splits.items()},
        "info": info.to_json(),
        "encoder": fitted.encoder.to_json(),
        "notes": list(dict.fromkeys([*notes, *fitted.notes])),
        "columns": fitted.columns,
    }


def _parts(raw: RawData) -> tuple[dict[str, Sequence[Part]], bool]:
    """The parts to read, and whether they leave out some of the training source."""
    rows = raw.kind.sample_rows
    if rows is None:
        return {name: source.parts for name, source in raw.opened.items()}, False
    samples = {name: raw.kind.sample(source, rows) for name, source in raw.opened.items()}
    return {name: parts for name, (parts, _) in samples.items()}, not samples["train"][1]


def _count_rows(survey: Survey, partial: bool) -> list[str]:
    notes = []
    for name, row_counts in survey.totals.items():
        if not row_counts.usable:
            raise InputError(f"data.{name} has no rows{' with a target' * bool(row_counts.rows)}.")
        if lost := row_counts.rows - row_counts.usable:
            notes.append(
                f"data.{name}: left out {lost:,} of {row_counts.rows:,} rows for no target."
            )
    if partial:
        notes.append(f"Only {survey.totals['train'].rows:,} rows of data.train were looked at.")
    return notes


def _held_out(raw: RawData, partial: bool) -> splitting.Held:
    """A sample does not have the file's row numbers."""
    return {
        name: _SAMPLED_FRACTION if partial and isinstance(part, RowRange) else part
        for name, part in splitting.held_out(raw.config, raw.fold).items()
    }


def _splitters(raw: RawData, survey: Survey, partial: bool) -> dict[str, Splitter]:
    row_counts, stratify = survey.totals["train"], raw.kind.stratifies(survey.summary)
    # A sample may lack some of the classes.
    known = list(row_counts.labels) if partial and stratify and row_counts.labels else None
    splitters = {name: Splitter(name, only_labels=known) for name in raw.opened}
    train = splitting.split_rows(_held_out(raw, partial), row_counts, stratify, raw.seed)
    return splitters | {"train": train}


def _split_series(
    raw: RawData, parts: Mapping[str, Sequence[Part]], partial: bool
) -> dict[str, SeriesSplits]:
    """By source. Nothing for other kinds of data."""
    found: dict[str, SeriesSplits] = {}
    if not isinstance(raw.kind, SeriesKind):
        return found
    for name, own in parts.items():
        chunks = (chunk for part in own for chunk in part.read() if len(chunk))
        timeline = raw.kind.timeline(chunks, found["train"].timeline.spacing if found else None)
        held = _held_out(raw, partial) if name == "train" else {}
        found[name] = SeriesSplits.of(name, timeline, held, raw.config.window or 0)
    return found


def _true_shares(raw: RawData, sizes: Counter[str], rows: int) -> list[str]:
    return [
        f"data.{name} has {sizes[name] / rows:.1%} of the rows, and not {asked:.1%}, since the "
        f"groups in {raw.config.group!r} stay whole."
        for name, asked in splitting.held_out(raw.config, raw.fold).items()
        if raw.config.group and isinstance(asked, float)
        if abs(sizes[name] / rows - asked) > 0.1 * asked
    ]


def _require_rows(raw: RawData, sizes: Counter[str], rows: int) -> None:
    if not sizes["train"]:
        raise InputError(
            f"data.validation and data.test leave none of the {rows:,} rows to train on."
            + " A series trains on the rows before them." * (raw.kind_name == "series")
        )
    unit = "group" if raw.config.group else "row"
    if raw.config.folds and not sizes["validation"]:
        raise InputError(f"data.folds: there are too few {unit}s for {raw.config.folds} folds.")
    for name in splitting.held_out(raw.config, raw.fold):
        if not sizes[name]:
            raise InputError(
                f"data.{name} gets none of the {rows:,} rows, since training keeps a {unit} of "
                f"each class. Give it a source of its own, or set data.{name} to 0."
            )


def _require_weight(column: str, splits: Mapping[str, StoredSplit]) -> None:
    for name, split in splits.items():
        if not any(block["weights"].any() for block in split.read_all()):
            raise InputError(f"data.weight: {column!r} is 0 in every row of data.{name}.")


def _never_validated(raw: RawData, survey: Survey) -> list[str]:
    counts = survey.totals["train"]
    if not (raw.config.folds and raw.kind.stratifies(survey.summary) and counts.labels):
        return []
    units = (
        Counter(label for label, _ in counts.groups.values()) if counts.groups else counts.labels
    )
    alone, unit = [name for name in units if units[name] == 1], "group" if counts.groups else "row"
    text = f"data.folds: {len(alone)} class(es) have one {unit}, which no fold validates."
    return [text] * bool(alone)


def _count_windows(series: Mapping[str, SeriesSplits], span: int, raw: RawData) -> list[str]:
    notes = []
    for source, own in series.items():
        for name in own.taken:
            if (segments := own.segments(name)).max(initial=0) >= span:
                continue
            stretch = " in its longest stretch of one series without a hole" * (len(segments) > 1)
            holes = own.timeline.notes[-1] if len(own.timeline.holes) else ""
            fold = f"data.folds: in fold {raw.fold + 1}, " * bool(raw.config.folds)
            raise InputError(
                f"{fold}data.{name} has {segments.max(initial=0):,} rows{stretch} to cut "
                f"windows from, but data.window and data.horizon need {span:,}. {holes}".strip()
            )
        notes += [f"data.{source}: {note}" for note in unused_rows(own.unused_rows(span), span)]
    return notes
