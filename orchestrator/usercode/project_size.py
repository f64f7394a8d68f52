"""Whether each slot can have a copy of what a project holds besides its source."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.usercode.project_files import Entry, by_top_level

MOST_BYTES = 20 * 2**30
MOST_FILES = 100_000
NOTICEABLE_BYTES = 2**30
NOTICEABLE_FILES = 20_000


class Size(NamedTuple):
    bytes: int
    files: int

    @classmethod
    def of(cls, entries: Collection[Entry]) -> "Size":
        return cls(sum(entry.size for entry in entries), len(entries))

    @property
    def cost(self) -> float:
        """The cost of a copy, where 1 or more takes noticeable time."""
        return max(self.bytes / NOTICEABLE_BYTES, self.files / NOTICEABLE_FILES)


def check_size(
    entries: Mapping[str, list[Entry]], sources: Collection[str], home: str, shared: Sequence[str]
) -> list[str]:
    """Refuse a project that is too large to copy. Return a notice if copying will be slow."""
    groups: dict[str, list[Entry]] = {}
    for tree, own in entries.items():
        groups |= by_top_level((entry for entry in own if entry.path not in sources), tree)
    total = Size.of([entry for group in groups.values() for entry in group])
    room = min(MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
    is_too_large = total.bytes > room or total.files >= MOST_FILES
    if total.cost < 1 and not is_too_large:
        return []

    found = f"{total.bytes / 2**30:,.1f} GiB in {total.files:,} files besides its source"
    names = [os.path.relpath(path, home) for path in too_costly(groups, room)]
    line = ", ".join(_as_yaml(name) for name in [*shared, *names])
    advice = (
        f"If trials only read it, put `shared: [{line}]` in the experiment, and it is linked "
        "instead. With `workdir: .` all trials run in the project itself."
    )
    if is_too_large:
        raise InputError(
            f"shared: {home} holds at least {found}. That is too much to copy for trials. {advice}"
        )
    return [f"The project holds {found}. Each slot first makes a copy of that. {advice}"]


def too_costly(groups: Mapping[str, list[Entry]], room: float = MOST_BYTES) -> list[str]:
    """Return the costliest groups, without which the rest is quickly copied."""
    sizes = {path: Size.of(group) for path, group in groups.items()}
    costly, kept = [], Size(0, 0)
    for path in sorted(sizes, key=lambda path: sizes[path].cost):
        with_it = Size(kept.bytes + sizes[path].bytes, kept.files + sizes[path].files)
        if with_it.cost < 1 and with_it.bytes <= room:
            kept = with_it
        else:
            costly.append(path)
    return sorted(costly)


def _as_yaml(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z][\w./-]{2,}", name) else json.dumps(name)
