"""What `orchestrator init` makes of texts."""

import contextlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from orchestrator.config import tree
from orchestrator.config.data import DataConfig, is_function
from orchestrator.config.model_data import NAME
from orchestrator.data import columns
from orchestrator.data.columns.profile import ColumnProfile
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds import sources
from orchestrator.data.kinds.table import TableKind
from orchestrator.data.kinds.text_sources import LABEL, plain_files, prose_columns
from orchestrator.errors import InputError
from orchestrator.storage import Folder

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_MOST_OTHER_COLUMNS = 3


def guess(data: DataConfig, chosen: Mapping[str, Any]) -> tuple[Any, tree.Tree] | None:
    """The model and the data's settings, if it is text. `chosen` are the user's own settings."""
    name = chosen.get("model.name", NAME)
    asked = data.inferred_kind() == "text" or chosen.get("model.name") == NAME
    asked |= name == NAME and bool({"model.pretrained", "model.lora.r"} & chosen.keys())
    features: list[str] | None = None
    if not asked and (name != NAME or data.kind or data.inferred_kind() != "table"):
        return None
    for_mlp = chosen.keys() & {"model.hidden_size", "model.num_layers", "model.dropout"}
    if not asked and (for_mlp or data.keys_unused_by("text")):
        return None
    with contextlib.suppress(InputError):  # Reading it for good will say what is wrong.
        features = _text_columns(data)
    if not asked and features is None:
        return None
    settings = {"kind": "text", **({"features": features} if features and not data.ignore else {})}
    if name != NAME:
        return name, settings
    if any(key.startswith("model.config") for key in chosen) and "model.pretrained" not in chosen:
        return {"name": NAME}, settings
    return {
        "name": NAME,
        "pretrained": ENCODER if data.targets else DECODER,
        "lora": {"r": 8},
    }, settings


def for_fine_tuning(recipe: tree.Tree, rows: int, lora: bool) -> None:
    recipe["train"]["batch_size"] = 16
    if "epochs" in recipe["train"]:
        recipe["train"]["epochs"] = 6 if rows < 2000 else 3
    recipe["optimizer"]["lr"], rates = (2e-3, [3e-4, 1e-2]) if lora else (5e-5, [1e-5, 2e-4])
    recipe["schedule"] = {"name": "cosine", "warmup_steps": "10%"}
    recipe["sweep"] |= {"trials": 6, "space": {"optimizer.lr": {"loguniform": rates}}}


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
        columns.kinds.check_strays(name, column, "")
    except InputError:
        return True
    return not columns.kinds.is_free_text(column)
