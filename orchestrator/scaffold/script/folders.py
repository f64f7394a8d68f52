"""Where a script is run, and the folders of data that its trials can share."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.scaffold.script.source import Source, called_name, keyword, literal, text_of

_USUAL_FOLDERS = ("data", "dataset", "datasets", "cache", ".cache")
_DATA_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".npy", ".npz", ".h5")
_DATA_WORDS = re.compile(r"data|cache|download|corpus", re.IGNORECASE)
_FOLDER_WORDS = re.compile(r"dir|root|folder|path|home|cache", re.IGNORECASE)
_OUTPUT_WORDS = re.compile(
    r"out|save|ckpt|checkpoint|log|result|run_?dir|model_?dir", re.IGNORECASE
)
_PATH = re.compile(r"[\w.][\w./ -]{0,200}")
_WRITES = ("save", "savez", "savefig", "to_csv", "save_pretrained", "save_checkpoint")


def working_folder(candidates: list[Path], texts: Iterable[Any]) -> Path:
    """Pick the first candidate from which the most relative paths exist."""
    paths = {path for text in texts if (path := _relative_path(text))}
    return max(candidates, key=lambda folder: sum((folder / path).exists() for path in paths))


def is_output(name: str) -> bool:
    return bool(_OUTPUT_WORDS.search(name.replace("dropout", "")))


def data_for(option: str, project: Path) -> str | None:
    """Find the data for an option such as `data_dir` or `train_file`, if only one thing fits."""
    found = re.fullmatch(r"(data|train|val|test)[a-z]*[_-]?(\w*)", option)
    if not found:
        return None
    prefix, suffix = found.groups()
    if suffix not in ("", "dir", "root", "folder", "path", "file", "data", "csv"):
        return None
    if prefix == "data" and suffix not in ("file", "csv") and (project / "data").is_dir():
        return "data"
    name = "*" if prefix == "data" else f"{prefix}*"
    files = [*project.glob(name), *project.glob(f"data/{name}")]
    files = [file for file in files if file.suffix in _DATA_SUFFIXES]
    return str(files[0].relative_to(project)) if len(files) == 1 else None


def shared_folders(source: Source, values: Mapping[str, Any]) -> list[str]:
    """List the folders that hold data or a cache, or will once the script has downloaded it."""
    named = [*values.items(), *_named_texts(source)]
    folders = [Path(name) for name in _USUAL_FOLDERS if (source.project / name).is_dir()]
    folders += _downloads(source, dict(named))
    outputs = [path for call in source.calls(*_WRITES) for path in _paths_in(call)]
    outputs = [path for path in outputs if re.search("model|ckpt|best|checkpoint", path.name)]
    for name, value in named:
        if not (path := _relative_path(value)):
            continue
        if is_output(name.rpartition(".")[2]) and not _DATA_WORDS.search(name):
            outputs.append(path)
        elif _DATA_WORDS.search(name) and (source.project / path).exists():
            folders.append(path if (source.project / path).is_dir() else path.parent)
        elif _DATA_WORDS.search(name) and _FOLDER_WORDS.search(name.rpartition(".")[2]):
            folders.append(path.parent if path.suffix else path)
    folders += [Path(text) for text in source.words() if _is_made(text, source)]

    # Code must stay as it was at the start, and each trial's results must be its own.
    private = [source.project, *source.trees, *(source.project / path for path in outputs)]
    places = {folder: os.path.normpath(source.project / folder) for folder in folders}
    folders = [f for f in folders if not any(path.is_relative_to(places[f]) for path in private)]
    outermost = {str(f) for f in folders if not any(other in f.parents for other in folders)}
    return sorted(outermost)


def _relative_path(value: Any) -> Path | None:
    """Read a value as a relative path, also in the form `${paths.root_dir}/data`."""
    if not isinstance(value, str):
        return None
    text = re.sub(r"^\$\{[^}]*(root|cwd|work_dir)[^}]*\}/", "", value)
    return Path(os.path.normpath(text)) if _PATH.fullmatch(text) else None


def _named_texts(source: Source) -> Iterator[tuple[str, str]]:
    """Yield the strings that the code assigns to a name, or passes under one."""
    for node in source.nodes:
        match node:
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                pairs = [(ast.unparse(target), node.value)]
            case ast.keyword(arg=str(name)):
                pairs = [(name, node.value)]
            case ast.arguments():
                names = [argument.arg for argument in node.args]
                pairs = list(zip(names[::-1], node.defaults[::-1], strict=False))
            case _:
                continue
        for name, value in pairs:
            if isinstance(value, ast.Call) and called_name(value) == "Path" and value.args:
                value = value.args[0]
            if text := text_of(value):
                yield name, text


def _downloads(source: Source, named: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the folders of calls such as `MNIST("mnist", download=True)`."""
    for call in source.calls():
        root = keyword(call, "root") or next(iter(call.args), None)
        if root and keyword(call, "download"):
            value = literal(root) or named.get(ast.unparse(root).rpartition(".")[2])
            if path := _relative_path(value):
                yield path


def _is_made(text: str, source: Source) -> bool:
    """Whether the code creates a folder of one of the usual names."""
    if text.removeprefix("./").rstrip("/") not in _USUAL_FOLDERS:
        return False
    calls = source.calls("makedirs", "mkdir")
    return any(Path(text) in _paths_in(call) for call in calls)


def _paths_in(call: ast.Call) -> list[Path]:
    return [path for node in ast.walk(call) if (path := _relative_path(text_of(node)))]
