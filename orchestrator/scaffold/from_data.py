"""An experiment file for some data.

The model is the one that the overrides name. Otherwise the data alone decides: texts get
`transformers`, a table gets `tabm` unless it is very wide, and anything else gets `mlp`.
That model's recipe is written, and the overrides are applied as they would be to any file.
"""

import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import overrides as overriding
from orchestrator.config import paths, tree
from orchestrator.config.data import DataConfig
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import NAME as TRANSFORMERS
from orchestrator.config.model import data_of, with_folders
from orchestrator.data.prepare.cache import check_sources, prepare
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import DataInfo
from orchestrator.scaffold import texts
from orchestrator.scaffold.recipe import with_recipe
from orchestrator.scaffold.writing import as_yaml
from orchestrator.storage import Folder

_SAMPLE_ROWS = 100_000
_LISTED_COLUMNS = 100
_MOST_INPUTS_FOR_TABM = 300
"""Wider tables are mostly pixels or embeddings, and TabM's cost grows with each column."""


def file_for_data(data: str, target: str | None, output: Path, overrides: list[str]) -> str:
    """Return the text of a commented experiment that runs as it is from `output`."""
    here = Path.cwd()
    chosen = tree.flatten(overriding.apply({}, overriding.parse(overrides), None))
    # `model=NAME` picks the recipe. Applied as well, it would replace the recipe's arguments.
    overrides = [text for text in overrides if not _only_names_the_model(text)]
    given: tree.Tree = {"train": data}
    if target and DataConfig(train=data).inferred_kind() not in ("arrays", "tokens", "images"):
        given["target"] = target
    given["validation"] = 0.2

    start, prepared = _model_and_data(given, chosen, overrides)
    if not chosen.keys() & {"data.split", "data.time"}:
        start["data"] |= prepared.split.settings
    model = tree.expand("model", start["model"])["name"]
    settings = with_recipe(start, model, prepared.rows["train"], chosen)
    if "validation" not in prepared.splits:  # There is nothing to rank trials by.
        del settings["sweep"]

    changes = overriding.parse(overrides)
    settings = overriding.apply(paths.anchor("", settings, here), changes, here)
    settings = with_folders(settings, [here])
    Experiment.from_dict(settings)  # Refuses a wrong override.
    return "\n".join(_comments(prepared)) + "\n\n" + as_yaml(settings, output)


def _only_names_the_model(override: str) -> bool:
    [(key, value)] = overriding.parse([override])
    return key == "model" and isinstance(value, str)


def _model_and_data(
    data: tree.Tree, chosen: Mapping[str, Any], overrides: list[str]
) -> tuple[tree.Tree, Prepared]:
    """Choose the `model` and `data` sections, and prepare a sample as that model reads it."""
    data_overrides = [text for text in overrides if text.lstrip().startswith(("data", "seed"))]
    config = Experiment.from_dict({"model": "mlp", "data": data}, data_overrides).data
    named = chosen.get("model.name")
    if named is None and chosen.keys() & {"model.pretrained", "model.lora.r"}:
        named = TRANSFORMERS

    if text_settings := texts.data_settings(config, named):
        model = texts.model_settings(config, chosen) if named in (None, TRANSFORMERS) else named
        sections = {"model": model, "data": data | text_settings}
        # The tokenizer comes with the model, so its overrides count too.
        return sections, _sample(sections, overrides)
    if named is None and config.inferred_kind() == "table":
        sections = {"model": "tabm", "data": data}
        prepared = _sample(sections, data_overrides)
        if _suits_tabm(prepared.info):
            return sections, prepared
    sections = {"model": named or "mlp", "data": data}
    return sections, _sample(sections, data_overrides)


def _suits_tabm(info: DataInfo) -> bool:
    has_few_inputs = 0 < len(info.bin_edges) <= _MOST_INPUTS_FOR_TABM
    return info.kind == "table" and bool(info.problem) and has_few_inputs


def _sample(sections: tree.Tree, overrides: list[str]) -> Prepared:
    experiment = Experiment.from_dict(sections, overrides)
    check_sources(data_of(experiment))
    with tempfile.TemporaryDirectory() as cache:
        return prepare(experiment, Folder.at(cache), engine="local", sample=_SAMPLE_ROWS)


def _comments(prepared: Prepared) -> Iterator[str]:
    commands = "`train` or `sweep`" if "validation" in prepared.splits else "`train`"
    yield f"# Try this file with `orchestrator check`, and run it with {commands}."
    columns = [(_printable(name, 40), text) for name, text in prepared.columns[:_LISTED_COLUMNS]]
    if columns:
        yield "#\n# How each column was read (see data.ignore, data.categorical and data.problem):"
        width = max(len(name) for name, _ in columns)
        yield from (f"#   {name:{width}}  {_printable(text, 200)}" for name, text in columns)
    more = len(prepared.columns) - len(columns)
    if more > 0:
        yield f"#   and {more:,} more"
    yield "#"
    for note in [*prepared.split.sentences, *prepared.notes[:_LISTED_COLUMNS]]:
        yield from textwrap.wrap(
            _printable(note, 1000), 100, initial_indent="# ", subsequent_indent="#   "
        )


def _printable(text: str, most: int) -> str:
    """Shorten a text for a YAML comment, and escape its line breaks and control characters."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"
