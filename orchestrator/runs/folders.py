"""Choosing the folder of a new job."""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.runs import journal, layout, lock, permissions
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Folder

_SEGMENT = re.compile(r"\d{8}(\.\d{8})?\.jsonl")
_SNAPSHOT_ENTRY = re.compile(r"project-[0-9a-f]{8}|index\.json|\.\w+\.tmp")


def refuse_taken(run: Folder, also: Sequence[str] = ()) -> None:
    leftovers = _false_start(run)
    if journal.holds_run(run) and journal.FOLDER not in leftovers:
        raise InputError(
            f"{run} already holds a run. Go on with it by `orchestrator resume` or --resume, or "
            "choose another --out."
        )
    names = [*layout.OURS, *also]
    if run.exists(journal.FOLDER) and (run / journal.FOLDER).names():
        names.append(journal.FOLDER)
    if clashes := [name for name in names if name not in leftovers and run.has_entry(name)]:
        raise InputError(f"A run in {run} would overwrite its {clashes[0]}. Choose another --out.")


def clear_false_start(run: Folder) -> None:
    for name in _false_start(run):
        if name == layout.EXPERIMENT and run.exists(name) and run.read(name).strip(b"\0"):
            SetAside(run).move([name])  # The user may have put it there since.
        run.remove(name)


def _false_start(run: Folder) -> list[str]:
    """List what a job left that was killed before it began. The journal, its proof, is last."""
    code = run / layout.CODE
    copied = code.is_folder() and all(map(_SNAPSHOT_ENTRY.fullmatch, code.names()))
    left = [layout.CODE] if copied else []
    if not journal.holds_run(run):
        return left if run.exists(lock.FILE) else []
    ours = all(map(_SEGMENT.fullmatch, (run / journal.FOLDER).names()))
    if ours and not journal.has_begun(run):
        return [*left, layout.EXPERIMENT, layout.WRITTEN, journal.FOLDER]
    return []


@contextlib.contextmanager
def claimed_folder(out: str | os.PathLike[str] | None, name: str) -> Iterator[Folder]:
    """Yield a new job's folder, closed to others. Restore it if the job is refused."""
    run = _new_folder(name) if out is None else Folder.at(out)
    if not run.local:
        yield run
        return
    mode_before = run.local.stat().st_mode if out is not None and run.exists() else None
    leftovers = [file for file in (lock.FILE, layout.LOG) if not run.exists(file)]
    try:
        permissions.make_run_folder(run)
    except OSError as error:
        raise InputError(f"Cannot write to {run}: {error.strerror}.") from None
    try:
        yield run
    except InputError:
        if not (journal.holds_run(run) or lock.is_driven(run)):
            with contextlib.suppress(OSError):  # It holds something else.
                for file in leftovers:
                    run.remove(file)
                if mode_before is None:
                    run.local.rmdir()
                elif run.local.stat().st_mode != mode_before:
                    run.local.chmod(stat.S_IMODE(mode_before))
        raise


def relocated(text: str, old: str, run: Folder) -> str:
    """Update the path of a submitted job's data or store, after its folder has moved."""
    if not old or old == redact(str(run)):
        return text
    if text == layout.own_store(Folder(old)):
        return layout.own_store(run)
    place, _, options = old.partition("?")
    inside = text.removesuffix(f"?{options}").removeprefix(f"{place}/")
    return str(run / inside) if text.startswith(f"{place}/{layout.INPUTS}/") else text


def _new_folder(name: str) -> Folder:
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:60] or "run"
    first = Folder.at(f"runs/{stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    folder, count = first, 1
    while True:
        assert folder.local
        try:
            folder.local.mkdir(mode=0o770, parents=True)
        except FileExistsError:  # another command began in the same second
            count += 1
            folder = Folder(f"{first}-{count}")
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
        else:
            return folder
