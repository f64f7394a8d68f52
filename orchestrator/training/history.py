"""`history.json`: the metrics of each logged step, and how the run ended."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from orchestrator.checkpoint.formats import FORMAT, check_format
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome

NAME = "history.json"


class History:
    """Each entry is encoded once, however often the file is written."""

    def __init__(self, folder: Folder) -> None:
        self.outcome: Outcome | None = None
        self._folder = folder
        self._earlier: list[tuple[int, str]] = []
        self._latest: dict[str, Any] = {}

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._latest and self._latest["step"] != step:
            self._earlier.append((self._latest["step"], json.dumps(self._latest)))
            self._latest = {}
        self._latest = {"step": step, **self._latest, **metrics} | {"step": step}

    def read(self, notice: Callable[[str], None]) -> None:
        try:
            stored = self._folder.read_json(NAME)
            check_format(stored, f"{self._folder / NAME}")
            for entry in stored["history"]:
                self.add(entry["step"], entry)
            self.outcome = stored["outcome"] and Outcome(**stored["outcome"])
        except FileNotFoundError:
            pass
        except InputError:
            raise
        except (ValueError, KeyError, TypeError):
            notice(f"{NAME} is damaged. It will lack the metrics up to here.")

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, which is about to happen again."""
        kept = [line for at, line in self._earlier if at <= step]
        latest = [self._latest] if self._latest and self._latest["step"] <= step else []
        self.outcome, self._earlier, self._latest = None, [], {}
        for entry in [*map(json.loads, kept), *latest]:
            self.add(entry["step"], entry)

    def write(self) -> None:
        lines = [line for _, line in self._earlier]
        entries = ",\n".join([*lines, json.dumps(self._latest)] if self._latest else lines)
        outcome = json.dumps(self.outcome and dataclasses.asdict(self.outcome))
        text = f'{{"format": {FORMAT}, "outcome": {outcome}, "history": [\n{entries}\n]}}\n'
        self._folder.write(NAME, text.encode())
