"""Hydra, whose parser is the composition of the config."""

import argparse
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.programs.probe.forms import Form
from orchestrator.programs.probe.parser import (
    UNSEEN,
    Choice,
    Declared,
    Refused,
    Unknown,
    as_plain,
    type_of,
)


class Hydra:
    name = "hydra"

    def __init__(
        self, hydra: Any, config_name: str | None, parser: argparse.ArgumentParser
    ) -> None:
        self._hydra, self._config_name, self._parser = hydra, config_name, parser
        self._composed: dict[tuple[str, ...], dict[str, Any]] = {}
        self._config: dict[str, Any] = {}
        """The config with the chosen options of its groups, and no other parameter."""

    def select(self, fixed: Sequence[str], params: Mapping[str, Any]) -> None:
        groups = []
        for name, value in params.items():
            if self._is_group(name, value):
                groups += _form(name).words(value)
        self._config = self.parse([*fixed, *groups])

    def _options_of(self, group: str) -> list[str]:
        group = group.lstrip("+~").partition("@")[0]
        return list(self._hydra.config_loader.get_group_options(group)) if group else []

    def _is_group(self, name: str, value: Any) -> bool:
        return not isinstance(value, dict) and bool(self._options_of(name))

    def declared(self) -> list[Declared]:
        found = [
            Declared(group, [], chosen, "str", self._options_of(group))
            for group, chosen in self._config["hydra"]["runtime"]["choices"].items()
            if not group.startswith("hydra/")
        ]
        settings = {key: value for key, value in self._config.items() if key != "hydra"}
        for name, value in _leaves(settings):
            required = value == "???"
            default = None if required else as_plain(value)
            found.append(Declared(name, [], default, type_of(default), required=required))
        return found

    def commands(self) -> list[str]:
        return []

    def takes_whole(self, name: str) -> bool:
        return False

    def choose(self, name: str, value: Any, style: str) -> Choice:
        if style not in ("auto", "hydra"):
            raise Refused(f"it uses Hydra, so write `arguments: hydra`, not {style}")
        if self._is_group(name, value):
            return Choice(_form(name), name, UNSEEN)  # Composing fails for an unknown option.
        if name.startswith("~"):
            return Choice(Form(name if value else "", "fixed"), name, UNSEEN)
        if not name.startswith(("+", "hydra.")) and self.read(self._config, name) is UNSEEN:
            raise Unknown
        return Choice(_form(name), name.lstrip("+"), value)

    def parse(self, words: list[str]) -> Any:
        overrides = tuple(self._parser.parse_args(words).overrides)
        if overrides not in self._composed:
            run_mode = importlib.import_module("hydra.types").RunMode.RUN
            config = self._hydra.compose_config(self._config_name, list(overrides), run_mode)
            omegaconf = importlib.import_module("omegaconf")
            self._composed[overrides] = omegaconf.OmegaConf.to_container(config, resolve=False)
        return self._composed[overrides]

    def read(self, parsed: Any, dest: str) -> Any:
        for step in dest.split("."):
            if isinstance(parsed, list):
                parsed = dict(enumerate(parsed))
            if not isinstance(parsed, dict):
                return UNSEEN
            by_name = {str(key): value for key, value in parsed.items()}
            parsed = by_name.get(step, UNSEEN)
        return parsed


def _form(name: str) -> Form:
    return Form(name, "joined", "hydra")


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
