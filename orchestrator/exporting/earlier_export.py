"""Telling an earlier export, as it was written, from what a user has made."""

import json
import zlib
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, some
from orchestrator.overwriting import not_ours

MANIFEST = "orchestrator.json"
"""The file in an exported folder that lists the others, each with its checksum."""
_IGNORED_FILES = (".DS_Store", "Thumbs.db", "*.pyc")
_FILES_OF_VERSION_0_1 = {
    "mlflow": (
        *("MLmodel", "model.py", "conda.yaml", "python_env.yaml", "requirements.txt"),
        *("code/orchestrator/*.py", "code/orchestrator/py.typed", "code/orchestrator/*.yaml"),
        *("code/orchestrator/*/templates/*", "artifacts/run/code/*"),
        *("artifacts/run/best/*model.json", "artifacts/run/best/folds.json"),
        *("artifacts/run/best/*model.safetensors", "artifacts/run/frozen/*.safetensors"),
    ),
    "transformers": (
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
        *("adapter_config.json", "adapter_model.safetensors"),
        *("special_tokens_map.json", "added_tokens.json", "vocab.json", "chat_template.jinja"),
    ),
}
"""Version 0.1 listed no files, so its exports are known by these patterns."""


def write_manifest(folder: Path, described: dict[str, Any]) -> None:
    files = {name: _checksum(folder / name) for name in _files(folder)}
    (folder / MANIFEST).write_text(json.dumps({**described, "files": files}, indent=2) + "\n")


def require_earlier_export(path: Path, format: str) -> None:
    """Refuse a path that exists, unless all that it holds is ours."""
    if not path.exists():
        return
    if format == "onnx":
        if not _is_our_graph(path):
            raise not_ours(path, "an .onnx file of an earlier export")
        return
    if not path.is_dir():
        raise not_ours(path, "an earlier export")
    files = _files(path)
    foreign = _foreign_files(path, files) if files else []
    if foreign:
        raise InputError(
            f"{path} has files that were added or changed since it was exported: {some(foreign)}. "
            "Move them away, or choose another output."
        )


def _foreign_files(folder: Path, files: list[str]) -> list[str]:
    manifest = _read_manifest(folder)
    listed = manifest.get("files")
    if isinstance(listed, dict):
        return [
            name for name in files if name != MANIFEST and not _is_as_listed(folder, name, listed)
        ]
    if manifest.keys() == {"step", "metrics"}:
        patterns = (MANIFEST, *_FILES_OF_VERSION_0_1["transformers"])
    elif {"MLmodel", "code/orchestrator/exporting/served.py"} <= set(files):
        patterns = _FILES_OF_VERSION_0_1["mlflow"]
    else:
        raise not_ours(folder, "an earlier export")
    return [name for name in files if not _matches_any(name, patterns)]


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_as_listed(folder: Path, name: str, listed: dict[str, str]) -> bool:
    file = folder / name
    return name in listed and not file.is_symlink() and _checksum(file) == listed[name]


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(
        path.relative_to(folder).as_posix()
        for path in found
        if not _matches_any(path.name, _IGNORED_FILES)
    )


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _checksum(file: Path) -> str:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def _is_our_graph(file: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    if not file.is_file():
        return False
    if not file.stat().st_size:
        return True
    try:
        graph = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError:
        return False
    return any(entry.key == "orchestrator.preprocessing" for entry in graph.metadata_props)
