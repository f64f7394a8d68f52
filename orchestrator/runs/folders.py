"""Choosing the folder of a new job."""

import re
import time
from collections.abc import Sequence

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.runs import layout
from orchestrator.runs.journal import holds_run
from orchestrator.storage import Folder


def refuse_taken(run: Folder, also: Sequence[str] = ()) -> None:
    if holds_run(run):
        raise InputError(
            f"{run} already holds a run. Go on with it by `orchestrator resume`, or choose "
            "another --out."
        )
    if clashes := [name for name in (*layout.OURS, *also) if run.exists(name)]:
        raise InputError(f"A run in {run} would overwrite its {clashes[0]}. Choose another --out.")


def relocated(text: str, old: str, run: Folder) -> str:
    """A submitted job has its data and its store in its own folder, and they move with that."""
    if not old or old == redact(str(run)):
        return text
    if text == layout.own_store(Folder(old)):
        return layout.own_store(run)
    place, _, options = old.partition("?")
    inside = text.removesuffix(f"?{options}").removeprefix(f"{place}/")
    return str(run / inside) if text.startswith(f"{place}/{layout.INPUTS}/") else text


def new_folder(name: str) -> Folder:
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60] or "run"
    first = Folder.at(f"runs/{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    folder, count = first, 1
    while True:
        assert folder.local
        try:
            folder.local.mkdir(parents=True)
        except FileExistsError:  # another command began in the same second
            count += 1
            folder = Folder(f"{first}-{count}")
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
        else:
            return folder
