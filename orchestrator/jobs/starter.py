"""The experiment file that `orchestrator init` writes."""

import os
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import overrides as overriding
from orchestrator.config import paths, tree, yaml_io
from orchestrator.config.data import DataConfig
from orchestrator.config.experiment import Experiment
from orchestrator.config.model_data import data_of, with_folders
from orchestrator.data.prepare.cache import check_sources, prepare
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.errors import InputError
from orchestrator.jobs import table_starter, text_starter
from orchestrator.programs.checks import check_program
from orchestrator.programs.starter import guessed_settings
from orchestrator.storage import Folder

_SAMPLE_ROWS = 100_000
_LISTED_COLUMNS = 100
_REMARKS = {
    "params": "given to the code, unless they are swept",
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
_FOR_A_SCRIPT = """\
# Guessed from the source, which was not run. Try this file with `orchestrator check`.
# Fill in any parameter that is null. If the score is only printed, `metrics` needs a pattern
# for it, such as   metrics: {val/loss: 'valid loss (\\S+)'}

"""


def starter_file(data: str, target: str | None, output: Path, overrides: list[str]) -> str:
    """A commented experiment that runs as it is from `output`."""
    here = Path.cwd()
    changes = overriding.parse(overrides)
    has_columns = DataConfig(train=data).inferred_kind() not in ("arrays", "tokens", "images")
    named = {"target": target} if target and has_columns else {}
    given = {"train": data, **named, "validation": 0.2}
    of_data = [text for text in overrides if text.lstrip().startswith(("data", "seed"))]
    first = Experiment.from_dict({"model": "mlp", "data": given}, of_data)
    chosen = tree.flatten(overriding.apply({}, changes, None))
    model, of_text = text_starter.guess(first.data, chosen) or ("mlp", {})
    if of_text:
        given |= of_text
        first = Experiment.from_dict({"model": model, "data": given}, overrides)
    as_tabm = not of_text and table_starter.may_choose(first.data, chosen)
    if as_tabm:
        prepared = _sampled(Experiment.from_dict({"model": "tabm", "data": given}, of_data))
        as_tabm = "model.name" in chosen or table_starter.suits(prepared.info)
    if as_tabm:
        recipe = table_starter.recipe(prepared.rows["train"])
        changes = [change for change in changes if change != ("model", table_starter.NAME)]
    else:
        prepared = _sampled(first)
        recipe = _recipe(prepared.rows["train"], chosen.get("model.name", model) == "mlp")
    if "train.max_steps" in chosen:
        del recipe["train"]["epochs"]
    if chosen.keys() & {"train.epochs", "train.max_steps", "train.eval_every"}:
        recipe["sweep"].pop("asha", None)  # Its grace was a share of the recipe's own length.
    if isinstance(model, Mapping):
        lora = chosen.get("model.lora", True) not in (None, False)
        text_starter.for_fine_tuning(recipe, prepared.rows["train"], lora)
    if not chosen.keys() & {"data.split", "data.time"}:
        given |= prepared.split.settings
    defaults = {"model": model, "data": given, **recipe}
    if "validation" not in prepared.splits:  # There is nothing to rank trials by.
        del defaults["sweep"]
    settings = overriding.apply(paths.anchor("", defaults, here), changes, here)
    settings = with_folders(settings, [here])
    Experiment.from_dict(settings)  # Refuses a wrong override.
    folder = Path(os.path.normpath(here / output)).parent
    settings = _relative("", settings, folder)

    sections = ("\n".join(_lines(key, key, value)) for key, value in settings.items())
    return "\n".join(_comments(prepared)) + "\n\n" + "\n\n".join(sections) + "\n"


def script_starter_file(script: Path, output: Path, overrides: list[str]) -> str:
    if not script.is_file():
        raise InputError(f"There is no file {script}.")
    here = Path.cwd()
    check_program(str(here / script), {}, None)
    settings = paths.anchor("", guessed_settings(script) | {"workdir": "."}, here)
    settings = overriding.apply(settings, overriding.parse(overrides), here)
    Experiment.from_dict(settings)  # Refuses a wrong override.
    settings = _relative("", settings, Path(os.path.normpath(here / output)).parent)
    settings = {key: value for key, value in settings.items() if (key, value) != ("workdir", ".")}
    sections = ("\n".join(_lines(key, key, value)) for key, value in settings.items())
    return _FOR_A_SCRIPT + "\n\n".join(sections) + "\n"


def _sampled(experiment: Experiment) -> Prepared:
    check_sources(data_of(experiment))
    with tempfile.TemporaryDirectory() as cache:
        return prepare(experiment, Folder.at(cache), engine="local", sample=_SAMPLE_ROWS)


def _recipe(rows: int, is_mlp: bool) -> tree.Tree:
    """Small data gets small batches and more epochs, so that any size gets enough updates."""
    batch_size, epochs = (32, 30) if rows < 2000 else (64, 15) if rows < 20_000 else (256, 10)
    space: tree.Tree = {"optimizer.lr": {"loguniform": [1e-4, 3e-2]}}
    if is_mlp:
        space["model.hidden_size"] = {"choice": [32, 128, 256]}
        space["model.dropout"] = {"uniform": [0.0, 0.4]}
    return {
        "train": {"epochs": epochs, "batch_size": batch_size},
        "optimizer": {"name": "adamw", "lr": 3e-3},
        "schedule": "cosine",
        "sweep": {"trials": 12, "search": "bayes", "space": space},
    }


def _relative(key: str, value: Any, folder: Path) -> Any:
    """Undoes `paths.anchor`, for what has more than the root in common with `folder`."""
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
    else:
        text = yaml_io.dump(value, inline=True).replace("\n", "\n      ")
        yield f"{start} {text}{remark}"


def _comments(prepared: Prepared) -> Iterator[str]:
    commands = "`train` or `sweep`" if "validation" in prepared.splits else "`train`"
    yield f"# Try this file with `orchestrator check`, and run it with {commands}."
    columns = [(_printable(name, 40), text) for name, text in prepared.columns[:_LISTED_COLUMNS]]
    if columns:
        yield "#\n# How each column was read (see data.ignore, data.categorical and data.problem):"
        width = max(len(name) for name, _ in columns)
        yield from (f"#   {name:{width}}  {_printable(text, 200)}" for name, text in columns)
    if (more := len(prepared.columns) - len(columns)) > 0:
        yield f"#   and {more:,} more"
    yield "#"
    for note in [*prepared.split.sentences, *prepared.notes[:_LISTED_COLUMNS]]:
        yield from textwrap.wrap(
            _printable(note, 1000), 100, initial_indent="# ", subsequent_indent="#   "
        )


def _printable(text: str, most: int) -> str:
    """A line break in a name would end the comment, and YAML forbids control characters."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"
