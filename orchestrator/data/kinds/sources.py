"""Turning a source, as the settings name it, into something that a kind can open."""

import os
import sys
from typing import Any

from orchestrator.config.data import BUILTIN_PREFIX, OBJECT_PREFIX, DataConfig, is_function
from orchestrator.config.references import describe
from orchestrator.data.io import users_tasks
from orchestrator.data.io.builtin import TARGET, load_builtin
from orchestrator.errors import InputError
from orchestrator.usercode.resolving import resolve


def load(source: Any, key: str, seed: int) -> Any:
    """Return a location as text, or data in memory. A function of the user's is called, seeded."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    if isinstance(source, str) and source.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{key} was a {source.removeprefix(OBJECT_PREFIX)[:-1]} given from Python, which a "
            f"run folder does not keep. Give it again from Python, or set {key} to a file."
        )
    if isinstance(source, str) and source.startswith(BUILTIN_PREFIX):
        return load_builtin(source.removeprefix(BUILTIN_PREFIX))
    if not is_function(source):
        _refuse_loader(source, key)
        return source
    from orchestrator.data.loader.seeding import reseed
    from orchestrator.training.randomness import keeping_random_state

    with keeping_random_state(), users_tasks.may_run():
        reseed(seed)
        made = resolve(source, key)()
    _refuse_loader(made, key)
    if not (is_items(made) or is_ray_dataset(made) or hasattr(made, "columns")):
        raise InputError(
            f"{key}: {describe(source)} returned a {type(made).__name__}. It should return a "
            "torch Dataset with __len__ and __getitem__, a Ray Dataset or a data frame."
        )
    return made


def _refuse_loader(source: Any, key: str) -> None:
    """Refuse a DataLoader, since a run can resume only if we choose the order of the rows."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is None or not isinstance(source, torch_data.DataLoader):
        return
    settings = []
    if source.batch_size:
        settings.append(f"train.batch_size: {source.batch_size}")
    if source.num_workers:
        settings.append(f"data.loader_workers: {source.num_workers}")
    if source.collate_fn not in (torch_data.default_collate, torch_data.default_convert):
        function = describe(source.collate_fn).rpartition(":")[2]
        settings.append(f"data.collate: FILE.py:{function}")
    advice = f", and write {', '.join(settings)}" if settings else ""
    raise InputError(
        f"{key} is a DataLoader. Give its `.dataset` instead{advice}. The training rows are "
        "shuffled unless data.shuffle is false."
    )


def with_builtin_target(config: DataConfig) -> DataConfig:
    builtin = isinstance(config.train, str) and config.train.startswith(BUILTIN_PREFIX)
    if not builtin or config.target or config.inferred_kind() != "table":
        return config
    problem = "regression" if config.train.endswith("diabetes") else "classification"
    return config.model_copy(update={"target": TARGET, "problem": config.problem or problem})


def is_ray_dataset(source: Any) -> bool:
    module = sys.modules.get("ray.data")
    return module is not None and isinstance(source, module.Dataset)


def is_items(source: Any) -> bool:
    """Tell whether the source is a map-style dataset, and not a table or an array."""
    kind = type(source)
    library = kind.__module__.partition(".")[0]
    if library in ("pandas", "polars", "pyarrow", "numpy", "ray") or isinstance(source, str | dict):
        return False
    iterable = any(base.__name__ == "IterableDataset" for base in kind.__mro__)
    indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return indexed and not iterable and not hasattr(source, "__dlpack__")
