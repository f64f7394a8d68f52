"""Files that a job writes and that its user may edit, such as `winner.yaml` and `next.yaml`."""

import hashlib

from orchestrator.runs import layout
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Folder


def write_editable(run: Folder, name: str, content: bytes) -> None:
    """An edited file stays until the job has something else to say, and is then set aside."""
    digests = run / layout.WRITTEN
    written = digests.read(name) if digests.exists(name) else None
    if run.exists(name):
        if _digest(content) == written:
            return
        present = run.read(name)
        if present.strip(b"\0") and present != content and _digest(present) != written:
            SetAside(run).copy([name])
    run.write(name, content)
    digests.write(name, _digest(content))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
