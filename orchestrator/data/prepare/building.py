"""From opened sources to shards and the manifest that describes them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.kinds.series import unused_rows
from orchestrator.data.loader.examples import Examples
from orchestrator.data.prepare import class_coverage, splitting, trained_rows
from orchestrator.data.prepare.division import Division, divide
from orchestrator.data.prepare.passes import EncodePass, Measures, Survey
from orchestrator.data.prepare.positive import with_positive_class
from orchestrator.data.prepare.quantiles import bin_edges
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.row_sets import OfClasses
from orchestrator.data.prepare.series_splitting import SeriesSplits
from orchestrator.data.prepare.trained_rows import TrainedRows
from orchestrator.errors import InputError, some
from orchestrator.storage import Folder


def build(
    raw: RawData, folder: Folder, engine: Engine, earlier: Mapping[str, TrainedRows]
) -> dict[str, Any]:
    """`earlier` has the training rows of the models that this one learns from."""
    division = trained_rows.without_learnt(divide(raw, engine), earlier, engine)
    measures, trained = trained_rows.measure(division, engine)
    if late := _late_classes(division, measures):
        sentence = f"The few rows of {some(map(repr, late), 3)} all come late, and are trained on."
        division = division.never_drawing([OfClasses(late)], sentence)
        measures, trained = trained_rows.measure(division, engine)

    raw, kind, survey = division.raw, division.raw.kind, division.survey
    series, partial, plans = division.series, division.partial, division.plans
    notes = [note for source in raw.opened.values() for note in source.notes]
    notes += _count_rows(survey, partial)
    notes += [note for own in series.values() for note in own.timeline.notes]

    train, sizes = measures.train, measures.sizes
    sizes.update({name: own.usable for name, own in survey.totals.items() if name != "train"})
    _require_rows(raw, sizes, survey.totals["train"].usable)
    classes = measures.classes if division.census and not partial else {}
    class_coverage.require_trained(classes, division.report.line)
    if classes and "validation" in survey.totals:
        classes["validation"] = survey.totals["validation"].labels or Counter()
    fitted = kind.fit(survey.summary, train)
    if raw.inherited:
        fitted = replace(fitted, encoder=raw.inherited.encoder(fitted.encoder, raw.config))
    labels = survey.totals["train"].labels
    info, about_classes = with_positive_class(
        fitted.encoder.info, raw.config.positive, labels, kind.format
    )
    notes += about_classes
    notes += _count_windows(series, Examples(info).span, raw)
    if not partial:
        notes += _never_validated(division)
        notes += _true_shares(raw, sizes, survey.totals["train"].usable)

    if raw.teacher:
        from orchestrator.data.prepare.teacher import Teacher

        dataset = raw.loaded["train"] if info.kind == "dataset" else None
        Teacher(raw.teacher, kind, info, dataset).write(division.training, folder)
    stored = {name: kind.stored_rows(rows, survey.summary) for name, rows in sizes.items()}
    encoding = EncodePass(kind, fitted.encoder, info, folder, stored, raw.seed, bool(raw.teacher))
    splits, finding = encoding.run(engine, plans)
    if finding:
        notes.append(str(finding))
    for name, rows in sizes.items():
        if rows and name not in splits:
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
        "split": asdict(division.report),
        "class_rows": classes,
        trained_rows.KEY: trained.to_json() if trained else None,
    }


def _late_classes(division: Division, measures: Measures) -> list[str]:
    labels = division.survey.totals["train"].labels
    if not (division.report.is_by_time and labels and measures.classes):
        return []
    return class_coverage.late_classes(measures.classes, labels)


def _count_rows(survey: Survey, partial: bool) -> list[str]:
    notes = []
    for name, row_counts in survey.totals.items():
        if lost := row_counts.rows - row_counts.usable:
            notes.append(
                f"data.{name}: left out {lost:,} of {row_counts.rows:,} rows for no target."
            )
    if partial:
        notes.append(f"Only {survey.totals['train'].rows:,} rows of data.train were looked at.")
    return notes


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


def _never_validated(division: Division) -> list[str]:
    raw, survey, counts = division.raw, division.survey, division.survey.totals["train"]
    if division.report.is_by_time:
        return []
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
