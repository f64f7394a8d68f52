"""Telling texts from a table, and the model that they get."""

import contextlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from orchestrator.config import tree
from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.model import NAME
from orchestrator.data import columns
from orchestrator.data.columns.checks import check_strays
from orchestrator.data.columns.profile import ColumnProfile
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds import sources
from orchestrator.data.kinds.table import TableKind
from orchestrator.data.kinds.text_sources import LABEL, plain_files, prose_columns
from orchestrator.errors import InputError
from orchestrator.storage import Folder

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_MOST_OTHER_COLUMNS = 3


def data_settings(data: DataConfig, model: str | None) -> tree.Tree | None:
    """What makes the data read as text, or None if it is none. `model` is the user's choice."""
    is_asked_for = data.inferred_kind() == "text" or model == NAME
    is_plain_table = data.inferred_kind() == "table" and not data.kind
    if not is_asked_for and (model or not is_plain_table or data.keys_unused_by("text")):
        return None
    features: list[str] | None = None
    with contextlib.suppress(InputError):  # Reading it for good will say what is wrong.
        features = _text_columns(data)
    if not is_asked_for and features is None:
        return None
    if features and not data.ignore:
        return {"kind": "text", "features": features}
    return {"kind": "text"}


def model_settings(data: DataConfig, chosen: Mapping[str, Any]) -> tree.Tree:
    """A small pretrained model with LoRA, unless the user describes one to train from scratch."""
    if any(key.startswith("model.config") for key in chosen) and "model.pretrained" not in chosen:
        return {"name": NAME}
    return {"name": NAME, "pretrained": ENCODER if data.targets else DECODER, "lora": {"r": 8}}


def _text_columns(data: DataConfig) -> list[str] | None:
    """Empty for plain files, and None for a table that has more to offer than its texts."""
    if is_function(data.train):
        return None
    source = sources.load(data.train, "data.train", seed=0)
    files = plain_files(source)
    if files and data.targets == [LABEL] and len({Folder(f.location).parent for f in files}) > 1:
        return []
    if files and not (data.targets or data.columns or data.separator or data.features):
        with files[0].unpacked() as stream:
            words = stream.read(2**16).split()
        return [] if sum(w.isalpha() or not w.isascii() for w in words) > len(words) / 2 else None
    kind = TableKind(data)
    chunk = next(kind.open(source, None).chunks())
    profile, spec = columns.Profile.of(chunk), kind.spec()
    wanted = pair_up(data.features or [*profile.columns], [*profile.columns]).values()
    unused = pair_up([*spec.targets, *spec.ignore, *spec.categorical], [*profile.columns]).values()
    names = [name for name in wanted if name not in unused]
    varied = [name for name in names if columns.kinds.is_free_text(profile.columns[name])]
    short, sentences, long = (prose_columns(chunk, words) for words in (3, 5, 8))
    prose = [name for name in names if name in sentences or (name in short and name in varied)]
    others = sum(_is_input(name, profile.columns[name]) for name in names if name not in prose)
    room = 0
    if set(prose) & set(long) & set(varied) and importlib.util.find_spec("transformers"):
        room = _MOST_OTHER_COLUMNS
    fits = 1 <= len(prose) <= 2 and others <= room and (data.targets or len(profile.columns) == 1)
    return prose if fits else None


def _is_input(name: str, column: ColumnProfile) -> bool:
    """Whether a model of the table would use a column, once any stray cell is corrected."""
    kind = columns.kinds.kind_of(column)
    if kind == "number":
        return not columns.kinds.is_numeric_id(name, column)
    if kind != "text":
        return kind != "opaque"
    try:
        check_strays(name, column, "")
    except InputError:
        return True
    return not columns.kinds.is_free_text(column)
