"""Of two classes, the one that precision, recall and F1 are about."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.data.columns.keys import loose_key
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import InputError

_AFFIRMATIVE = ("1", "true", "yes")
_INITIALS = ({"y", "n"}, {"t", "f"})


def with_positive_class(
    info: DataInfo, given: str | bool | None, rows: Mapping[str, int] | None, format: int
) -> tuple[DataInfo, list[str]]:
    """With a note that names it. `rows` counts each label of data.train, so all folds agree."""
    if len(info.classes) != 2:
        if given is not None:
            holds = f"{info.num_classes:,} classes" if info.num_classes else "no classes"
            raise InputError(f"data.positive needs a target of two classes, and this has {holds}.")
        return info, []
    if format < 3:  # Such a job began with the second class.
        return info, []
    if given is None:
        place, reason = _default(info.classes, rows or {})
    else:
        place, reason = _place_of(given, info.classes), ""
    note = (
        f"The positive class is {info.classes[place]!r}{reason}: precision, recall, F1 and "
        "average precision are about it."
    )
    advice = " data.positive chooses the other." if given is None else ""
    return replace(info, positive=place), [note + advice]


def _default(classes: tuple[Label, ...], rows: Mapping[str, int]) -> tuple[int, str]:
    keys = [loose_key(str(label)) for label in classes]
    affirmative = ("y", "t") if set(keys) in _INITIALS else _AFFIRMATIVE
    for place in (1, 0):
        if keys[place] in affirmative:
            return place, ""
    first, second = (_rows_of(label, rows, exact=keys[0] == keys[1]) for label in classes)
    if first == second:
        return 1, ""
    return (0 if first < second else 1), ", the rarer"


def _rows_of(label: Label, rows: Mapping[str, int], exact: bool) -> int:
    if exact:
        return rows.get(str(label), 0)
    return sum(n for text, n in rows.items() if loose_key(str(text)) == loose_key(str(label)))


def _place_of(given: str | bool, classes: tuple[Label, ...]) -> int:
    for spell in (str, loose_key):
        places = [i for i, label in enumerate(classes) if spell(str(label)) == spell(str(given))]
        if len(places) == 1:
            return places[0]
    raise InputError(
        f"data.positive: there is no class {given!r}. The target has {classes[0]!r} and "
        f"{classes[1]!r}."
    )
