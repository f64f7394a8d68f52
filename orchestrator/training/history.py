"""`history.json`: the metrics of each logged step, and how the run ended."""

import dataclasses
import json
from collections.abc import Callable, Mapping

from orchestrator.checkpoint.model_folder import FORMAT
from orchestrator.storage import Damaged, Folder
from orchestrator.training.contract import Outcome

NAME = "history.json"


class History:
    """Entries are kept as JSON, since the whole file is written at every checkpoint."""

    def __init__(self, folder: Folder) -> None:
        self.outcome: Outcome | None = None
        self._folder = folder
        self._entries: dict[int, str] = {}

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = json.loads(self._entries[step]) if step in self._entries else {"step": step}
        self._entries[step] = json.dumps({**entry, **metrics, "step": step})

    def __len__(self) -> int:
        return len(self._entries)

    def read(self, notice: Callable[[str], None], folder: Folder | None = None) -> None:
        """From the run's folder, or from a checkpoint's that has a copy."""
        try:
            stored = (folder or self._folder).read_versioned(NAME, FORMAT)
            for entry in stored["history"]:
                self.add(entry["step"], entry)
            self.outcome = stored["outcome"] and Outcome(**stored["outcome"])
        except FileNotFoundError:
            pass
        except (Damaged, KeyError, TypeError):
            notice(f"{NAME} is damaged. It will lack the metrics up to here.")

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, which is about to happen again."""
        self.outcome = None
        self._entries = {at: entry for at, entry in self._entries.items() if at <= step}

    def write(self) -> None:
        self._folder.write(NAME, self.content())

    def content(self) -> bytes:
        entries = ",\n".join(self._entries.values())
        outcome = json.dumps(self.outcome and dataclasses.asdict(self.outcome))
        text = f'{{"format": {FORMAT}, "outcome": {outcome}, "history": [\n{entries}\n]}}\n'
        return text.encode()
