"""Refusing held-out sources that hold what the model is trained on."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orchestrator.data.io.blocks import Array
from orchestrator.data.io.files import File, find_files
from orchestrator.data.kinds.image_sources import list_images
from orchestrator.data.prepare import duplicates
from orchestrator.data.prepare.census import Census
from orchestrator.data.prepare.entities import Entity
from orchestrator.data.prepare.strategy import known_share
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_TOLERATED = 0.05
"""The share of a held-out source that another may hold too, beyond what is to be expected."""
_WORTH_TELLING = 0.01
_MOST_EXPECTED = 0.45
"""However many duplicates a source has."""


class Overlap(NamedTuple):
    first: str
    second: str
    share: float
    """Of the rows of the second split, those that the first has too."""

    def __str__(self) -> str:
        return f"{self.share:.0%} of the rows of data.{self.second} are in data.{self.first} too"


def refuse_shared_files(loaded: Mapping[str, Any], kind_name: str, format: int) -> None:
    """Such as `train: d` with `test: d/test.csv`. Earlier formats go on as they began."""
    if len(loaded) < 2 or format < 3:
        return
    files = {split: _files(source, kind_name) for split, source in loaded.items()}
    for first, second in itertools.combinations(files, 2):
        if shared := [file for place, file in files[second].items() if place in files[first]]:
            more = f" and {len(shared) - 1:,} more" if len(shared) > 1 else ""
            raise InputError(
                f"data.{second}: {shared[0]}{more} would be read for data.{first} too, so its "
                f"scores would not be those of new data. Let data.{first} name only its own "
                f"files, as a glob can, or make data.{second} a fraction."
            )


def _files(source: Any, kind_name: str) -> dict[str, File]:
    """By where each really lies."""
    if not isinstance(source, str):
        return {}
    files = [file for file, _ in list_images(source)] if kind_name == "images" else []
    try:
        files = files or find_files(source)
    except InputError:  # A folder of another kind, such as one of tokens.
        files = [File(Folder.at(source).location)]
    return {_real_place(file): file for file in files}


def _real_place(file: File) -> str:
    path = Folder(file.location).local
    return str(path.resolve() if path else file)


def check_rows(censuses: Mapping[str, Census], chance: float, context: int = 0) -> list[Overlap]:
    """Refuse a large overlap, and return the lesser ones that chance does not explain.

    `context` rows may be shared: a series' held-out file may begin with a window of history.
    """
    lesser = []
    for first, second in itertools.combinations(censuses, 2):
        earlier, later = censuses[first].rows, censuses[second].rows
        own, in_earlier = later.rows_in(earlier)
        sampled = min(earlier.sampled_share, later.sampled_share)
        rows = max(1, int(own.sum()))
        share = (np.minimum(own, in_earlier).sum() - context * sampled) / rows
        # A new row equals one of a source about as often as that source's own rows do.
        expected = earlier.repeated_share
        by_chance = not duplicates.are_copies(earlier, chance)
        if not by_chance:
            expected = min(expected, _MOST_EXPECTED)
        elif chance:
            expected = max(
                expected, -math.expm1(-chance * earlier.rows.sum() / earlier.sampled_share)
            )
        noise = 3 * math.sqrt(expected * (1 - expected) / rows)
        found = Overlap(first, second, float(share))
        if share > expected + noise + _TOLERATED:
            raise InputError(
                f"{found}, so its scores would not be those of new data. Remove them from one of "
                f"the two, or make data.{second} a fraction of data.train."
            )
        if share >= _WORTH_TELLING and not (by_chance and expected):
            lesser.append(found)
    return lesser


def sentence_on(overlaps: Sequence[Overlap]) -> str | None:
    return f"{overlaps[0]}, which flatters its scores." if overlaps else None


def shared_keys(censuses: Mapping[str, Census], overlaps: Sequence[Overlap]) -> Array:
    """The keys of the held-out rows that `data.train` may have."""
    train = censuses["train"].rows
    held_out = np.concatenate([censuses[found.second].rows.keys for found in overlaps])
    return np.intersect1d(held_out, train.keys) if train.is_complete else held_out


def check_entities(censuses: Mapping[str, Census], entity: Entity, refuse: bool) -> str | None:
    """Refuse a held-out source with the training rows' entities, or return a sentence on it."""
    train = censuses["train"]
    if not entity.hints_at_target:
        return None
    for name, held_out in censuses.items():
        share = known_share(entity.column, train, held_out)
        if name == "train" or share < _WORTH_TELLING or _follows(held_out, train):
            continue
        said = f"{share:.0%} of the rows of data.{name} have a {entity.column!r} of data.train"
        if refuse and share > _TOLERATED:
            raise InputError(
                f"{said}, so its scores would not hold for new ones. Give each to one split, or "
                f"make data.{name} a fraction. If the model is meant for the known ones, set "
                "data.split to random."
            )
        return f"{said}, so its scores do not hold for new ones."
    return None


def _follows(held_out: Census, train: Census) -> bool:
    """Whether it was cut off by time, as new rows would be."""
    earlier, later = train.chronology, held_out.chronology
    if not (earlier and later and len(earlier.times) and len(later.times)):
        return False
    return bool(later.times.min() >= earlier.times.max())
