"""Nested state as JSON beside a flat mapping of tensors, so that nothing needs a pickle."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from orchestrator.checkpoint.shards import Shard
from orchestrator.errors import InputError


def split(value: Any, tensors: dict[str, Any], path: str = "") -> Any:
    """Return the JSON of `value`. Its tensors and shards go into `tensors`, each by its path."""
    if isinstance(value, Tensor | Shard):
        while path in tensors:
            path += "_"
        tensors[path] = value
        return {"$tensor": path}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(float(value))}
    prefix = f"{path}/" if path else ""
    if isinstance(value, list | tuple):
        items = [split(item, tensors, f"{prefix}{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        members = {key: split(item, tensors, f"{prefix}{key}") for key, item in value.items()}
        if all(isinstance(key, str) and not key.startswith("$") for key in members):
            return members
        return {"$pairs": [[split(key, tensors, path), item] for key, item in members.items()]}
    if getattr(value, "shape", None) == ():  # A NumPy scalar.
        return split(value.item(), tensors, path)
    raise InputError(
        f"A checkpoint holds tensors and JSON values only, and {path} is a {type(value).__name__}."
    )


def join(stored: Any, tensors: Mapping[str, Tensor | Shard]) -> Any:
    """Rebuild the value that `split` has taken apart."""
    match stored:
        case {"$tensor": name}:
            return tensors[name]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(join(items, tensors))
        case {"$pairs": pairs}:
            return dict(join(pairs, tensors))
        case dict():
            return {key: join(item, tensors) for key, item in stored.items()}
        case list():
            return [join(item, tensors) for item in stored]
    return stored
