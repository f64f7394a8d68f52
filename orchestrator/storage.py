"""Folders on a local disk or behind a URI, with writes that are whole or absent."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.errors import InputError, check_format


class Damaged(InputError):
    """A file of ours cannot be read."""


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """A file that takes the target's place if the block ends well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def is_uri(location: str) -> bool:
    return "://" in location


@lru_cache(maxsize=64)
def _filesystem(root: str) -> Any:
    from pyarrow import ArrowException, fs

    try:
        return fs.FileSystem.from_uri(root)[0]
    except (ArrowException, OSError) as error:
        raise InputError(f"Cannot open {urlsplit(root).scheme}:// storage: {error}") from None


@dataclass(frozen=True)
class Folder:
    """A place for files. It need not exist until something is written."""

    location: str
    """An absolute path or a URI."""

    @classmethod
    def at(cls, location: "str | os.PathLike[str]") -> "Folder":
        text = os.fspath(location)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        return cls(text.rstrip("/") if is_uri(text) else str(Path(text).expanduser().resolve()))

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> "Folder":
        base, mark, query = self._cut()
        return Folder(f"{base.rstrip('/')}/{name}{mark}{query}")

    @property
    def name(self) -> str:
        return self._cut()[0].rsplit("/", 1)[-1]

    @property
    def parent(self) -> "Folder":
        """The folder above; a bucket or the root is its own parent."""
        base, mark, query = self._cut()
        above = base.rsplit("/", 1)[0] or "/"
        return self if above.endswith(":/") else Folder(f"{above}{mark}{query}")

    @property
    def local(self) -> Path | None:
        return None if is_uri(self.location) else Path(self.location)

    def arrow(self, name: str = "") -> tuple[Any, str]:
        """The pyarrow file system, and the path in it of this folder or of a file in it."""
        if self.local:
            from pyarrow import fs

            return fs.LocalFileSystem(), str(self.local / name)
        parts = urlsplit(self.location)
        root = parts._replace(path="").geturl()
        bucket = "" if parts.scheme == "hdfs" else parts.netloc.rpartition("@")[2]
        return _filesystem(root), f"{bucket}{parts.path}/{name}".rstrip("/")

    def info(self, name: str = "") -> Any:
        """Arrow's `FileInfo`, also of what is absent."""
        filesystem, path = self.arrow(name)
        return filesystem.get_file_info(path)

    def exists(self, name: str = "") -> bool:
        if self.local:
            return (self.local / name).exists()
        return bool(self.info(name).type.name != "NotFound")

    def is_folder(self) -> bool:
        return self.local.is_dir() if self.local else self.info().type.name == "Directory"

    def names(self) -> list[str]:
        """The files and folders directly inside, sorted."""
        if self.local:
            return sorted(p.name for p in self.local.iterdir()) if self.local.is_dir() else []
        from pyarrow import fs

        filesystem, path = self.arrow()
        found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
        return sorted(entry.base_name for entry in found)

    def files(self) -> list[str]:
        """Every file below, by relative name, sorted."""
        from pyarrow import fs

        filesystem, path = self.arrow()
        found = filesystem.get_file_info(fs.FileSelector(path, True, recursive=True))
        return sorted(entry.path[len(path) + 1 :] for entry in found if entry.is_file)

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError, on any storage."""
        if self.local:
            return (self.local / name).read_bytes()
        filesystem, path = self.arrow(name)
        with filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one step: by a rename on a disk, by one upload in an object store."""
        if not self.local:
            filesystem, path = self.arrow(name)
            with filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)
            return
        with drafting(self.local / name) as draft:
            draft.write_bytes(content)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def read_versioned(self, name: str, newest: int) -> dict[str, Any]:
        """A JSON file with a `format`. Raises `Damaged` if it is not one."""
        try:
            document: dict[str, Any] = self.read_json(name)
            found = {"format": int(document["format"])}
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{self / name} is damaged, or is not this package's.") from None
        check_format(found, str(self / name), newest)
        return document

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())

    def copy_to(self, other: "Folder") -> None:
        for name in self.files():
            other.write(name, self.read(name))

    def remove(self, name: str = "") -> None:
        """Delete a file, or a folder with all in it. What is absent already is no error."""
        with contextlib.suppress(FileNotFoundError):
            if self.local:
                target = self.local / name
                shutil.rmtree(target) if target.is_dir() else target.unlink()
                return
            filesystem, path = self.arrow(name)
            if self.info(name).is_file:
                filesystem.delete_file(path)
            else:
                filesystem.delete_dir(path)

    def _cut(self) -> tuple[str, str, str]:
        """A URI may end in options for its file system, such as `?endpoint_override=…`."""
        return self.location.partition("?") if is_uri(self.location) else (self.location, "", "")
