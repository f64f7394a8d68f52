"""Files that a job writes and that its user may edit, such as `winner.yaml` and `next.yaml`."""

import hashlib

from orchestrator.runs import layout
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Folder


def write_editable(run: Folder, name: str, content: bytes, *, keep_edits: bool = True) -> None:
    """Write a file, and first set aside the user's edited version of it.

    With `keep_edits` it stays in its place until the job has something else to write there.
    """
    digests = run / layout.WRITTEN
    written = digests.read(name) if digests.exists(name) else None
    present = run.read(name) if run.exists(name) else b""
    edited = bool(present.strip(b"\0 \n")) and _digest(present) != written
    if edited and keep_edits and _digest(content) == written:
        return
    if present != content:
        if edited:
            SetAside(run).copy([name])
        run.write(name, content)
    if _digest(content) != written:
        digests.write(name, _digest(content))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
