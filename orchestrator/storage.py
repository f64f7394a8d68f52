"""Folders on a local disk or behind a URI, with writes that are whole or absent."""

import contextlib
import errno
import json
import math
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from orchestrator.durable import drafting_together, sync_folder
from orchestrator.errors import InputError, check_format

T = TypeVar("T")

PATIENCE_SECONDS = 300
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 10.0
_PERMANENT_ERROR = re.compile(
    r"ACCESS_DENIED|NO_SUCH|INVALID_ACCESS|SIGNATURE|Permission|status 40[034]"
)
_EXPIRED_TOKEN = re.compile(r"ExpiredToken|token has expired")
_reached: set[str] = set()
"""The stores that have answered, so that their silence is an outage and no wrong address."""
_waiting = threading.local()
_in_outage: set[int] = set()
"""The threads that are waiting for a store to come back."""

REWRITE_SECONDS = 1.1
"""The least time between writes to an object. Google Cloud Storage and R2 take one a second."""
_last_written: dict[str, float] = {}
"""When each object that was written within that time was complete, oldest first."""
_last_written_lock = threading.Lock()


class Damaged(InputError):
    """A file of ours cannot be read."""


def is_uri(location: str) -> bool:
    return "://" in location


@lru_cache(maxsize=64)
def _filesystem(root: str) -> Any:
    from pyarrow import ArrowException, fs

    try:
        return fs.FileSystem.from_uri(root)[0]
    except (ArrowException, OSError) as error:
        raise InputError(f"Cannot open {urlsplit(root).scheme}:// storage: {error}") from None


def _kind_of_failure(error: OSError) -> Literal["expired token", "permanent", "transient"]:
    """Classify a store's failure by its text, since Arrow raises a bare OSError for them all."""
    if _EXPIRED_TOKEN.search(str(error)):
        return "expired token"
    return "permanent" if _PERMANENT_ERROR.search(str(error)) else "transient"


def _bucket_of(uri: SplitResult) -> str:
    """Return the bucket or container that a URI names before its path, if it does."""
    before_host, _, host = uri.netloc.rpartition("@")
    if uri.scheme == "hdfs":
        return ""
    if uri.scheme.startswith("abfs"):
        if before_host and ":" not in before_host:  # container@account.host
            return before_host
        if "." in host:  # account.host/container
            return ""
    return host


def _unpickle_folder(location: str, reached: bool) -> "Folder":
    """Unpickle a folder, and with it the knowledge that its store has answered before."""
    folder = Folder(location)
    if reached:
        _reached.add(folder._root)
    return folder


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

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_folder, (self.location, self._root in _reached)

    def __truediv__(self, name: str) -> "Folder":
        base, mark, query = self._split_query()
        return Folder(f"{base.rstrip('/')}/{name}{mark}{query}")

    @property
    def name(self) -> str:
        return self._split_query()[0].rsplit("/", 1)[-1]

    @property
    def parent(self) -> "Folder":
        """The folder above; a bucket or the root is its own parent."""
        base, mark, query = self._split_query()
        above = base.rsplit("/", 1)[0] or "/"
        return self if above.endswith(":/") else Folder(f"{above}{mark}{query}")

    @property
    def local(self) -> Path | None:
        return None if is_uri(self.location) else Path(self.location)

    @property
    def limits_rewrites(self) -> bool:
        """Whether an object takes only one write a second, as any S3 but Amazon's is assumed to."""
        if self.location.startswith("s3://"):
            elsewhere = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            return bool(elsewhere) or "endpoint_override=" in self.location
        return self.location.startswith(("gs://", "gcs://"))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Wait until the store takes another write to that object, and note when it ends.

        This is the last resort. What changes often is written less often, or under new names.
        """
        if not self.limits_rewrites:
            yield
            return
        key = str(self / name)
        wait = _last_written.get(key, -math.inf) + REWRITE_SECONDS - time.monotonic()
        if wait > 0:
            time.sleep(wait)
        yield
        with _last_written_lock:
            now = time.monotonic()
            _last_written.pop(key, None)
            _last_written[key] = now
            oldest = next(iter(_last_written))
            while _last_written[oldest] < now - REWRITE_SECONDS:
                del _last_written[oldest]
                oldest = next(iter(_last_written))

    def arrow(self, name: str = "") -> tuple[Any, str]:
        """Return the pyarrow file system, and the path in it of this folder or of one file."""
        if self.local:
            from pyarrow import fs

            return fs.LocalFileSystem(), str(self.local / name)
        parts = urlsplit(self.location)
        path = f"{_bucket_of(parts)}{parts.path}/{name}".rstrip("/")
        return _filesystem(self._root), path if parts.scheme == "hdfs" else path.lstrip("/")

    def patiently(self, action: Callable[[], T]) -> T:
        """Run an action, and retry it for some minutes during an outage of the object store."""
        if self.local or getattr(_waiting, "already", False):
            return action()
        _waiting.already = True
        deadline = time.monotonic() + PATIENCE_SECONDS
        pause = _FIRST_RETRY_SECONDS
        try:
            while True:
                try:
                    result = action()
                except OSError as error:
                    if not self.is_outage(error):
                        raise
                    if time.monotonic() > deadline or _kind_of_failure(error) == "expired token":
                        _reached.discard(self._root)  # so that what follows does not wait again
                        raise OSError(errno.EIO, str(error), self.location) from None
                    _in_outage.add(threading.get_ident())
                    time.sleep(pause)
                    pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
                else:
                    _reached.add(self._root)
                    return result
        finally:
            _waiting.already = False
            _in_outage.discard(threading.get_ident())

    def is_outage(self, error: OSError) -> bool:
        """Whether a store that has answered before now fails, through no fault of the request."""
        if self.local or error.errno or isinstance(error, FileNotFoundError):
            return False
        return self._root in _reached and _kind_of_failure(error) != "permanent"

    def info(self, name: str = "") -> Any:
        """Return Arrow's `FileInfo`, also for what does not exist."""
        filesystem, path = self.arrow(name)
        return self.patiently(lambda: filesystem.get_file_info(path))

    def exists(self, name: str = "") -> bool:
        if self.local:
            return (self.local / name).exists()
        return bool(self.info(name).type.name != "NotFound")

    def has_entry(self, name: str) -> bool:
        """Whether a name exists, even as a broken link."""
        return os.path.lexists(self.local / name) if self.local else self.exists(name)

    def is_folder(self) -> bool:
        return self.local.is_dir() if self.local else self.info().type.name == "Directory"

    def names(self) -> list[str]:
        """List the files and folders directly inside, sorted."""
        if self.local:
            return sorted(p.name for p in self.local.iterdir()) if self.local.is_dir() else []
        return sorted(entry.base_name for entry in self._entries(recursive=False))

    def folders(self) -> list[str]:
        """List the folders directly inside, sorted."""
        if self.local:
            return [name for name in self.names() if (self.local / name).is_dir()]
        return sorted(e.base_name for e in self._entries(recursive=False) if not e.is_file)

    def files(self) -> list[str]:
        """List every file below by its relative name, sorted."""
        return sorted(self.sizes())

    def files_and_links(self) -> list[str]:
        """List every file and symbolic link below, without following links."""
        if not self.local:
            return self.files()
        found = []
        for parent, folders, files in os.walk(self.local):
            paths = [Path(parent, name) for name in (*folders, *files)]
            found += [path for path in paths if path.is_symlink() or path.is_file()]
        return sorted(path.relative_to(self.local).as_posix() for path in found)

    def checksum(self, name: str) -> str:
        """Return a checksum of a file's content, or the target of a symbolic link."""
        if not self.local:
            content = self.read(name)
            return f"{len(content)}-{zlib.crc32(content):08x}"
        path = self.local / name
        if path.is_symlink():
            return f"link to {path.readlink()}"
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
            return f"{file.tell()}-{crc:08x}"

    def sizes(self) -> dict[str, int]:
        """Return the size of every file below, by its relative name."""
        start = len(self.arrow()[1]) + 1
        return {e.path[start:]: e.size for e in self._entries(recursive=True) if e.is_file}

    def read(self, name: str) -> bytes:
        """Read a file. A missing one raises FileNotFoundError, on any storage."""
        if self.local:
            return (self.local / name).read_bytes()
        filesystem, path = self.arrow(name)

        def download() -> bytes:
            with filesystem.open_input_stream(path, compression=None) as stream:
                return bytes(stream.read())

        return self.patiently(download)

    def read_start(self, name: str, count: int) -> bytes:
        """Read the first `count` bytes of a file, or all of a shorter one."""

        def download() -> bytes:
            with self._open_seekable(name) as file:
                return bytes(file.read(count))

        return self.patiently(download)

    def read_end(self, name: str, count: int) -> bytes:
        """Read the last `count` bytes of a file, or all of a shorter one."""

        def download() -> bytes:
            with self._open_seekable(name) as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - count))
                return bytes(file.read())

        return self.patiently(download)

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one step: by a rename on a disk, by one upload in an object store."""
        self.write_together({name: content})

    def write_together(self, files: Mapping[str, bytes]) -> None:
        """Write several files. On a disk, none is replaced unless all could be written."""
        if not self.local:
            for name, content in files.items():
                self.patiently(partial(self._upload, name, content))
            return
        with drafting_together([self.local / name for name in files]) as drafts:
            for draft, content in zip(drafts, files.values(), strict=True):
                draft.write_bytes(content)

    def copy_together(self, names: Sequence[str], other: "Folder") -> None:
        """Copy files as `write_together` writes them. Between disks a link stays a link."""
        if not (self.local and other.local):
            for name in names:
                other.write(name, self.read(name))
            return
        with drafting_together([other.local / name for name in names]) as drafts:
            for name, draft in zip(names, drafts, strict=True):
                shutil.copy2(self.local / name, draft, follow_symlinks=False)

    def sync(self) -> None:
        """Make this folder, with all in it, outlast a power cut. An upload does so by itself."""
        if not self.local or not self.local.is_dir():
            return
        sync_folder(self.local, [self.local / name for name in self.files_and_links()])

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def read_versioned(self, name: str, newest: int) -> dict[str, Any]:
        """Read a JSON file that has a `format`. Raise `Damaged` if it is not one."""
        try:
            document: dict[str, Any] = self.read_json(name)
            found = {"format": int(document["format"])}
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{self / name} is damaged, or is not this package's.") from None
        check_format(found, str(self / name), newest)
        return document

    def write_json(self, name: str, value: Any) -> None:
        text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
        self.write(name, text.encode(errors="backslashreplace"))

    def copy_to(self, other: "Folder") -> None:
        for name in self.files():
            other.write(name, self.read(name))

    def remove(self, name: str = "") -> None:
        """Delete a file, or a folder with all in it. What is absent already is no error."""
        with contextlib.suppress(FileNotFoundError):
            if self.local:
                target = self.local / name
                if target.is_dir() and not target.is_symlink():
                    shutil.rmtree(target)
                else:
                    target.unlink()
                return
            filesystem, path = self.arrow(name)
            delete = filesystem.delete_file if self.info(name).is_file else filesystem.delete_dir
            self.patiently(lambda: delete(path))

    @property
    def _root(self) -> str:
        return urlsplit(self.location)._replace(path="").geturl() if not self.local else ""

    def _open_seekable(self, name: str) -> Any:
        if self.local:
            return (self.local / name).open("rb")
        filesystem, path = self.arrow(name)
        return filesystem.open_input_file(path)

    def _entries(self, recursive: bool) -> list[Any]:
        from pyarrow import fs

        filesystem, path = self.arrow()
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        return list(self.patiently(lambda: filesystem.get_file_info(selector)))

    def _upload(self, name: str, content: bytes) -> None:
        filesystem, path = self.arrow(name)
        with self.writing(name), filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def _split_query(self) -> tuple[str, str, str]:
        """Split off the options that a URI may end in, such as `?endpoint_override=…`."""
        return self.location.partition("?") if is_uri(self.location) else (self.location, "", "")


def is_waiting() -> bool:
    """Whether some thread of this process waits for an object store that is away."""
    return bool(_in_outage)
