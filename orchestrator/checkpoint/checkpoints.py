"""Checkpoints: `step-N/` holds the tensors, and then a manifest with their checksums.

A checkpoint exists once its manifest does, so nothing relies on renaming a folder.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from orchestrator.checkpoint import state_tree
from orchestrator.checkpoint.model_folder import FORMAT, checksum
from orchestrator.checkpoint.weights import from_bytes, to_bytes
from orchestrator.errors import RunError
from orchestrator.storage import Damaged, Folder

MANIFEST = "checkpoint.json"
TENSORS = "state.safetensors"
BEST = "best.safetensors"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    tree: Any
    files: Mapping[str, bytes]

    def state(self) -> dict[str, Any]:
        # Copied, because tensors that are read from bytes do not own their memory.
        tensors = {k: v.clone() for k, v in from_bytes(self.files[TENSORS], TENSORS).items()}
        state: dict[str, Any] = state_tree.join(self.tree, tensors)
        return state


class Checkpoints:
    def __init__(self, folder: Folder, keep: int | Literal["all"]) -> None:
        self._folder = folder
        self._keep = keep
        found = [(int(m[1]), m[0]) for name in folder.names() if (m := _NAME.fullmatch(name))]
        self._names = [name for _, name in sorted(found)]

    def __len__(self) -> int:
        return len(self._names)

    def save(self, step: int, state: Mapping[str, Any], best: bytes | None) -> None:
        """`best` is the best model's weights, where they are older than this step."""
        tensors: dict[str, Tensor] = {}
        tree = json.dumps(state_tree.split(state, tensors))
        files = {TENSORS: to_bytes(tensors), **({BEST: best} if best else {})}
        sums = {name: checksum(content) for name, content in files.items()}
        sums["state"] = checksum(tree.encode())
        manifest = f'{{"format": {FORMAT}, "crc32": {json.dumps(sums)},\n"state": {tree}}}\n'
        name = f"step-{step:08d}"
        try:
            for file, content in {**files, MANIFEST: manifest.encode()}.items():
                self._folder.write(f"{name}/{file}", content)
        except OSError:
            with contextlib.suppress(OSError):
                self._folder.remove(name)
            raise
        self._names.append(name)
        while self._keep != "all" and len(self._names) > self._keep:
            self._folder.remove(self._names.pop(0))

    def load_latest(self, notice: Callable[[str], None]) -> Checkpoint | None:
        """The newest good one. Newer ones that are damaged are announced and removed."""
        faults: dict[str, str] = {}
        for name in reversed(self._names):
            found = _read(self._folder / name)
            if isinstance(found, Checkpoint):
                self._discard(faults, f"Going on from {name}.", notice)
                return found
            faults[name] = found
        if len(faults) == 1 and not self._folder.exists(f"{self._names[0]}/{MANIFEST}"):
            self._discard(faults, "It was the first, so the run starts again.", notice)
        elif faults:
            listed = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
            raise RunError(
                f"No checkpoint in {self._folder} is usable ({listed}). "
                "Restore one from a copy, or delete that folder to train from the start."
            )
        return None

    def _discard(self, faults: Mapping[str, str], then: str, notice: Callable[[str], None]) -> None:
        for name, fault in faults.items():
            notice(f"The checkpoint {name} is damaged: {fault}. {then}")
            self._folder.remove(name)
            self._names.remove(name)


def _read(folder: Folder) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it."""
    if not folder.exists(MANIFEST):
        return "it was not written to the end"
    try:
        manifest = folder.read_versioned(MANIFEST, FORMAT)
        sums, tree = manifest["crc32"], manifest["state"]
        files = {name: folder.read(name) for name in (TENSORS, BEST) if name in sums}
        contents = {**files, "state": json.dumps(tree).encode()}
        wrong = [name for name, expected in sums.items() if checksum(contents[name]) != expected]
    except FileNotFoundError:
        return "a file is missing"
    except (Damaged, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    return f"the checksum of {wrong[0]} is wrong" if wrong else Checkpoint(tree, files)
