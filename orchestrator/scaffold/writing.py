"""Settings as the text of an experiment file, with a remark beside some of them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import paths, tree, yaml_io

_REMARKS = {
    "params": "given to the code, unless they are swept",
    "config_file": "each trial gets a copy, with its `params` merged in",
    "project": "the script's relative paths start here",
    "shared": "all trials have these folders in common; what they write elsewhere is their own",
    "metrics": "each match in the output is a report",
    "model": "or your own torch module, as my_model.py:Net",
    "model.pretrained": "a hub name or a folder. `init … model=tabm` reads a table, and no text",
    "data.train": "relative paths start at this file",
    "data.validation": "a fraction of the rows, or a file of its own",
    "data.split": "auto, random or time",
    "data.group": "its rows stay in one split, and it is no input",
    "data.time": "the latest rows are held out",
    "train.epochs": "the weights of the best validation are kept",
    "sweep": "for `orchestrator sweep`; `orchestrator train` uses the values above",
}


def as_yaml(settings: tree.Tree, output: Path) -> str:
    """Write the settings as the text of the file `output`, with paths relative to it."""
    settings = _relative("", settings, Path(os.path.normpath(Path.cwd() / output)).parent)
    if settings.get("project") == ".":
        del settings["project"]
    sections = ("\n".join(_lines(key, key, value)) for key, value in settings.items())
    return "\n\n".join(sections) + "\n"


def _relative(key: str, value: Any, folder: Path) -> Any:
    """Undo `paths.anchor` for the paths that have more than the root in common with `folder`."""
    if isinstance(value, Mapping):
        return {k: _relative(f"{key}.{k}".lstrip("."), v, folder) for k, v in value.items()}
    if isinstance(value, list):
        return [_relative(key, item, folder) for item in value]
    if not isinstance(value, str) or Path(value).parts[:2] != folder.parts[:2]:
        return value
    short = os.path.relpath(value, folder)
    if key in ("model.pretrained", "data.tokenizer"):
        return short
    return short if paths.anchor(key, short, folder) == value else value


def _lines(key: str, name: str, value: Any) -> Iterator[str]:
    """Sections and the search space have a line for each key. Anything else fits on one."""
    remark = f"  # {_REMARKS[key]}" if key in _REMARKS else ""
    start = f"{yaml_io.dump(name, inline=True)}:"
    if isinstance(value, Mapping) and value and (key == name or key == "sweep.space"):
        yield start + remark
        for inner, item in value.items():
            yield from (f"  {line}" for line in _lines(f"{key}.{inner}", inner, item))
    elif key.startswith("metrics.") and isinstance(value, str) and value.isprintable():
        # Between single quotes a pattern's backslashes need no doubling.
        quoted = value.replace("'", "''")
        yield f"{start} '{quoted}'"
    else:
        text = yaml_io.dump(value, inline=True).replace("\n", "\n      ")
        yield f"{start} {text}{remark}"
