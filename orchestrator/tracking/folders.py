"""Choosing the folder of a new job."""

import re
import time

from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.tracking import layout
from orchestrator.tracking.journal import holds_run


def refuse_taken(run: Folder) -> None:
    if holds_run(run):
        raise InputError(
            f"{run} already holds a run. Go on with it by `orchestrator resume`, or choose "
            "another --out."
        )
    if clashes := [name for name in layout.OURS if run.exists(name)]:
        raise InputError(f"A run in {run} would overwrite its {clashes[0]}. Choose another --out.")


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
