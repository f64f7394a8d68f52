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
from orchestrator.data.prepare.entities import Entity
from orchestrator.data.prepare.leak_stats import LeakStats
from orchestrator.data.prepare.sketch import Sketch
from orchestrator.data.prepare.strategy import known_share
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_TOLERATED = 0.05
"""The share of a held-out source that another may hold too, beyond what is to be expected."""
_WORTH_TELLING = 0.01
_MOST_EXPECTED = 0.45
"""No larger share is put down to a source's own duplicates, however many it has."""


class Overlap(NamedTuple):
    first: str
    second: str
    share: float
    """The share of the second split's rows that the first has too."""

    def __str__(self) -> str:
        return f"{self.share:.0%} of the rows of data.{self.second} are in data.{self.first} too"


def refuse_shared_files(loaded: Mapping[str, Any], kind_name: str, format: int) -> None:
    """Refuse a file that two splits would read, as with `train: d` and `test: d/test.csv`."""
    if len(loaded) < 2 or format < 3:
        return
    files = {split: _files(source, kind_name) for split, source in loaded.items()}
    for first, second in itertools.combinations(files, 2):
        shared = [file for place, file in files[second].items() if place in files[first]]
        if shared:
            more = f" and {len(shared) - 1:,} more" if len(shared) > 1 else ""
            raise InputError(
                f"data.{second}: {shared[0]}{more} would be read for data.{first} too, so its "
                f"scores would not be those of new data. Let data.{first} name only its own "
                f"files, as a glob can, or make data.{second} a fraction."
            )


def _files(source: Any, kind_name: str) -> dict[str, File]:
    """Return a source's files by their real paths, with links resolved."""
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


def check_rows(
    leak_stats: Mapping[str, LeakStats], chance: float, context: int = 0
) -> list[Overlap]:
    """Refuse a large overlap, and return the lesser ones that chance does not explain.

    `context` rows may be shared: a series' held-out file may begin with a window of history.
    """
    lesser = []
    for first, second in itertools.combinations(leak_stats, 2):
        earlier, later = leak_stats[first].rows, leak_stats[second].rows
        in_later, in_earlier = later.rows_in(earlier)
        sampled = min(earlier.sampled_share, later.sampled_share)
        rows = max(1, int(in_later.sum()))
        share = (np.minimum(in_later, in_earlier).sum() - context * sampled) / rows
        by_chance = not duplicates.are_copies(earlier, chance)
        expected = _expected_share(earlier, chance, by_chance)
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


def _expected_share(source: Sketch, chance: float, by_chance: bool) -> float:
    """Estimate the share of new rows that would equal a row of the source."""
    # A new row equals one of a source about as often as that source's own rows do.
    if not by_chance:
        return min(source.repeated_share, _MOST_EXPECTED)
    expected_matches = chance * source.rows.sum() / source.sampled_share
    return max(source.repeated_share, -math.expm1(-expected_matches))


def sentence_on(overlaps: Sequence[Overlap]) -> str | None:
    return f"{overlaps[0]}, which flatters its scores." if overlaps else None


def shared_keys(leak_stats: Mapping[str, LeakStats], overlaps: Sequence[Overlap]) -> Array:
    """Return the keys of the held-out rows that `data.train` may have."""
    train = leak_stats["train"].rows
    held_out = np.concatenate([leak_stats[found.second].rows.keys for found in overlaps])
    return np.intersect1d(held_out, train.keys) if train.is_complete else held_out


def check_entities(leak_stats: Mapping[str, LeakStats], entity: Entity, refuse: bool) -> str | None:
    """Refuse a held-out source with the training rows' entities, or return a sentence on it."""
    train = leak_stats["train"]
    if not entity.hints_at_target:
        return None
    for name, held_out in leak_stats.items():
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


def _follows(held_out: LeakStats, train: LeakStats) -> bool:
    """Tell whether all held-out rows come after the training rows in time, as new rows would."""
    earlier, later = train.chronology, held_out.chronology
    if not (earlier and later and len(earlier.times) and len(later.times)):
        return False
    return bool(later.times.min() >= earlier.times.max())
