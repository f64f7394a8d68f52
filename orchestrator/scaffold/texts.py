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
    """Return the settings that read the data as text, or None if it is not text."""
    is_asked_for = data.inferred_kind() == "text" or model == NAME
    is_plain_table = data.inferred_kind() == "table" and not data.kind
    if not is_asked_for and (model or not is_plain_table or data.keys_unused_by("text")):
        return None
    features: list[str] | None = None
    with contextlib.suppress(InputError):  # Preparing the data will say what is wrong.
        features = _text_columns(data)
    if not is_asked_for and features is None:
        return None
    if features and not data.ignore:
        return {"kind": "text", "features": features}
    return {"kind": "text"}


def model_settings(data: DataConfig, chosen: Mapping[str, Any]) -> tree.Tree:
    """Choose a small pretrained model with LoRA, unless the user configures a new one."""
    if any(key.startswith("model.config") for key in chosen) and "model.pretrained" not in chosen:
        return {"name": NAME}
    return {"name": NAME, "pretrained": ENCODER if data.targets else DECODER, "lora": {"r": 8}}


def _text_columns(data: DataConfig) -> list[str] | None:
    """Return the columns of text, [] for plain text files, or None if the data is not text."""
    if is_function(data.train):
        return None
    source = sources.load(data.train, "data.train", seed=0)
    files = plain_files(source)
    if files and data.targets == [LABEL]:
        class_folders = {Folder(file.location).parent for file in files}
        if len(class_folders) > 1:
            return []
    has_table_settings = data.targets or data.columns or data.separator or data.features
    if files and not has_table_settings:
        with files[0].unpacked() as stream:
            return [] if _is_mostly_words(stream.read(2**16)) else None
    kind = TableKind(data)
    return _prose_of_table(data, kind, next(kind.open(source, None).chunks()))


def _is_mostly_words(content: bytes) -> bool:
    tokens = content.split()
    words = [token for token in tokens if token.isalpha() or not token.isascii()]
    return len(words) > len(tokens) / 2


def _prose_of_table(data: DataConfig, kind: TableKind, chunk: Any) -> list[str] | None:
    """Return a table's one or two columns of prose, unless it has more to offer than those."""
    profiles = columns.Profile.of(chunk).columns
    spec = kind.spec()
    all_names = list(profiles)
    wanted = pair_up(data.features or all_names, all_names).values()
    unused = pair_up([*spec.targets, *spec.ignore, *spec.categorical], all_names).values()
    names = [name for name in wanted if name not in unused]

    free_text = [name for name in names if columns.kinds.is_free_text(profiles[name])]
    phrases = prose_columns(chunk, 3)
    sentences = prose_columns(chunk, 5)
    long_texts = prose_columns(chunk, 8)
    prose = [name for name in names if name in sentences or (name in phrases and name in free_text)]
    if not 1 <= len(prose) <= 2 or not (data.targets or len(all_names) == 1):
        return None

    other_inputs = [name for name in names if name not in prose and _is_input(name, profiles[name])]
    if not other_inputs:
        return prose
    # Long texts are worth giving up a few other columns for, if a pretrained model can read them.
    has_long_texts = any(name in long_texts and name in free_text for name in prose)
    if has_long_texts and len(other_inputs) <= _MOST_OTHER_COLUMNS:
        return prose if importlib.util.find_spec("transformers") else None
    return None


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
