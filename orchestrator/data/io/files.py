"""Finding a table's files, and opening them wherever and however they are stored."""

import contextlib
import fnmatch
import glob
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from orchestrator.errors import InputError, suggest
from orchestrator.storage import Folder, is_uri

_SUFFIXES = {"csv", "tsv", "tab", "psv", "parquet", "pq", "jsonl", "ndjson", "xlsx", "xlsm"}
_SUFFIXES |= {"arrow", "arrows", "feather", "ipc"}
_VAGUE_SUFFIXES = {"txt", "data", "dat", "json"}
"""In a folder these count only where there is nothing else: they are often notes."""
_PACKED = re.compile(r"\.(gz|gzip|bz2|zst|zstd|lz4|xz|zip)$")
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}


def suffix(location: "str | os.PathLike[str]") -> str:
    """In small letters, without the dot and without that of a compression."""
    text = os.fspath(location)
    name = (text.partition("?")[0] if is_uri(text) else text).lower()
    return Path(_PACKED.sub("", name)).suffix[1:]


def is_table(location: "str | os.PathLike[str]") -> bool:
    return suffix(location) in _SUFFIXES | _VAGUE_SUFFIXES


@dataclass(frozen=True)
class File:
    location: str

    def __str__(self) -> str:
        """Without a URI's password and options."""
        if not is_uri(self.location):
            return self.location
        return re.sub(r"://[^/]*@", "://", self.location.partition("?")[0])

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The bytes as stored, seekable. A failure to read them becomes an InputError."""
        filesystem, path = Folder(self.location).arrow()
        try:
            with filesystem.open_input_file(path) as handle:
                yield handle
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {self}: {error}") from None

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        """The bytes, decompressed if need be."""
        with self.open() as handle:
            start = handle.read(8)
            handle.seek(0)
            if codec := next((c for magic, c in _CODECS.items() if start.startswith(magic)), None):
                yield io.BufferedReader(pa.CompressedInputStream(handle, codec))
            elif start.startswith(b"\xfd7zXZ"):
                with lzma.open(handle) as stream:
                    yield stream
            elif start.startswith(b"PK\x03\x04"):
                with zipfile.ZipFile(handle) as archive:
                    yield archive.open(self._only_member(archive))
            else:
                yield io.BufferedReader(handle)

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        names = _tables_among([name for name in archive.namelist() if not name.endswith("/")])
        if len(names) != 1:
            raise InputError(f"{self} holds {len(names)} tables. Unpack it and name the files.")
        return names[0]


def find_files(source: "str | os.PathLike[str]") -> list[File]:
    """The files that a path, folder, glob or URI stands for, with part-2 before part-10."""
    place = Folder.at(source)
    shown = File(place.location)
    filesystem, path = place.arrow()
    try:
        kind = filesystem.get_file_info(path).type.name
        if kind == "File":
            return [shown]
        found = _below(place) if kind == "Directory" else _matching(place)
    except OSError as error:
        raise InputError(f"Cannot read {shown}: {error}") from None
    if found:
        return [File(location) for location in sorted(found, key=_natural_order)]
    if kind == "Directory":
        raise InputError(f"{shown} holds no CSV, TSV, Parquet, JSON Lines, Arrow or xlsx file.")
    nearby = [name for name in place.parent.names() if is_table(name)] if place.local else []
    raise InputError(
        f"There is no file {shown}. {suggest(place.name, nearby) if nearby else ''}".strip()
    )


def _tables_among(names: list[str]) -> list[str]:
    visible = [name for name in names if not re.search(r"(^|/)([._]|~\$)", name)]
    return [name for name in visible if suffix(name) in _SUFFIXES] or [
        name for name in visible if is_table(name) and not name.lower().startswith("readme")
    ]


def _below(folder: Folder) -> list[str]:
    return [(folder / name).location for name in _tables_among(folder.files())]


def _matching(pattern: Folder) -> list[str]:
    root, parts = pattern, list[str]()
    while root.parent != root and _has_wildcard(root) and not (root.local and root.exists()):
        root, parts = root.parent, [root.name, *parts]
    if not parts:
        return []
    if root.local:
        paths = glob.glob("/".join(parts), root_dir=root.local, recursive=True)  # noqa: PTH207
        names = [name for name in paths if (root.local / name).is_file()]
    else:
        names = [name for name in root.files() if _fits(name.split("/"), parts)]
    if "." not in parts[-1]:
        names = _tables_among(names) or names
    return [(root / name).location for name in names if not Path(name).name.startswith("~$")]


def _has_wildcard(place: Folder) -> bool:
    return glob.has_magic(str(File(place.location)))


def _fits(path: list[str], pattern: list[str]) -> bool:
    if not path or not pattern:
        return not path and pattern in ([], ["**"])
    if pattern[0] == "**":
        return _fits(path, pattern[1:]) or _fits(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def _natural_order(location: str) -> tuple[list[str], str]:
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", location)
    ], location
