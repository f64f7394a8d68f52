"""The `model` section, and what a shipped model means for the way that its data is read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pydantic import ConfigDict, Field, field_validator

from orchestrator.config import paths, tree
from orchestrator.config.data import DataConfig
from orchestrator.config.references import SHIPPED_MODELS, is_reference
from orchestrator.config.section import Named, Reference
from orchestrator.errors import InputError, suggest
from orchestrator.hub import TextModel


class ModelConfig(Named):
    model_config = ConfigDict(extra="allow")

    name: Reference
    """A shipped model, `file.py:Class` or `package.module:Class`. Any other key goes to it."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if hasattr(name, "state_dict") and not isinstance(name, type):
            raise ValueError("give the class, or a function that builds the model, not an instance")
        if not isinstance(name, str) or name in SHIPPED_MODELS:
            return name
        if name.endswith(".py"):
            raise ValueError(f"name the class too, as in {name}:Net")
        if not is_reference(name):
            raise ValueError(
                f"there is no shipped model {name!r}. {suggest(name, SHIPPED_MODELS)} "
                "Your own is written file.py:Class"
            )
        return name

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


NAME = "transformers"
_LENGTH_KEY_PARTS = ("model_type", "pad_token_id", "text_config", "position", "seq_len", "length")


class HasModelAndData(Protocol):
    """The part of an `Experiment` that this module reads. That class imports this module."""

    @property
    def run(self) -> Any: ...

    @property
    def model(self) -> ModelConfig: ...

    @property
    def data(self) -> DataConfig: ...


class TextData(DataConfig):
    """The `data` section for a shipped model that knows how many tokens it takes."""

    text_model: Any = Field(default=None, exclude=True)
    """A `TextModel`. One without settings has no limit."""


def text_model_of(experiment: HasModelAndData) -> TextModel | None:
    """Describe a `transformers` model, with only those changes that may limit the text length."""
    if experiment.run or experiment.model.name not in (NAME, SHIPPED_MODELS[NAME]):
        return None
    arguments = experiment.model.arguments
    pretrained, revision = arguments.get("pretrained"), arguments.get("revision")
    changes = arguments.get("config") or {}
    if not isinstance(changes, Mapping) or not isinstance(pretrained, str | None):
        raise InputError("model.pretrained should be text, and model.config a mapping.")
    if not isinstance(revision, str | None):
        raise InputError(f"model.revision should be text. Put {revision} in quotes.")
    kept = {k: v for k, v in changes.items() if any(part in k for part in _LENGTH_KEY_PARTS)}
    if "transformers_version" in changes:
        kept = dict(changes)
    return TextModel(pretrained, revision, kept)


def data_of(experiment: HasModelAndData) -> DataConfig:
    """Return the `data` section with the defaults that the model brings.

    `transformers` reads text, by default with the model's own tokenizer.
    """
    data, model = experiment.data, experiment.model
    if model.name == "tabm" and not data.categories:
        data = data.model_copy()
        data.__dict__["categories"] = "ordinal"  # Still counts as unset.
    if model.name == "ssm" and (data.kind == "text" or data.tokenizer):
        return _for_model(data, TextModel())
    if data.kind not in (None, "text"):
        return data
    text_model = text_model_of(experiment)
    if text_model is None:
        return data
    if model.name != NAME:  # Named by its class, it brings no defaults.
        return _for_model(data, text_model)
    own = text_model.pretrained
    if own and text_model.revision and not Path(own).is_dir():
        own = f"{own}@{text_model.revision}"
    tokenizer = own if data.tokenizer in (None, text_model.pretrained) else data.tokenizer
    data = data.model_copy(update={"kind": "text", "tokenizer": tokenizer})
    return _for_model(data, text_model)


def _for_model(data: DataConfig, model: TextModel) -> TextData:
    return TextData.model_construct(data.model_fields_set, **dict(data), text_model=model)


def with_folders(settings: Mapping[str, Any], bases: Sequence[Path]) -> Any:
    """Make `model.pretrained` and `data.tokenizer` absolute where they name a local folder.

    A hub name and a relative path look alike. It is a path if one of `bases` has such a folder.
    """
    keys = ["data.tokenizer"]
    if NAME in (settings.get("model"), tree.flatten(settings).get("model.name")):
        keys.append("model.pretrained")

    def anchored(key: str, text: str) -> str:
        if key not in keys:
            return text
        candidates = [os.path.normpath(base / Path(text).expanduser()) for base in bases]
        for candidate in candidates:
            if Path(candidate).is_dir():
                return candidate
        return candidates[0] if text.startswith((".", "~")) else text

    return paths.map_texts("", settings, anchored)
