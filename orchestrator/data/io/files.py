"""Finding a table's files, and opening them wherever and however they are stored."""

import contextlib
import errno
import fnmatch
import glob
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.errors import InputError, StorageError, suggest
from orchestrator.storage import Folder, is_uri

_SUFFIXES = {
    "csv": ("csv", "tsv", "tab", "psv", "txt", "data", "dat"),
    "json": ("jsonl", "ndjson", "json"),
    "xlsx": ("xlsx", "xlsm"),
    "parquet": ("parquet", "pq", "parq"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
}
_VAGUE_SUFFIXES = {"txt", "data", "dat", "json"}
"""In a folder these count only where there is nothing else: they are often notes."""
_CODECS = {"gz": "gzip", "gzip": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}


def suffix(location: "str | os.PathLike[str]") -> str:
    """Return the suffix in lower case, without its dot: `csv` for `Sales.CSV.gz`."""
    return _suffixes(location)[0]


def format_of(location: "str | os.PathLike[str]") -> str | None:
    """Tell the format of a table by its suffix."""
    return next((name for name, known in _SUFFIXES.items() if suffix(location) in known), None)


def _suffixes(location: "str | os.PathLike[str]") -> tuple[str, str]:
    """Return the suffix of the content, and that of its compression."""
    text = os.fspath(location)
    path = Path((text.partition("?")[0] if is_uri(text) else text).lower())
    last = path.suffix[1:]
    if last in (*_CODECS, "xz", "zip"):
        return Path(path.stem).suffix[1:], last
    return last, ""


@dataclass(frozen=True)
class File:
    location: str

    def __str__(self) -> str:
        """Show the location without a URI's password and options."""
        if not is_uri(self.location):
            return self.location
        return re.sub(r"://[^/]*@", "://", self.location.partition("?")[0])

    @property
    def compression(self) -> str:
        return _suffixes(self.location)[1]

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Open the bytes as they are stored. A failure to read them becomes an InputError."""
        place = Folder(self.location)
        filesystem, path = place.arrow()
        try:
            with place.patiently(lambda: filesystem.open_input_file(path)) as handle:
                yield handle
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile) as error:
            message = f"Cannot read {self}: {error}"
            if not place.local and _is_network_failure(error):
                raise StorageError(message) from None
            raise InputError(message) from None

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[Any]:
        """Open the bytes, and decompress them if need be."""
        with self.open() as handle:
            if self.compression == "zip":
                with zipfile.ZipFile(handle) as archive:
                    yield archive.open(self._only_member(archive))
            elif self.compression == "xz":
                with lzma.open(handle) as stream:
                    yield stream
            else:
                yield pa.input_stream(handle, _CODECS.get(self.compression))

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        names = _tables_among([name for name in archive.namelist() if not name.endswith("/")])
        if len(names) != 1:
            raise InputError(f"{self} holds {len(names)} tables. Unpack it and name the files.")
        return names[0]


def _is_network_failure(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return True
    # Arrow raises a bare OSError for S3, whose error code is only in the message.
    return "NETWORK_CONNECTION" in str(error)


def find_files(source: "str | os.PathLike[str]") -> list[File]:
    """List the files that a path, folder, glob or URI stands for, with part-2 before part-10."""
    place = Folder.at(source)
    shown = File(place.location)
    try:
        kind = place.info().type.name
        if kind == "File":
            return [shown]
        found = _matching(place)
    except OSError as error:
        raise InputError(f"Cannot read {shown}: {error}") from None
    if found:
        return [File(location) for location in sorted(found, key=_natural_order)]
    if kind == "Directory":
        raise InputError(f"{shown} holds no CSV, TSV, Parquet, JSON Lines, Arrow or xlsx file.")
    nearby = [name for name in place.parent.names() if format_of(name)] if place.local else []
    hint = f" {suggest(place.name, nearby)}" if nearby else ""
    raise InputError(f"There is no file {shown}.{hint}")


def _tables_among(names: list[str]) -> list[str]:
    """Choose the files that hold tables, leaving out hidden files and Excel's lock files."""
    tables = [name for name in names if format_of(name) and not re.search(r"(^|/)([._]|~\$)", name)]
    certain = [name for name in tables if suffix(name) not in _VAGUE_SUFFIXES]
    if certain:
        return certain
    return [name for name in tables if not name.lower().startswith("readme")]


def _matching(pattern: Folder) -> list[str]:
    if pattern.is_folder():
        return [(pattern / name).location for name in _tables_among(pattern.files())]
    # Go up to the folder in which the wildcards begin.
    root, parts = pattern, list[str]()
    while root.parent != root and not (root.local and root.exists()):
        if not glob.has_magic(str(File(root.location))):
            break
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


def _fits(path: list[str], pattern: list[str]) -> bool:
    if not path or not pattern:
        return not path and pattern in ([], ["**"])
    if pattern[0] == "**":
        return _fits(path, pattern[1:]) or _fits(path[1:], pattern)
    return fnmatch.fnmatchcase(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def _natural_order(location: str) -> tuple[list[str], str]:
    parts = re.split(r"(\d+)", location)
    return [part.zfill(20) if part.isdigit() else part for part in parts], location
