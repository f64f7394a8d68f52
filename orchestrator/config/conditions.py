"""`when`: which keys of the search space a trial has."""

import graphlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.config.space import Dimension, Draw, Space
from orchestrator.errors import suggest

_MOST_VALUES = 1000


def holds(wanted: Any, value: Any) -> bool:
    """A section that is chosen as a mapping also goes by its name."""
    names = [value, *([value["name"]] if isinstance(value, dict) and "name" in value else [])]
    return any(n == wanted or (isinstance(wanted, list) and n in wanted) for n in names)


def allowing(parent: Dimension, wanted: Any) -> list[int]:
    """The places of a key at which a condition on it holds."""
    return [place for place in parent.places or () if holds(wanted, parent.value_at(place))]


def in_order(space: Space) -> list[str]:
    """Each key after those that it depends on."""
    graph = {key: list(dimension.when or ()) for key, dimension in space.items()}
    return list(graphlib.TopologicalSorter(graph).static_order())


def check(space: Space) -> None:
    for key, dimension in space.items():
        for name, wanted in (dimension.when or {}).items():
            _check_one(f"`when` of {key}", space, name, wanted)
    try:
        in_order(space)
    except graphlib.CycleError as error:
        raise ValueError(f"the conditions form a cycle: {' -> '.join(error.args[1])}") from None
    if any(dimension.when for dimension in space.values()):
        possible = {key for fixed, free in branches(space) for key in (*fixed, *free)}
        for key in (key for key in space if key not in possible):
            raise ValueError(f"`when` of {key} contradicts the conditions of the keys it names")


def _check_one(where: str, space: Space, name: str, wanted: Any) -> None:
    if name not in space:
        raise ValueError(f"{where} names {name}, which is not swept. {suggest(name, space)}")
    parent = space[name]
    if parent.size > _MOST_VALUES:
        raise ValueError(
            f"{where} names {name}, which must be a choice, or at most {_MOST_VALUES:,} integers"
        )
    is_one = not isinstance(wanted, list) or not wanted or wanted in (parent.choice or ())
    for value in [wanted] if is_one else wanted:
        if not allowing(parent, value):
            raise ValueError(f"{where} needs {name} to be {value!r}, which it never is")


def active(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """Of settings, those whose conditions hold. One on a key that is not given does not count."""
    kept = dict(values)
    for key in in_order(space):
        for name, wanted in (space[key].when or {}).items():
            if name in values and not (name in kept and holds(wanted, kept[name])):
                kept.pop(key, None)
    return kept


def ruled_out(space: Space, values: Mapping[str, Any]) -> list[str]:
    """The keys that these settings lack because a condition fails."""
    absent = {key: None for key in space if space[key].when and key not in values}
    return [key for key in absent if key not in active(space, {**values, key: None})]


def pruned(space: Space, draw: Draw) -> Draw:
    values = active(space, {key: space[key].value_at(place) for key, place in draw.items()})
    return {key: draw[key] for key in space if key in values}


def branches(space: Space) -> Iterator[tuple[Draw, list[str]]]:
    """Each way to set the keys that conditions name, with the other keys that it then has."""
    parents = {name for dimension in space.values() for name in dimension.when or ()}

    def has(key: str, fixed: Draw) -> bool:
        wanted = (space[key].when or {}).items()
        return all(n in fixed and holds(w, space[n].value_at(fixed[n])) for n, w in wanted)

    def grow(fixed: Draw, left: list[str]) -> Iterator[tuple[Draw, list[str]]]:
        if not left:
            yield fixed, [key for key in space if key not in parents and has(key, fixed)]
        elif has(left[0], fixed):
            for place in space[left[0]].places or ():
                yield from grow(fixed | {left[0]: place}, left[1:])
        else:
            yield from grow(fixed, left[1:])

    return grow({}, [key for key in in_order(space) if key in parents])


def count(space: Space, keys: list[str]) -> float:
    """The combinations of some keys."""
    return math.prod(space[key].size for key in keys)


def size(space: Space) -> float:
    """The distinct settings in a space."""
    return sum(count(space, free) for _, free in branches(space))


def settled(space: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A space as it is written, once some of its former keys are held at `values`."""
    left = dict(space)
    for key, written in space.items():
        when = written.get("when") if isinstance(written, Mapping) else None
        if not isinstance(when, Mapping) or not when.keys() & values.keys():
            continue
        if not all(holds(when[name], values[name]) for name in when.keys() & values.keys()):
            del left[key]
            return settled(left, {**values, key: object()})
        rest = {name: wanted for name, wanted in when.items() if name not in values}
        left[key] = {k: v for k, v in {**written, "when": rest}.items() if v != {}}
    return left
