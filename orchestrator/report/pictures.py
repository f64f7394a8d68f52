"""The winner's images and clips, as data URIs."""

import re
from base64 import b64encode
from pathlib import PurePosixPath
from typing import NamedTuple

from orchestrator.report.job import JobView
from orchestrator.runs.trial_state import TrialState

MOST_BYTES = 2_000_000
"""All embedded files together may be this large."""

# A browser runs no script in an SVG file that is shown as an image.
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}
_STEP = re.compile(r"-(\d{8,})(?=\.\w+$)")


class Picture(NamedTuple):
    name: str
    source: str | None
    """The picture as a data URI, or None if it is too large to embed."""


def pictures(job: JobView) -> list[Picture]:
    if not job.best:
        return []
    found, room = [], MOST_BYTES
    for name in _chosen(job.best):
        try:
            content = job.folder(job.best).read(name)
        except FileNotFoundError:
            continue
        if len(content) > room:
            found.append(Picture(name, None))
            continue
        room -= len(content)
        found.append(Picture(name, f"data:{_type(name)};base64,{b64encode(content).decode()}"))
    return found


def _chosen(trial: TrialState) -> list[str]:
    """Choose one version of each picture: the best model's, or else the latest."""
    versions: dict[str, list[str]] = {}
    for name in filter(_type, trial.artifacts):
        versions.setdefault(_STEP.sub("", name), []).append(name)
    best = f"-{trial.best_step or 0:08d}."
    return [next((n for n in names if best in n), names[-1]) for names in versions.values()]


def _type(name: str) -> str | None:
    return _TYPES.get(PurePosixPath(name).suffix.lower())
