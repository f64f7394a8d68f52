"""Keeping a job to the pretrained model that it began with.

A trained model holds its own weights and configuration. But a later trial, a fold or a resume reads
`model.pretrained` again, so the run folder's `pretrained/` records what that was at first.
"""

import hashlib
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator import hub
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import text_model_of
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_RECORDS = "pretrained"
_CONFIG = "config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def as_at_first(experiment: Experiment, job: Folder | None, resuming: bool) -> Experiment:
    """Pin the model to the hub's commit that the job began with. Refuse a changed folder."""
    model = text_model_of(experiment)
    if job is None or model is None or not model.pretrained:
        return experiment
    name = hashlib.sha256(json.dumps([model.pretrained, model.revision]).encode()).hexdigest()
    file = f"{_RECORDS}/{name[:16]}.json"
    now = _described(model)
    if not job.exists(file):
        job.write_json(file, now)
        return experiment
    first = job.read_json(file)
    if "files" in first and "files" in now:
        refuse_other_files(first["files"], model.pretrained, weights=not resuming)
    if first.get("commit") in (None, now.get("commit")):
        return experiment
    pinned = experiment.model.model_copy(update={"revision": first["commit"]})
    return experiment.model_copy(update={"model": pinned})


def first_files(job: Folder) -> dict[str, dict[str, str]]:
    """Return what `files_in` gave at first, for each folder that the job has read a model from."""
    names = [name for name in (job / _RECORDS).names() if name.endswith(".json")]
    records = [job.read_json(f"{_RECORDS}/{name}") for name in names]
    return {record["pretrained"]: record["files"] for record in records if "files" in record}


def files_in(folder: str) -> dict[str, str]:
    """Return the digests of a model's configuration and weights, by the names of their files."""
    return _digests(folder, hub.version_of(folder))


def refuse_other_files(first: dict[str, str], folder: str, weights: bool) -> None:
    now = files_in(folder)
    compared = sorted({*first, *now}) if weights else [_CONFIG]
    for file in compared:
        if first.get(file) != now.get(file):
            raise InputError(
                f"model.pretrained: {Path(folder, file)} has changed since this job began, so its "
                "results would not belong together. Put the old model back, name a copy of it "
                "with model.pretrained=FOLDER, or start a new run."
            )


def _described(model: hub.TextModel) -> dict[str, Any]:
    name = str(model.pretrained)
    if Path(name).is_dir():
        return {"pretrained": name, "files": files_in(name)}
    model.config()
    return {"pretrained": name, "commit": hub.commit_of(model)}


@lru_cache(maxsize=4)
def _digests(folder: str, version: object) -> dict[str, str]:
    digests = {}
    for pattern in (_CONFIG, *_WEIGHTS):
        for file in Path(folder).glob(pattern):
            with file.open("rb") as stream:
                digests[file.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digests
