"""The rows that a teacher, or the model of `train.init_from`, was trained on."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orchestrator.checkpoint.model_folder import DESCRIPTION, WEIGHTS, read_description
from orchestrator.config import yaml_io
from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.experiment import Experiment
from orchestrator.data.io.engines import Engine
from orchestrator.data.prepare import passes, trained_rows
from orchestrator.data.prepare.census import CensusPlan
from orchestrator.data.prepare.division import divide
from orchestrator.data.prepare.raw_data import RawData
from orchestrator.data.prepare.trained_rows import TrainedRows
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.journal import holds_run, read_events
from orchestrator.storage import Folder


def rows_of(experiment: Experiment, raw: RawData, engine: Engine) -> dict[str, TrainedRows]:
    """By the setting that names each model. One whose rows are unknown is left out."""
    if raw.kind.format < 3:
        return {}
    models = {"train.distill.teacher": raw.teacher}
    if raw.inherited and experiment.train.init_from:
        models["train.init_from"] = _model_at(Folder.at(experiment.train.init_from.path))
    found = {key: _trained_rows(model, engine) for key, model in models.items() if model}
    return {key: rows for key, rows in found.items() if rows}


def _model_at(place: Folder) -> Folder | None:
    folders = [place.parent] if place.name == WEIGHTS else [place / layout.BEST, place]
    return next((folder for folder in folders if folder.exists(DESCRIPTION)), None)


def _trained_rows(model: Folder, engine: Engine) -> TrainedRows | None:
    preprocessing = read_description(model).get("preprocessing") or {}
    if stored := preprocessing.get(trained_rows.KEY):
        return TrainedRows(**stored)
    try:
        raw = _data_of_its_run(model, preprocessing) if "encoder" in preprocessing else None
        return _split_again(raw, engine) if raw else None
    except InputError:  # Its data is gone.
        return None


def _data_of_its_run(model: Folder, preprocessing: Mapping[str, Any]) -> RawData | None:
    """A model of format 1 or 2 has no record. Its run's files show it, if they are unchanged."""
    fold = re.fullmatch(r"fold(\d+)", model.name)
    run = model.parent.parent if fold else model.parent
    if not (holds_run(run) and run.exists(layout.EXPERIMENT)):
        return None
    settings = yaml_io.parse(run.read(layout.EXPERIMENT).decode(), layout.EXPERIMENT)
    given = {key: settings["data"].get(key) for key in ("train", "validation", "test")}
    data = DataConfig(**given, **preprocessing["settings"])
    if any(map(is_function, data.sources().values())):
        return None
    raw = RawData.of(data, settings.get("seed", 0), None, None, preprocessing["format"])
    used = [event["fingerprint"] for event in read_events(run) if event.get("event") == "data"]
    if raw.fingerprint() not in used:
        return None
    return replace(raw, fold=int(fold[1]) - 1 if fold else 0)


def _split_again(raw: RawData, engine: Engine) -> TrainedRows | None:
    division, census = divide(raw, engine), CensusPlan.of(raw)
    censuses = passes.census_of_splits(engine, raw.kind, census, division.training)
    survey = replace(division.survey, censuses=censuses)
    return trained_rows.measure(replace(division, survey=survey, census=census), engine)[1]
