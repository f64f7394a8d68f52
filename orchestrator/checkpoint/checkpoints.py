"""Checkpoints: `step-N/` holds the tensors, and then a manifest with their checksums.

A checkpoint exists once its manifest does, so nothing relies on renaming a folder.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from orchestrator.checkpoint import state_tree
from orchestrator.checkpoint.model_folder import FORMAT, FORMAT_WITH_PARTS, checksum
from orchestrator.checkpoint.shards import Shard, read_rows
from orchestrator.checkpoint.weights import from_bytes, to_bytes
from orchestrator.errors import RunError
from orchestrator.storage import Damaged, Folder

MANIFEST = "checkpoint.json"
TENSORS = "state.safetensors"
BEST = "best.safetensors"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    tree: Any
    files: Mapping[str, bytes]
    shard_files: list[str] = field(default_factory=list)
    shard_rows: Mapping[str, int] = field(default_factory=dict)
    """The number of rows of each sharded tensor as a whole."""

    def state(self, rank: int | None = None, workers: int = 1) -> dict[str, Any]:
        """Return the state. Given a rank and a worker count, sharded tensors come as `Shard`s."""
        # Copied, because tensors that are read from bytes do not own their memory.
        tensors: dict[str, Any] = from_bytes(self.files[TENSORS], TENSORS)
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        rows = self.shard_rows
        parts = read_rows(self.folder, self.shard_files, rows, rank or 0, workers)
        for name, part in parts.items():
            tensors[name] = part if rank is None else Shard(part, rows[name])
        state: dict[str, Any] = state_tree.join(self.tree, tensors)
        return state


def name_of(step: int) -> str:
    return f"step-{step:08d}"


def write_shards(folder: Folder, step: int, state: Mapping[str, Any], file: str) -> dict[str, str]:
    """Write one worker's part of a checkpoint, and return the file with its checksum."""
    tensors: dict[str, Any] = {}
    state_tree.split(state, tensors)
    content = to_bytes({name: v.part for name, v in tensors.items() if isinstance(v, Shard)})
    folder.write(f"{name_of(step)}/{file}", content)
    return {file: checksum(content)}


class Checkpoints:
    def __init__(self, folder: Folder, keep: int | Literal["all"]) -> None:
        self._folder = folder
        self._keep = keep
        found = []
        for name in folder.names():
            if match := _NAME.fullmatch(name):
                found.append((int(match[1]), name))
        self._names = [name for _, name in sorted(found)]

    def __len__(self) -> int:
        return len(self._names)

    def prepare(
        self,
        step: int,
        state: Mapping[str, Any],
        best: bytes | None,
        shard_sums: Mapping[str, str] | None = None,
        beside: Mapping[str, bytes] | None = None,
    ) -> Callable[[], None]:
        """Copy the state, and return a function that writes the checkpoint.

        `best` is the best model's weights, where they are older than this step. `shard_sums` is
        what `write_shards` has returned to all the workers, by rank. `beside` has further files
        for the checkpoint's folder.
        """
        found: dict[str, Tensor | Shard] = {}
        tree = json.dumps(state_tree.split(state, found))
        tensors = {name: value for name, value in found.items() if isinstance(value, Tensor)}
        rows = {name: value.rows for name, value in found.items() if isinstance(value, Shard)}
        files = {TENSORS: to_bytes(tensors)}
        if best:
            files[BEST] = best
        version = FORMAT_WITH_PARTS if rows or "frozen" in state else FORMAT

        def write() -> None:
            sums = {name: checksum(content) for name, content in files.items()}
            sums["state"] = checksum(tree.encode())
            described: dict[str, Any] = {"format": version, "crc32": sums}
            if rows:
                described["shards"] = {"crc32": shard_sums, "rows": rows}
            # The state is JSON text already, so it goes in before the closing brace.
            manifest = f'{json.dumps(described)[:-1]},\n"state": {tree}}}\n'
            self._write(name_of(step), {**files, **(beside or {}), MANIFEST: manifest.encode()})

        return write

    def _write(self, name: str, files: Mapping[str, bytes]) -> None:
        try:
            for file, content in files.items():
                self._folder.write(f"{name}/{file}", content)
        except OSError:
            with contextlib.suppress(OSError):
                self._folder.remove(name)
            raise
        self._names.append(name)
        if self._keep == "all" or len(self._names) <= self._keep:
            return
        (self._folder / name).sync()  # before an older one is given up for it
        while len(self._names) > self._keep:
            self._folder.remove(self._names.pop(0))

    def load_latest(self, notice: Callable[[str], None]) -> Checkpoint | None:
        """Load the newest sound checkpoint. Newer, damaged ones are announced and removed."""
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


class BackgroundWriter:
    """Runs one write at a time. Its error is raised in the caller's thread, at a later call."""

    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        self.wait()
        thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = thread.submit(write)
        thread.shutdown(wait=False)

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()


def _read(folder: Folder) -> Checkpoint | str:
    """Return the checkpoint, or a text that says what is wrong with it."""
    if not folder.exists(MANIFEST):
        return "it was not written to the end"
    try:
        manifest = folder.read_versioned(MANIFEST, FORMAT_WITH_PARTS)
        sums, tree = manifest["crc32"], manifest["state"]
        files = {name: folder.read(name) for name in (TENSORS, BEST) if name in sums}
        contents = {**files, "state": json.dumps(tree).encode()}
        wrong = [name for name, expected in sums.items() if checksum(contents[name]) != expected]
        shards = manifest.get("shards", {"crc32": {}, "rows": {}})
        wrong += [
            name
            for name, expected in shards["crc32"].items()
            if checksum(folder.read(name)) != expected
        ]
    except FileNotFoundError:
        return "a file is missing"
    except (Damaged, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    if wrong:
        return f"the checksum of {wrong[0]} is wrong"
    return Checkpoint(folder, tree, files, list(shards["crc32"]), shards["rows"])
