"""From opened sources to shards and the manifest that describes them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.data.io.engines import Engine
from orchestrator.data.kinds.base import Part, merged
from orchestrator.data.loader.examples import Examples
from orchestrator.data.prepare import passes, splitting
from orchestrator.data.prepare.inputs import Inputs
from orchestrator.data.prepare.passes import Encoding, Job, Survey
from orchestrator.data.prepare.splitting import Splitter
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_SAMPLED_FRACTION = 0.2


def build(inputs: Inputs, folder: Folder, engine: Engine) -> dict[str, Any]:
    kind, known = inputs.kind, None
    for source in inputs.opened.values():
        known = merged(known, source.summary)
    parts, partial = _parts(inputs)
    survey = passes.survey(engine, kind, parts, known)
    notes = [note for source in inputs.opened.values() for note in source.notes]
    notes += _count_rows(survey, partial)

    jobs = _jobs(parts, _splitters(inputs, survey, partial), survey)
    training = [job for job in jobs if job.source == "train"]
    train, sizes = passes.measure(engine, kind, survey.summary, training)
    sizes.update({name: own.usable for name, own in survey.totals.items() if name != "train"})
    _require_rows(inputs, sizes, survey.totals["train"].usable)
    fitted = kind.fit(survey.summary, train)
    info = fitted.encoder.info
    _require_windows(info, sizes)

    if inputs.teacher:
        from orchestrator.data.prepare.teacher import Teacher

        dataset = inputs.loaded["train"] if info.kind == "dataset" else None
        Teacher(inputs.teacher, kind, info, dataset).write(training, folder)
    encoding = Encoding(kind, fitted.encoder, folder, sizes, inputs.seed, bool(inputs.teacher))
    splits = encoding.run(engine, jobs)
    return {
        "splits": {name: split.to_json() for name, split in splits.items()},
        "info": info.to_json(),
        "encoder": fitted.encoder.to_json(),
        "notes": list(dict.fromkeys([*notes, *fitted.notes])),
        "columns": fitted.columns,
    }


def _parts(inputs: Inputs) -> tuple[dict[str, Sequence[Part]], bool]:
    """The parts to read, and whether they leave out some of the training source."""
    rows = inputs.kind.sample_rows
    if rows is None:
        return {name: source.parts for name, source in inputs.opened.items()}, False
    samples = {name: inputs.kind.sample(source, rows) for name, source in inputs.opened.items()}
    return {name: parts for name, (parts, _) in samples.items()}, not samples["train"][1]


def _count_rows(survey: Survey, partial: bool) -> list[str]:
    notes = []
    for name, census in survey.totals.items():
        if not census.usable:
            raise InputError(f"data.{name} has no rows{' with a target' * bool(census.rows)}.")
        if lost := census.rows - census.usable:
            notes.append(f"data.{name}: left out {lost:,} of {census.rows:,} rows for no target.")
    if partial:
        notes.append(f"Only {survey.totals['train'].rows:,} rows of data.train were looked at.")
    return notes


def _splitters(inputs: Inputs, survey: Survey, partial: bool) -> dict[str, Splitter]:
    held, census = splitting.held_out(inputs.config), survey.totals["train"]
    stratify = inputs.kind.stratifies(survey.summary)
    known = None
    if partial:
        # A sample has neither the file's row numbers nor, perhaps, all of its classes.
        held = {
            n: part if isinstance(part, float) else _SAMPLED_FRACTION for n, part in held.items()
        }
        known = list(census.labels) if stratify and census.labels else None
    splitters = {name: Splitter(name, only_labels=known) for name in inputs.opened}
    if window := inputs.config.window:
        return splitters | {"train": splitting.split_series(held, census.rows, window)}
    return splitters | {"train": splitting.split_rows(held, census, stratify, inputs.seed)}


def _jobs(
    parts: Mapping[str, Sequence[Part]], splitters: Mapping[str, Splitter], survey: Survey
) -> list[Job]:
    jobs = []
    for name, splitter in splitters.items():
        placed = zip(parts[name], splitter.places(survey.parts[name]), strict=True)
        jobs += [Job(name, n, part, splitter, place) for n, (part, place) in enumerate(placed)]
    return jobs


def _require_rows(inputs: Inputs, sizes: Counter[str], rows: int) -> None:
    if not sizes["train"]:
        raise InputError(
            f"data.validation and data.test leave none of the {rows:,} rows to train on."
            + " A series trains on the rows before them." * (inputs.kind_name == "series")
        )
    for name in splitting.held_out(inputs.config):
        if not sizes[name]:
            unit = "group" if inputs.config.group else "row"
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
