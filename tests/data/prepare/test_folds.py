"""`data.folds`: which rows each fold holds out, and what it is fitted on."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from orchestrator import InputError
from tests.data.helpers import everything, numbered, numbers_in

LABELS = ["a"] * 50 + ["b"] * 23 + ["c"] * 10


def folds_of(prepared):
    first = prepared.open()
    return [first, *first.other_folds]


@pytest.mark.parametrize("test", [0, 0.2])
def test_each_row_is_validated_once_and_each_class_is_dealt_evenly(make, in_files, test):
    table = in_files(numbered(LABELS), 3)
    folds = folds_of(make(train=table, target="y", folds=4, test=test, normalize=False))
    tested = numbers_in(folds[0].test) if test else []
    held = [numbers_in(fold.validation) for fold in folds]
    assert sorted(sum(held, tested)) == list(range(83))
    assert np.ptp([len(own) for own in held]) <= 1
    for label in "abc":
        assert np.ptp([Counter(LABELS[n] for n in own)[label] for own in held]) <= 1
    for fold, own in zip(folds, held, strict=True):
        assert sorted(numbers_in(fold.train) + own + tested) == list(range(83))


def test_a_group_lies_in_one_fold(make):
    frame = numbered(["a", "b"] * 30).assign(patient=np.arange(60) // 5)
    folds = folds_of(make(train=frame, target="y", group="patient", folds=3, normalize=False))
    held = [[number // 5 for number in numbers_in(fold.validation)] for fold in folds]
    assert sorted(group for own in held for group in set(own)) == list(range(12))
    assert [len(own) for own in held] == [20, 20, 20]


def test_a_series_rolls_forward_and_never_trains_on_what_follows(make):
    frame = pd.DataFrame({"level": np.arange(80) + 0.5})
    folds = folds_of(make(train=frame, window=4, folds=3, normalize=False))
    for end, fold in zip((20, 40, 60), folds, strict=True):
        assert sorted(everything(fold.train)["labels"].ravel() // 1) == list(range(4, end))
        assert (everything(fold.validation)["labels"].ravel() // 1).tolist() == [
            *range(end, end + 20)
        ]


def test_scaling_is_fitted_on_each_folds_own_training_rows(make):
    frame = numbered(LABELS).assign(number=np.random.default_rng(0).lognormal(size=83))
    for fold in folds_of(make(train=frame, target="y", folds=3)):
        inputs = everything(fold.train)["inputs"][:, 0]
        assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"folds": 3, "validation": 0.3}, "takes the place"), ({"folds": 9}, "too few rows")],
)
def test_folds_that_cannot_be_made_are_refused(make, settings, said):
    with pytest.raises(InputError, match=said):
        make(train=numbered(["a", "b"] * 3), target="y", **settings)
