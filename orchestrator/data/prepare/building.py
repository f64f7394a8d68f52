"""From opened sources to shards and the manifest that describes them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.data.io.engines import Engine
from orchestrator.data.kinds.base import Part, merged
from orchestrator.data.loader.examples import Examples
from orchestrator.data.prepare import passes, splitting
from orchestrator.data.prepare.passes import EncodePass, PartPlan, Survey
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.splitting import Splitter
from orchestrator.datainfo import DataInfo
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

    plans = [
        PartPlan(name, number, parts[name][number], own)
        for name, splitter in _splitters(raw, survey, partial).items()
        for number, own in enumerate(splitter.for_parts(survey.parts[name]))
    ]
    training = [plan for plan in plans if plan.source == "train"]
    train, sizes = passes.measure(engine, kind, survey.summary, training)
    sizes.update({name: own.usable for name, own in survey.totals.items() if name != "train"})
    _require_rows(raw, sizes, survey.totals["train"].usable)
    fitted = kind.fit(survey.summary, train)
    info = fitted.encoder.info
    _require_windows(info, sizes)

    if raw.teacher:
        from orchestrator.data.prepare.teacher import Teacher

        dataset = raw.loaded["train"] if info.kind == "dataset" else None
        Teacher(raw.teacher, kind, info, dataset).write(training, folder)
    encoding = EncodePass(kind, fitted.encoder, folder, sizes, raw.seed, bool(raw.teacher))
    splits = encoding.run(engine, plans)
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


def _splitters(raw: RawData, survey: Survey, partial: bool) -> dict[str, Splitter]:
    held, row_counts = splitting.held_out(raw.config), survey.totals["train"]
    stratify = raw.kind.stratifies(survey.summary)
    known = None
    if partial:
        # A sample has neither the file's row numbers nor, perhaps, all of its classes.
        held = {
            n: part if isinstance(part, float) else _SAMPLED_FRACTION for n, part in held.items()
        }
        known = list(row_counts.labels) if stratify and row_counts.labels else None
    splitters = {name: Splitter(name, only_labels=known) for name in raw.opened}
    if window := raw.config.window:
        return splitters | {"train": splitting.split_series(held, row_counts.rows, window)}
    return splitters | {"train": splitting.split_rows(held, row_counts, stratify, raw.seed)}


def _require_rows(raw: RawData, sizes: Counter[str], rows: int) -> None:
    if not sizes["train"]:
        raise InputError(
            f"data.validation and data.test leave none of the {rows:,} rows to train on."
            + " A series trains on the rows before them." * (raw.kind_name == "series")
        )
    for name in splitting.held_out(raw.config):
        if not sizes[name]:
            unit = "group" if raw.config.group else "row"
            raise InputError(
                f"data.{name} gets none of the {rows:,} rows, since training keeps a {unit} of "
                f"each class. Give it a source of its own, or set data.{name} to 0."
            )


def _require_windows(info: DataInfo, sizes: Counter[str]) -> None:
    span = Examples(info).span
    for name, rows in sizes.items():
        if rows < span:
            raise InputError(
                f"data.{name} has {rows:,} rows to cut windows from, but data.window and "
                f"data.horizon need {span:,}."
            )
