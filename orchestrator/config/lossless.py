"""Storing users' arguments as JSON, which by itself would turn the key 0 into "0"."""

from collections.abc import Callable, Mapping
from typing import Any

_PAIRS = "$pairs"


def plain(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """Convert a value to plain data, with `otherwise(object)` for each object that is not."""
    if isinstance(value, Mapping):
        return {_key(key, otherwise): plain(item, otherwise) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, otherwise) for item in value]
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # a NumPy scalar
        return value.item()
    return value if value is None or isinstance(value, str | int | float) else otherwise(value)


def _key(key: Any, otherwise: Callable[[Any], Any]) -> Any:
    return otherwise(key) if isinstance(key, tuple) else plain(key, otherwise)


def is_plain(value: Any) -> bool:
    objects: list[Any] = []
    plain(value, objects.append)
    return not objects


def pack(value: Any) -> Any:
    """Prepare plain data for JSON: a mapping with other keys than text becomes a list of pairs."""
    if isinstance(value, list):
        return [pack(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if all(isinstance(key, str) and key != _PAIRS for key in value):
        return {key: pack(item) for key, item in value.items()}
    return {_PAIRS: [[key, pack(item)] for key, item in value.items()]}


def unpack(stored: Any) -> Any:
    """Undo `pack`."""
    if isinstance(stored, list):
        return [unpack(item) for item in stored]
    if not isinstance(stored, Mapping):
        return stored
    pairs = stored.get(_PAIRS) or stored.items()
    return {key: unpack(item) for key, item in pairs}
