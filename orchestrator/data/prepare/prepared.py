"""Prepared data as it is handed to workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from orchestrator.config.data import DataConfig
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.kinds import sources
from orchestrator.data.loader.examples import Examples
from orchestrator.data.loader.stores import MemoryStore, Store
from orchestrator.data.loader.stream import StreamStore
from orchestrator.data.prepare.classes import ClassRows
from orchestrator.data.prepare.split_plan import SplitReport
from orchestrator.datainfo import DataInfo
from orchestrator.errors import RunError
from orchestrator.training.contract import TrialData


@dataclass(frozen=True)
class UserDataset:
    """A torch Dataset, or the function that each worker calls to make it."""

    source: Any
    key: str
    seed: int
    length: int

    def load(self) -> Any:
        dataset = sources.load(self.source, self.key, self.seed)
        if len(dataset) != self.length:
            raise RunError(
                f"{self.key} gave {self.length:,} items at first, and now {len(dataset):,}. "
                "It must give the same dataset each time, on every node."
            )
        return dataset


@dataclass(frozen=True)
class Prepared:
    """Describes the shards, and holds none of their rows."""

    info: DataInfo
    fingerprint: str
    preprocessing: Mapping[str, Any]
    notes: Sequence[str]
    """What was dropped, filled or detected."""
    columns: Sequence[tuple[str, str]]
    """How each column was read."""
    splits: Mapping[str, StoredSplit]
    config: DataConfig
    """It has a placeholder for each source."""
    engine: Engine = "local"
    sample: int | None = None
    datasets: Mapping[str, UserDataset] = field(default_factory=dict)
    """The user's torch Datasets, by the split that each was given for."""
    held: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The blocks of each split that Ray Data has left in the object store."""
    other_folds: Sequence["Prepared"] = ()
    """With `data.folds` this is the first fold."""
    split: SplitReport = field(default_factory=SplitReport)
    class_rows: ClassRows = field(default_factory=dict)

    @property
    def rows(self) -> dict[str, int]:
        """The examples in each split; for a series, the windows."""
        return {name: len(self._store(name)) for name in self.splits}

    @property
    def examples(self) -> Examples:
        """Cuts examples from the rows as they are stored, before any transform."""
        return Examples(DataInfo.from_json(self.preprocessing["info"]))

    def open(self, stores: dict[Any, dict[str, Store]] | None = None) -> TrialData:
        """Nothing is read until a batch is asked for. Calls with one `stores` share the rows."""
        from orchestrator.data.loader.hooks import Hooks
        from orchestrator.data.loader.rows import SplitRows

        stores = {} if stores is None else stores
        folder = self.splits["train"].folder
        if folder not in stores:
            stores[folder] = {name: self._store(name) for name in self.splits}
        loaders = {name: cache(dataset.load) for name, dataset in self.datasets.items()}
        hooks = Hooks(self.config, self.preprocessing["format"])
        rows = {}
        for name in self.splits:
            training = name == "train"
            shuffle = training and self.config.shuffle
            dataset = loaders.get(name) or loaders.get("train")
            rows[name] = SplitRows(
                stores[folder][name], self.examples, hooks, training, shuffle, dataset
            )
        validation, test = rows.get("validation"), rows.get("test")
        others = [fold.open(stores) for fold in self.other_folds]
        return TrialData(self.info, rows["train"], validation, test, self.preprocessing, others)

    def _store(self, name: str) -> Store:
        split = self.splits[name]
        if split.piece_rows and not self.sample:
            return StreamStore(split, self.engine)
        stride = self.config.stride if name == "train" else 1
        starts = self.examples.starts(split.segments or [split.rows], stride)
        if self.sample:
            total = sum(other.rows for other in self.splits.values())
            wanted = max(1, self.sample * split.rows // total)
            starts = starts[:: math.ceil(len(starts) / wanted)]
        return MemoryStore(split, self.examples, starts, self.held.get(name, ()))
