"""Keeping a job to the pretrained model that it began with.

A trained model holds its own weights and configuration. But a later trial, a fold or a resume reads
`model.pretrained` again, so the run folder's `pretrained/` records what that was at first.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator import hub
from orchestrator.config.experiment import Experiment
from orchestrator.config.model_data import text_model_of
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_RECORDS = "pretrained"
_CONFIG = "config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def as_at_first(experiment: Experiment, job: Folder | None, resuming: bool) -> Experiment:
    """With the hub's commit that the job began with. A folder that has changed is refused."""
    model = text_model_of(experiment)
    if job is None or model is None or not model.pretrained:
        return experiment
    name = hashlib.sha256(json.dumps([model.pretrained, model.revision]).encode()).hexdigest()
    file, now = f"{_RECORDS}/{name[:16]}.json", _described(model)
    if not job.exists(file):
        job.write_json(file, now)
        return experiment
    first = job.read_json(file)
    _refuse_other_files(first, now, weights=not resuming)
    if first.get("commit") in (None, now.get("commit")):
        return experiment
    pinned = experiment.model.model_copy(update={"revision": first["commit"]})
    return experiment.model_copy(update={"model": pinned})


def refuse_changed_folders(
    job: Folder, weights: bool, moved: Mapping[str | None, str | None] | None = None
) -> None:
    """Before a resume. `weights` matter if it may start a trial or a fold.

    `moved` has the present place of a folder, by its earlier one.
    """
    for name in (job / _RECORDS).names():
        first = job.read_json(f"{_RECORDS}/{name}") if name.endswith(".json") else {}
        if "files" not in first:
            continue
        place = (moved or {}).get(first["pretrained"]) or first["pretrained"]
        if Path(place).is_dir():
            now = _described(hub.TextModel(place))
            _refuse_other_files(first | {"pretrained": place}, now, weights)


def _described(model: hub.TextModel) -> dict[str, Any]:
    name = str(model.pretrained)
    if Path(name).is_dir():
        return {"pretrained": name, "files": _digests(name, hub.version_of(name))}
    model.config()
    return {"pretrained": name, "commit": hub.commit_of(model)}


def _refuse_other_files(first: dict[str, Any], now: dict[str, Any], weights: bool) -> None:
    before, after = first.get("files"), now.get("files")
    if before is None or after is None:
        return
    for file in sorted({*before, *after}) if weights else [_CONFIG]:
        if before.get(file) != after.get(file):
            raise InputError(
                f"model.pretrained: {Path(first['pretrained'], file)} has changed since this job "
                "began, so its results would not belong together. Put the old model back, or "
                "start a new run."
            )


@lru_cache(maxsize=4)
def _digests(folder: str, version: object) -> dict[str, str]:
    digests = {}
    for file in (file for pattern in (_CONFIG, *_WEIGHTS) for file in Path(folder).glob(pattern)):
        with file.open("rb") as stream:
            digests[file.name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digests
