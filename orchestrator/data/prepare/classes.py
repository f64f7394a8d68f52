"""The target's classes: which is the positive one, and whether each split has those it needs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import given_modes
from orchestrator.data.columns.keys import loose_key, looser_key
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import InputError

ClassRows = Mapping[str, Mapping[str, int]]
"""Maps each split to its number of rows of each class."""

_FEW = 0.02
"""Training may take the classes that come late if they have at most this share of the rows."""
_UNDEFINED = ("auc", "average_precision")
"""These metrics have no value on rows of one class."""
_MEANINGLESS = ("f1", "precision", "recall", "mcc", "kappa")
_AFFIRMATIVE = ("1", "true", "yes")
_INITIALS = ({"y", "n"}, {"t", "f"})


def metric_needing_two_classes(experiment: Experiment) -> str | None:
    """Find a metric that would have no value, or would rank nothing, on rows of one class."""
    ranking = {*given_modes(experiment, "train"), *given_modes(experiment, "sweep")}
    for metric in experiment.train.metrics:
        ranks = f"val/{metric.label}" in ranking
        if metric.name in _UNDEFINED or (ranks and metric.name in _MEANINGLESS):
            return f"val/{metric.label}"
    return "val/auc" if "val/auc" in ranking else None


def require_two_classes(metric: str, folds: Sequence[ClassRows], how: str) -> None:
    """Refuse validation rows of just one class, in any fold. `how` says how the data was split."""
    lacking = [rows for rows in folds if len(rows.get("validation", ())) == 1]
    if not lacking:
        return
    total: Counter[str] = Counter(folds[-1]["train"]) + Counter(folds[-1]["validation"])
    present = set(map(looser_key, lacking[0]["validation"]))
    absent = next(
        (label for label, _ in total.most_common() if looser_key(label) not in present), None
    )
    if absent is None:
        return  # There is only one class, which fitting refuses.
    if len(folds) == 1:
        raise InputError(
            f"data.validation has no row of the class {absent!r}, which has {total[absent]:,} "
            f"rows for training, but {metric} needs two classes. {how} Hold out more or other "
            "rows, or use another metric."
        )
    raise InputError(
        f"data.folds: the class {absent!r} has {total[absent]:,} rows for {len(folds)} folds, so "
        f"{len(lacking)} of them would validate on one class, but {metric} needs two. {how} "
        "Use fewer folds, or another metric."
    )


def late_classes(rows: ClassRows, total: Mapping[str, int]) -> list[str]:
    """Return the classes that have no training row, if training may take all of their rows."""
    trained = set(map(looser_key, rows.get("train", ())))
    late = [label for label in total if looser_key(label) not in trained]
    return late if sum(total[label] for label in late) <= _FEW * sum(total.values()) else []


def require_trained(rows: ClassRows, how: str) -> None:
    """Refuse a split by time or by group that holds out all the rows of a class."""
    trained = set(map(looser_key, rows.get("train", ())))
    for split, counts in rows.items():
        for label, count in counts.items():
            if looser_key(label) not in trained:
                raise InputError(
                    f"data.split: the class {label!r} has {count:,} {split} rows and none to "
                    f"train on. {how} If its rows do not depend on that, set data.split to "
                    "random, without data.time and data.group."
                )


def with_positive_class(
    info: DataInfo, given: str | bool | None, rows: Mapping[str, int] | None, format: int
) -> tuple[DataInfo, list[str]]:
    """Set the class that precision, recall and F1 are about, and return a note that names it.

    `rows` counts each label in all of `data.train`, so that all folds agree.
    """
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
    """Choose the class that says yes, or else the rarer. Return its index, and the reason."""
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
