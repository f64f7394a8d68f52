"""Splitting and encoding opened sources into shards, and the manifest that describes them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.kinds.base import Encoder
from orchestrator.data.kinds.series import unused_rows
from orchestrator.data.loader.examples import Examples
from orchestrator.data.prepare import classes, splitting, trained_rows
from orchestrator.data.prepare.classes import ClassRows
from orchestrator.data.prepare.passes import EncodePass, Measures
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.series_splitting import SeriesSplits
from orchestrator.data.prepare.split_plan import SplitPlan, plan_split
from orchestrator.data.prepare.splitting import OfClasses
from orchestrator.data.prepare.trained_rows import TrainedRows
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError, some
from orchestrator.storage import Folder

MOST_BIN_EDGES = 257
_SAMPLE_SHARDS = 8
_SAMPLE_ROWS = 200_000


def build(
    raw: RawData, folder: Folder, engine: Engine, earlier: Mapping[str, TrainedRows]
) -> dict[str, Any]:
    """Write the shards into `folder`, and return their manifest.

    `earlier` has the training rows of the models that this one learns from.
    """
    split_plan, measures, trained = _split_and_measure(raw, engine, earlier)
    raw, survey = split_plan.raw, split_plan.survey

    sizes = measures.sizes
    for name, counts in survey.totals.items():
        if name != "train":
            sizes[name] += counts.usable
    _require_rows(raw, sizes, survey.totals["train"].usable)
    class_rows = _checked_class_rows(split_plan, measures)

    fitted = raw.kind.fit(survey.summary, measures.train)
    encoder = fitted.encoder
    if raw.inherited:
        encoder = raw.inherited.encoder(encoder, raw.config)
    info, class_notes = classes.with_positive_class(
        encoder.info, raw.config.positive, survey.totals["train"].labels, raw.kind.format
    )

    notes = _reading_notes(split_plan) + class_notes
    notes += _check_windows(split_plan.series, Examples(info).span, raw)
    if not split_plan.partial:
        notes += _notes_on_unvalidated_classes(split_plan)
        notes += _notes_on_split_sizes(raw, sizes, survey.totals["train"].usable)

    splits, encoding_notes = _write_shards(split_plan, encoder, info, sizes, folder, engine)
    notes += encoding_notes
    notes += fitted.notes
    if info.category_sizes:
        info = replace(info, bin_edges=bin_edges(splits["train"], info.category_sizes))
        if raw.inherited:
            info = raw.inherited.with_bin_edges(info, encoder)
    return {
        "splits": {name: split.to_json() for name, split in splits.items()},
        "info": info.to_json(),
        "encoder": encoder.to_json(),
        "notes": list(dict.fromkeys(notes)),
        "columns": fitted.columns,
        "split": asdict(split_plan.report),
        "class_rows": class_rows,
        trained_rows.KEY: trained.to_json() if trained else None,
    }


def _split_and_measure(
    raw: RawData, engine: Engine, earlier: Mapping[str, TrainedRows]
) -> tuple[SplitPlan, Measures, TrainedRows | None]:
    """Plan the split and measure its training rows, again if a small class has none of them."""
    split_plan = trained_rows.without_learnt(plan_split(raw, engine), earlier, engine)
    measures, trained = trained_rows.measure(split_plan, engine)
    labels = split_plan.survey.totals["train"].labels
    if split_plan.report.is_by_time and labels and measures.classes:
        late = classes.late_classes(measures.classes, labels)
        if late:
            names = some(map(repr, late), 3)
            sentence = f"The few rows of {names} all come late, and are trained on."
            split_plan = split_plan.never_drawing([OfClasses(late)], sentence)
            measures, trained = trained_rows.measure(split_plan, engine)
    return split_plan, measures, trained


def _write_shards(
    split_plan: SplitPlan,
    encoder: Encoder,
    info: DataInfo,
    sizes: Mapping[str, int],
    folder: Folder,
    engine: Engine,
) -> tuple[dict[str, StoredSplit], list[str]]:
    """Encode all rows. Return the stored splits, and the encoder's notes."""
    raw, kind = split_plan.raw, split_plan.raw.kind
    if raw.teacher:
        from orchestrator.data.prepare.teacher import Teacher

        dataset = raw.loaded["train"] if info.kind == "dataset" else None
        Teacher(raw.teacher, kind, info, dataset).write(split_plan.training, folder)
    stored = {
        name: kind.stored_rows(rows, split_plan.survey.summary) for name, rows in sizes.items()
    }
    encoding = EncodePass(kind, encoder, info, folder, stored, raw.seed, bool(raw.teacher))
    splits, finding = encoding.run(engine, split_plan.plans)

    for name, rows in sizes.items():
        if rows and name not in splits:
            raise InputError(f"data.{name}: its rows hold no text.")
    if raw.config.weight and not split_plan.partial:
        _require_weight(raw.config.weight, splits)
    for series in split_plan.series.values():
        for name in series.taken:
            splits[name] = series.arranged(name, splits[name])
    return splits, [str(finding)] if finding else []


def _checked_class_rows(split_plan: SplitPlan, measures: Measures) -> ClassRows:
    """Return each split's rows of each class, and refuse a class that has no training row."""
    if not split_plan.scan or split_plan.partial or not measures.classes:
        return {}
    class_rows = dict(measures.classes)
    classes.require_trained(class_rows, split_plan.report.line)
    if "validation" in split_plan.survey.totals:
        class_rows["validation"] = split_plan.survey.totals["validation"].labels or Counter()
    return class_rows


def _require_rows(raw: RawData, sizes: Counter[str], rows: int) -> None:
    if not sizes["train"]:
        message = f"data.validation and data.test leave none of the {rows:,} rows to train on."
        if raw.kind_name == "series":
            message += " A series trains on the rows before them."
        raise InputError(message)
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


def _check_windows(series: Mapping[str, SeriesSplits], span: int, raw: RawData) -> list[str]:
    """Refuse a split that is too short for a window. Return notes on the rows that are in none."""
    notes = []
    for source, splits in series.items():
        for name in splits.taken:
            if splits.segments(name).max(initial=0) < span:
                raise _too_short_for_a_window(splits, name, span, raw)
        for note in unused_rows(splits.unused_rows(span), span):
            notes.append(f"data.{source}: {note}")
    return notes


def _too_short_for_a_window(splits: SeriesSplits, name: str, span: int, raw: RawData) -> InputError:
    segments = splits.segments(name)
    message = f"data.{name} has {segments.max(initial=0):,} rows"
    if raw.config.folds:
        message = f"data.folds: in fold {raw.fold + 1}, {message}"
    if len(segments) > 1:
        message += " in its longest stretch of one series without a hole"
    message += f" to cut windows from, but data.window and data.horizon need {span:,}."
    if len(splits.timeline.holes):
        message += f" {splits.timeline.notes[-1]}"
    return InputError(message)


def _reading_notes(split_plan: SplitPlan) -> list[str]:
    """Say what reading the sources has assumed or left out."""
    totals = split_plan.survey.totals
    notes: list[str] = []
    for source in split_plan.raw.opened.values():
        notes += source.notes
    for name, counts in totals.items():
        lost = counts.rows - counts.usable
        if lost:
            notes.append(f"data.{name}: left out {lost:,} of {counts.rows:,} rows for no target.")
    if split_plan.partial:
        notes.append(f"Only {totals['train'].rows:,} rows of data.train were looked at.")
    for series in split_plan.series.values():
        notes += series.timeline.notes
    return notes


def _notes_on_split_sizes(raw: RawData, sizes: Counter[str], rows: int) -> list[str]:
    """Say where whole groups make a split a tenth larger or smaller than was asked."""
    if not raw.config.group:
        return []
    notes = []
    for name, asked in splitting.fractions_of(splitting.held_out(raw.config, raw.fold)).items():
        share = sizes[name] / rows
        if abs(share - asked) > 0.1 * asked:
            notes.append(
                f"data.{name} has {share:.1%} of the rows, and not {asked:.1%}, since the "
                f"groups in {raw.config.group!r} stay whole."
            )
    return notes


def _notes_on_unvalidated_classes(split_plan: SplitPlan) -> list[str]:
    raw, survey = split_plan.raw, split_plan.survey
    counts = survey.totals["train"]
    if split_plan.report.is_by_time or not raw.config.folds:
        return []
    if not (raw.kind.stratifies(survey.summary) and counts.labels):
        return []
    if counts.groups:
        unit = "group"
        class_sizes = Counter(label for label, _ in counts.groups.values())
    else:
        unit = "row"
        class_sizes = counts.labels
    single = sum(size == 1 for size in class_sizes.values())
    if not single:
        return []
    return [f"data.folds: {single} class(es) have one {unit}, which no fold validates."]


def bin_edges(train: StoredSplit, category_sizes: tuple[int, ...]) -> tuple[tuple[float, ...], ...]:
    """Compute `DataInfo.bin_edges` from a sample of the training rows. A category has none."""
    shards = _evenly_spaced(len(train.shards), _SAMPLE_SHARDS)
    samples = []
    for shard in shards.tolist():
        inputs = blocks.from_arrow(train.read(shard), train.layout)["inputs"]
        samples.append(inputs[_evenly_spaced(len(inputs), _SAMPLE_ROWS // len(shards))])
    columns = np.concatenate(samples).reshape(-1, len(category_sizes)).T
    return tuple(
        () if size else tuple(_quantiles(column).tolist())
        for column, size in zip(columns, category_sizes, strict=True)
    )


def _quantiles(column: Array) -> Array:
    """Return quantiles for which no value counts for more than one bin.

    A column that is mostly 0 would otherwise have few edges left for its other values.
    """
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= MOST_BIN_EDGES:
        return values
    rows_per_bin = float(len(column))
    for _ in range(20):  # A bin gets smaller as the common values are cut down to its size.
        rows_per_bin = np.minimum(counts, rows_per_bin).sum() / (MOST_BIN_EDGES - 1)
    totals = np.minimum(counts, rows_per_bin).cumsum()
    places = np.searchsorted(totals, np.linspace(totals[0], totals[-1], MOST_BIN_EDGES))
    return np.unique(values[places])


def _evenly_spaced(length: int, most: int) -> Array:
    return np.linspace(0, length - 1, min(length, most)).round().astype(np.int64)
