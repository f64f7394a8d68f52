"""Deciding whether a target holds classes or values, and which classes."""

import re
from collections import Counter
from dataclasses import dataclass, field

from orchestrator.data.columns import checks, kinds
from orchestrator.data.columns.features import Number
from orchestrator.data.columns.keys import looser_key
from orchestrator.data.columns.profile import ColumnProfile
from orchestrator.data.columns.statistics import MAX_DISTINCT
from orchestrator.datainfo import Label
from orchestrator.errors import DataSettingError, InputError

_FEW_CLASSES = 20
_CLASS_NAME = re.compile(r"label|class|categor", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    description: str
    classes: tuple[Label, ...] = ()
    scale: Number | None = None
    notes: list[str] = field(default_factory=list)


def fit_target(
    name: str, whole: ColumnProfile, train: ColumnProfile, problem: str | None
) -> Target:
    kind = kinds.kind_of(whole)
    if kind == "empty" or not train.cells["present"]:
        raise DataSettingError(f"data.target: column {name!r} has no value in any training row.")
    if kind in ("list", "opaque") or (kind == "date" and problem != "classification"):
        raise DataSettingError(f"data.target: column {name!r} should hold numbers or labels.")
    checks.check_marks(whole)
    if kind == "text" and problem is None:
        checks.check_strays(name, whole, "set data.problem to classification")
    if problem == "regression" and kind == "text":
        raise InputError(
            f"{checks.stray_of(name, whole)} is not a number, which a target must be for "
            "regression, for a series, and beside other targets."
        )
    notes: list[str] = []
    if problem is None and kind == "number":
        problem, notes = _infer(name, whole)
    if problem == "regression":
        moments = train.truths() if kind == "boolean" else train.numbers
        scale = Number(name, *Number.statistics(moments, True), kinds.unit_of(whole) or "")
        return Target("target: a number", scale=scale, notes=notes)
    if problem is None and kind == "text" and kinds.is_free_text(whole):
        raise DataSettingError(
            f"data.target: most values of {name!r} occur only once, as IDs and free text do. "
            "If they are classes all the same, set data.problem to classification."
        )
    classes = _classes(name, whole, train, kind)
    if kind == "text" and whole.format > 2:
        classes = _one_spelling_each(classes, whole.texts or Counter())
    notes += _alike(name, classes)
    if kind == "text":
        notes += _respelled(name, whole, classes)
    shown = ", ".join(map(repr, classes[:6]))
    if len(classes) > 6:
        shown += ", …"
    return Target(f"target: {len(classes)} classes ({shown})", classes, notes=notes)


def _infer(name: str, column: ColumnProfile) -> tuple[str, list[str]]:
    """Choose the problem for a target of numbers, with a note if it could be the other one."""
    if not column.whole or column.value_counts is None or column.units:
        return "regression", []
    distinct = len(column.value_counts.values)
    repeated = 2 * distinct <= column.cells["number"]
    if distinct <= 2 or (repeated and (column.cells["code"] or _CLASS_NAME.search(name))):
        return "classification", []
    has_few_values = distinct <= _FEW_CLASSES
    if not repeated and not has_few_values:
        return "regression", []
    if repeated and has_few_values:
        chosen, other = "classification", "regression"
    else:
        chosen, other = "regression", "classification"
    note = (
        f"The target {name!r} has {distinct} distinct whole numbers and is used for {chosen}. "
        f"Set data.problem to {other} if that is wrong."
    )
    return chosen, [note]


def _classes(name: str, whole: ColumnProfile, train: ColumnProfile, kind: str) -> tuple[Label, ...]:
    numeric = kinds.by_number(whole)
    counts = train.counts(numeric)
    if counts is None:
        raise DataSettingError(
            f"data.target: column {name!r} has too many distinct values to be classes; the limit "
            f"is {MAX_DISTINCT:,}. If they are measurements, set data.problem to regression."
        )
    classes: list[Label] = [*sorted(counts)]
    if numeric:
        classes = [*sorted(map(int if whole.whole else float, counts))]
    elif kind == "boolean":
        classes = _truths(counts)
    if len(classes) < 2:
        raise DataSettingError(
            f"data.target: the training rows have fewer than two classes in {name!r}: {classes}."
        )
    return tuple(classes)


def _one_spelling_each(classes: tuple[Label, ...], counts: Counter[str]) -> tuple[Label, ...]:
    """Make one class of `Spam`, `spam` and `spam.`, under the commonest of these spellings."""
    spellings: dict[str, list[str]] = {}
    for label in map(str, classes):
        is_word = len(label.rstrip(".")) > 2 and any(map(str.isalpha, label))
        key = looser_key(label) if is_word else f" {label}"  # No word's key begins with a space.
        spellings.setdefault(key, []).append(label)
    for group in spellings.values():
        if len(group) > 1 and not all(map(_has_usual_case, group)):
            return classes  # Letter case has a meaning here, as in the genotype AaBb.
    if len(spellings) < 2:
        return classes
    return tuple(sorted(max(group, key=counts.__getitem__) for group in spellings.values()))


def _has_usual_case(label: str) -> bool:
    return label in (label.lower(), label.upper(), label.title(), label.capitalize())


def _truths(counts: Counter[str]) -> list[Label]:
    """Return the classes of a boolean target, each in its commonest letter case."""
    rarest_first = sorted(counts, key=lambda text: (counts[text], text))
    spellings = {text.lower(): text for text in rarest_first}
    if spellings.keys() <= {"true", "false"}:
        return [word == "true" for word in sorted(spellings)]
    return [spellings[word] for word in sorted(spellings)]


def _respelled(name: str, whole: ColumnProfile, classes: tuple[Label, ...]) -> list[str]:
    by_key = {looser_key(str(label)): label for label in classes}
    pairs = []
    for spelling in sorted(set(whole.texts or ()) - set(classes)):
        key = looser_key(spelling)
        if key in by_key:
            pairs.append(f"{spelling!r} counts as {by_key[key]!r}")
    if not pairs:
        return []
    return [f"The target {name!r}: {', '.join(pairs[:5])}."]


def _alike(name: str, classes: tuple[Label, ...]) -> list[str]:
    seen: dict[str, Label] = {}
    for label in classes:
        first = seen.setdefault(looser_key(str(label)), label)
        if first != label:
            return [f"{first!r} and {label!r} are two classes of {name!r}. Is one misspelt?"]
    return []
