"""Refusing splits that lack the classes that training or a metric needs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import given_modes
from orchestrator.data.columns.keys import looser_key
from orchestrator.errors import InputError

ClassRows = Mapping[str, Mapping[str, int]]
"""By split, the rows of each class."""

_FEW = 0.02
"""A share of the rows."""
_UNDEFINED = ("auc", "average_precision")
"""On rows of one class."""
_MEANINGLESS = ("f1", "precision", "recall", "mcc", "kappa")


def metric_needing_two_classes(experiment: Experiment) -> str | None:
    """One that is asked for and would have no value, or that ranks and would rank nothing."""
    ranking = {*given_modes(experiment, "train"), *given_modes(experiment, "sweep")}
    for metric in experiment.train.metrics:
        ranks = f"val/{metric.label}" in ranking
        if metric.name in _UNDEFINED or (ranks and metric.name in _MEANINGLESS):
            return f"val/{metric.label}"
    return "val/auc" if "val/auc" in ranking else None


def require_two_classes(metric: str, folds: Sequence[ClassRows], how: str) -> None:
    """In the validation rows of each fold, or of the one split. `how` says how it was split."""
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
    """Those that have no training row, if they have so few rows that training may take them."""
    trained = set(map(looser_key, rows.get("train", ())))
    late = [label for label in total if looser_key(label) not in trained]
    return late if sum(total[label] for label in late) <= _FEW * sum(total.values()) else []


def require_trained(rows: ClassRows, how: str) -> None:
    """A split by time or by group may hold out all the rows of a class."""
    trained = set(map(looser_key, rows.get("train", ())))
    for split, own in rows.items():
        for label, count in own.items():
            if looser_key(label) not in trained:
                raise InputError(
                    f"data.split: the class {label!r} has {count:,} {split} rows and none to "
                    f"train on. {how} If its rows do not depend on that, set data.split to "
                    "random, without data.time and data.group."
                )
