"""An experiment's sources, opened, and the fingerprint of what they hold."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.checkpoint.model_folder import WEIGHTS, find_model, require_single
from orchestrator.config.data import DataConfig
from orchestrator.config.references import describe, stored
from orchestrator.data.io import digests
from orchestrator.data.kinds import classes_of, sources
from orchestrator.data.kinds.base import Kind, Source
from orchestrator.data.kinds.tokens import labels_each_token
from orchestrator.data.prepare.cached_parts import with_cached_parts
from orchestrator.data.prepare.inherited import Inherited
from orchestrator.errors import DataSettingError, InputError
from orchestrator.redact import masked
from orchestrator.storage import Folder

_HOOKS = {"transform", "collate"}


@dataclass(frozen=True)
class RawData:
    config: DataConfig
    """It has a placeholder for each source, so that it is small."""
    kind_name: str
    kind: Kind
    loaded: Mapping[str, Any]
    """Each source as a location or as data in memory, by its split."""
    opened: Mapping[str, Source]
    seed: int
    teacher: Folder | None
    fold: int = 0
    """Which of `data.folds` is held out."""
    inherited: Inherited | None = None

    @classmethod
    def of(
        cls, data: DataConfig, seed: int, teacher: str | None, sample: int | None, format: int
    ) -> "RawData":
        given = sources.with_builtin_target(data)
        seed = seed if given.seed is None else given.seed
        loaded = {
            split: sources.load(source, f"data.{split}", seed)
            for split, source in given.sources().items()
        }
        config = given.model_copy(update={name: name for name in loaded})
        name = kind_name(given, loaded["train"])
        # Tasks do not get the user's functions, whose modules may import torch.
        plain = config if name == "dataset" else config.model_copy(update=dict.fromkeys(_HOOKS))
        kind_class, _ = classes_of(name, plain)
        kind = kind_class(plain, sample, format)
        opened = open_sources(kind, loaded)
        model = find_model(Folder.at(teacher), "train.distill.teacher") if teacher else None
        if model:
            require_single(model, "train.distill.teacher")
        return cls(config, name, kind, loaded, opened, seed, model)

    def is_small(self) -> bool:
        """Whether this process would be done with it before Ray Data had started its own."""
        if self.kind_name == "text" or any(map(sources.is_ray_dataset, self.loaded.values())):
            return False
        for source in self.opened.values():
            first_two = list(itertools.islice(source.chunks(), 2))
            if len(first_two) != 1:
                return False
        return True

    def parsed_once(self) -> "RawData":
        """Return a copy that keeps the parsed rows of `data.train` in memory, if they fit."""
        train = self.opened["train"]
        return replace(self, opened={**self.opened, "train": with_cached_parts(train)})

    def settings(self) -> dict[str, Any]:
        """Return the settings that say how to read rows, as JSON."""
        unwanted = {"train", "validation", "test", "loader_workers", *_HOOKS}
        return self.config.model_dump(mode="json", exclude=unwanted, exclude_defaults=True)

    def hooks(self) -> dict[str, Any]:
        given = {name: getattr(self.config, name) for name in sorted(_HOOKS)}
        return {name: masked(stored(hook)) for name, hook in given.items() if hook}

    def fingerprint(self) -> str:
        settings = self.settings() | self.config.model_dump(include={"validation", "test"})
        for hook in self.hooks():  # Only the function's name counts, since its file may move.
            _, _, function_name = describe(getattr(self.config, hook)).rpartition(":")
            settings[hook] = function_name
        settings.pop("tokenizer", None)  # The source's content has it, wherever it lies.
        settings |= {"kind": self.kind_name, "seed": self.seed}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        if self.inherited:
            digest.update(self.inherited.digest())
        contents = {split: source.content() for split, source in self.opened.items()}
        if self.teacher:
            contents["teacher"] = digests.of_files([(self.teacher / WEIGHTS).location])
        for name, content in contents.items():
            digest.update(name.encode())
            for piece in content:
                digest.update(piece)
        return digest.hexdigest()[:24]


def kind_name(config: DataConfig, train: Any) -> str:
    """Decide the kind of data from the settings and from the loaded training source."""
    name = config.inferred_kind()
    if name == "arrays" and not config.kind and not config.keys_unused_by("tokens"):
        return "tokens" if labels_each_token(train) else name
    if not sources.is_items(train):
        return "table" if name == "dataset" else name
    if config.kind or config.window:
        raise InputError(f"data.train is a torch Dataset, which cannot be read as {name!r}.")
    unused = config.keys_unused_by("dataset")
    if unused:
        raise InputError(f"data.{unused[0]} would have no effect: data.train is a torch Dataset.")
    return "dataset"


def open_sources(kind: Kind, loaded: Mapping[str, Any]) -> dict[str, Source]:
    """Open each source, beginning with `train`. An error's message names the setting."""
    opened: dict[str, Source] = {}
    for split, source in loaded.items():
        try:
            opened[split] = kind.open(source, opened.get("train"))
        except InputError as error:
            if split == "train" and isinstance(error, DataSettingError):
                raise
            raise InputError(f"data.{split}: {error}") from None
    return opened
