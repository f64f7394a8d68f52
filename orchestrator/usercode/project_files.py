"""What lies in the folder of a project whose code trains by itself, and what of that is source."""

import contextlib
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.redact import has_known_secret, masked

SCRATCH_PREFIX = "orchestrator-work-"
MIRROR = "at"
"""In a scratch folder, this subfolder stands for the root of the file system."""
BYTECODE = "__pycache__"

_CODE_SUFFIXES = frozenset(
    {".py", ".pyi", ".pyx", ".pxd", ".sh", ".bash", ".r", ".jl", ".js", ".lua", ".pl", ".rb"}
    | {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".go", ".java", ".m", ".sql"}
    | {".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".config", ".gin", ".hocon", ".args"}
    | {".jsonnet", ".libsonnet", ".json5", ".jsonc", ".properties", ".prototxt", ".pbtxt"}
    | {".j2", ".jinja", ".jinja2", ".tmpl", ".proto", ".lock"}
)
_TEXT_SUFFIXES = frozenset({".json", ".txt", ".md", ".xml"})
"""These may be configs or data."""
_CODE_NAMES = frozenset({"Makefile", "Dockerfile", "config", ".project-root", ".here"})

_SECRET_NAME = re.compile(
    r"(^|\.)env(rc)?($|\.(?!(py|pyi|ya?ml|toml|json|sh)$))|^\.env"
    r"|\.(pem|key|p12|pfx|jks|ppk)$|^id_(rsa|dsa|ecdsa|ed25519)"
    r"|(^|[._-])(secrets?|credentials?)(\.\w+)?$|^client_secret|^service[_-]?account.*\.json$"
    r"|^kaggle\.json$|(^|[._-])(key|token|password|api_?keys?)\.(txt|json|ya?ml|toml|ini|cfg)$",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[\w+/]")
_SETTINGS_SUFFIXES = frozenset({".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf"})
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]{1,80})["']? ?[:=] *["']?([^\s"',#}\[{]+)""")
_NO_VALUE = re.compile(r"null|none|true|false|~|\?\?\?|\$.*", re.IGNORECASE)
_LONGEST_SETTINGS = 2**16
_TOP_LEVEL_KEY = re.compile(r'(?:^|")(run|params|sweep|metrics|tracking)"? *:', re.MULTILINE)

_TOOL_FOLDERS = frozenset({".git", ".hg", ".svn", ".dvc", ".tox", ".nox", ".pixi", "node_modules"})
_TOOL_FOLDERS |= {".mypy_cache", ".ruff_cache", "__pypackages__", ".orchestrator-cache"}
_TOOL_FOLDERS |= {"mlruns", "mlartifacts", "mlflow-artifacts"}
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_STORED_COPY = re.compile(r"/(code|withheld)/project-[0-9a-f]{8}$")
_SMALL_ENTRIES = 1000
_SMALL_BYTES = 100 * 2**20
_MOST_NEIGHBOURS = 30


class Entry(NamedTuple):
    path: str
    kind: Literal["folder", "file", "link"]
    """A `link` is not the project's own, and is used where it lies."""
    size: int = 0
    """The bytes that a copy takes, which for a sparse file are fewer than its length."""


def walk(folder: str, linked: Collection[str], most_each: int | None = None) -> Iterator[Entry]:
    """Yield everything below a folder, each folder before its content.

    Each subfolder yields at most `most_each` entries, so that data hides no source.
    """
    try:
        with os.scandir(folder) as found:
            items = sorted(found, key=lambda item: item.name)
    except OSError:
        return
    crowded = is_crowded(folder)
    for item in items:
        if item.name == BYTECODE or item.name.startswith(SCRATCH_PREFIX):
            continue
        entry = _entry_of(item, linked)
        if entry.kind == "folder" and crowded and not _is_small(item, linked):
            entry = Entry(item.path, "link")
        yield entry
        if entry.kind == "folder":
            yield from islice(walk(item.path, linked), most_each)


def by_top_level(entries: Iterable[Entry], folder: str) -> dict[str, list[Entry]]:
    """Group entries by the item directly in `folder` that they are, or lie below."""
    groups = defaultdict(list)
    for entry in entries:
        name = entry.path.removeprefix(f"{folder}/").partition("/")[0]
        groups[f"{folder}/{name}"].append(entry)
    return groups


def small_neighbours(folder: str, linked: Collection[str]) -> Iterator[Entry]:
    """Yield what lies beside a folder and is quickly copied, such as `../models`."""
    parent = str(Path(folder).parent)
    try:
        with os.scandir(parent) as found:
            items = list(islice(found, _MOST_NEIGHBOURS + 1))
    except OSError:
        return
    if len(items) > _MOST_NEIGHBOURS or is_crowded(parent):
        return
    for item in items:
        entry = _entry_of(item, linked)
        if entry.kind == "file" and entry.size < _SMALL_BYTES:
            yield entry
        elif entry.kind == "folder" and item.path != folder and _is_small(item, linked):
            yield entry
            yield from walk(item.path, linked)


def as_original(text: str) -> str:
    """Replace the paths of a project's copy in a text with the project's own."""
    scratch = re.escape(f"{os.path.realpath(tempfile.gettempdir())}/{SCRATCH_PREFIX}")
    return re.sub(rf"{scratch}\w+/{MIRROR}(?=/)", "", text)


def is_crowded(folder: str) -> bool:
    """Whether a folder holds much else besides the project, as the home folder does."""
    home = Path(os.path.realpath(Path.home()))
    return home.is_relative_to(folder) or folder == os.path.realpath(tempfile.gettempdir())


def _entry_of(item: os.DirEntry[str], linked: Collection[str]) -> Entry:
    link = Entry(item.path, "link")
    if item.path in linked or item.name in _TOOL_FOLDERS or item.name.startswith("mlflow.db"):
        return link
    try:
        if item.is_dir(follow_symlinks=False):
            return link if _belongs_to_a_tool(item.path) else Entry(item.path, "folder")
        if item.is_file() and os.access(item.path, os.R_OK):
            status = item.stat()
            return Entry(item.path, "file", min(status.st_size, status.st_blocks * 512))
    except OSError:  # It has gone meanwhile.
        pass
    return link


def _belongs_to_a_tool(folder: str) -> bool:
    """Whether a folder is a virtual environment, a run, or MLflow's copy of a run's code."""
    if _STORED_COPY.search(folder):
        return True
    is_run = os.path.lexists(f"{folder}/orchestrator.log") and os.path.lexists(f"{folder}/journal")
    return is_run or any(os.path.lexists(f"{folder}/{mark}") for mark in _ENVIRONMENT_MARKS)


def _is_small(item: os.DirEntry[str], linked: Collection[str]) -> bool:
    if item.name.startswith("."):
        return False
    entries = list(islice(walk(item.path, linked), _SMALL_ENTRIES))
    size = sum(entry.size for entry in entries)
    return len(entries) < _SMALL_ENTRIES and size < _SMALL_BYTES


def is_code(path: str) -> bool:
    """Whether a file's name is that of source code or of a config."""
    return _suffix(path) in _CODE_SUFFIXES or path.rpartition("/")[2] in _CODE_NAMES


def is_text(path: str) -> bool:
    return _suffix(path) in _TEXT_SUFFIXES


def is_shell_script(path: str) -> bool:
    if _suffix(path):
        return False
    with Path(path).open("rb") as file:
        return file.read(2) == b"#!"


def has_secret_name(name: str) -> bool:
    """Whether a path in the project suggests a secret. Hidden ones do: tools keep logins there."""
    parts = name.split("/")
    hidden = any(part.startswith(".") and part not in _CODE_NAMES for part in parts)
    in_secret_folder = any(part.lower() in ("secrets", "credentials") for part in parts[:-1])
    return hidden or in_secret_folder or bool(_SECRET_NAME.search(parts[-1]))


def holds_private_key(content: bytes) -> bool:
    return bool(_PRIVATE_KEY.search(content))


def holds_a_secret_of_the_settings(path: str, content: bytes) -> bool:
    """Whether a file repeats a secret of the job, or is an experiment file that sets one.

    The second test finds secrets that are too short to look for, or that were overridden.
    Python source does not count: a password such as `postgres` is in it by chance.
    """
    if _suffix(path) == ".py":
        return False
    text = content.decode(errors="replace")
    if has_known_secret(text):
        return True
    keys = set(_TOP_LEVEL_KEY.findall(_settings_text(path)))
    is_experiment = "run" in keys and len(keys) > 1
    return is_experiment and sets_a_secret(path)


def sets_a_secret(path: str) -> bool:
    """Whether a config has a line such as `wandb_api_key: …`."""
    settings = _SETTING.findall(_settings_text(path))
    return any(
        masked(value, key) != value for key, value in settings if not _NO_VALUE.fullmatch(value)
    )


def _settings_text(path: str) -> str:
    if _suffix(path) not in _SETTINGS_SUFFIXES:
        return ""
    with contextlib.suppress(OSError), Path(path).open(errors="replace") as file:
        return file.read(_LONGEST_SETTINGS)
    return ""


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()  # noqa: PTH122  (a Path for each file is slow)
