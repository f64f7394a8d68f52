from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.experiment import Experiment
from orchestrator.data.prepare import splitting
from orchestrator.data.prepare.cache import prepare
from orchestrator.data.prepare.draws import permute
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from tests.data.helpers import everything, numbered, numbers_in

PLAIN = {"target": "y", "normalize": False}


def members(prepared):
    data = prepared.open()
    splits = {name: getattr(data, name) for name in prepared.rows}
    return {name: set(numbers_in(rows)) for name, rows in splits.items()}


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_the_draw_is_a_permutation(size, key):
    landed = permute(np.arange(size), np.full(size, size), np.full(size, key, np.uint64))
    assert sorted(landed) == list(range(size))


def test_every_row_is_as_likely_to_be_drawn():
    keys = np.repeat(np.random.default_rng(0).integers(0, 2**64, 4000, np.uint64), 10)
    landed = permute(np.tile(np.arange(10), 4000), np.full(40_000, 10), keys).reshape(-1, 10)
    np.testing.assert_allclose((landed < 2).mean(0), 0.2, atol=0.025)


def test_a_sorted_file_with_a_class_of_five_rows_is_stratified(make, in_files):
    labels = np.repeat(["a", "b", "rare", "single"], [600, 300, 5, 1])
    found = members(make(train=in_files(numbered(labels), 7), test=0.1, **PLAIN))
    counts = {name: Counter(labels[list(rows)]) for name, rows in found.items()}
    assert counts["validation"] == {"a": 120, "b": 60, "rare": 1}
    assert counts["test"] == {"a": 60, "b": 30, "rare": 1}
    assert counts["train"] == {"a": 420, "b": 210, "rare": 3, "single": 1}
    assert set().union(*found.values()) == set(range(906))


@pytest.mark.parametrize("labels", [np.arange(300) % 3, np.linspace(0, 1, 300)])
def test_the_split_depends_on_the_seed_and_not_on_the_files(make, in_files, labels):
    frame = numbered(labels)
    whole = members(make(train=frame, **PLAIN))
    assert len(whole["validation"]) == 60
    assert members(make(train=in_files(frame, 9), **PLAIN)) == whole
    assert members(make(train=frame, seed=1, **PLAIN)) != whole


def test_the_data_seed_comes_before_the_experiments(make, tmp_path):
    def split(seed):
        data = {"train": frame, "seed": 5, **PLAIN}
        given = Experiment.from_dict({"model": "mlp", "seed": seed, "data": data})
        return members(prepare(given, Folder.at(tmp_path), engine="local"))

    frame = numbered([0, 1] * 50)
    assert split(1) == split(2) == members(make(train=frame, seed=5, **PLAIN))


@pytest.mark.parametrize("counted", [100_000, 10])
def test_a_group_stays_on_one_side(make, in_files, monkeypatch, counted):
    monkeypatch.setattr(splitting, "MAX_COUNTED_GROUPS", counted)
    patients = np.random.default_rng(0).integers(0, 400, 2000)
    frame = numbered(patients % 2).assign(patient=[f"p{n}" for n in patients])
    prepared = make(train=in_files(frame, 4), group="patient", test=0.1, **PLAIN)
    groups = [set(patients[list(rows)]) for rows in members(prepared).values()]
    assert sum(map(len, groups)) == len(set(patients))
    assert prepared.rows["validation"] == pytest.approx(400, abs=10 if counted > 400 else 120)
    assert prepared.info.input_shape == (1,)


def test_two_groups_give_one_to_validation(make):
    frame = numbered([0, 1] * 10).assign(site=["x"] * 10 + ["y"] * 10)
    assert make(train=frame, group="site", **PLAIN).rows == {"train": 10, "validation": 10}
    with pytest.raises(InputError, match=r"data\.validation gets none"):
        make(train=frame.assign(site="x"), group="site", **PLAIN)


def test_row_ranges_count_the_files_rows(make, in_files):
    frame = numbered([0.0, 1.0] * 50)
    frame.loc[[3, 45], "y"] = None
    source = in_files(frame, 3)
    found = members(make(train=source, validation={"rows": [40, 60]}, **PLAIN))
    assert found["validation"] == set(range(40, 60)) - {45}
    assert found["train"] == set(range(100)) - set(range(40, 60)) - {3}
    with pytest.raises(InputError, match=r"\[90, 101\], but data.train has 100 rows"):
        make(train=source, test={"rows": [90, 101]}, **PLAIN)


def test_without_validation_every_row_trains_in_its_own_order_if_asked(make):
    data = make(train=numbered([0, 1] * 50), validation=0, shuffle=False, **PLAIN).open()
    assert (data.validation, data.test) == (None, None)
    assert everything(data.train, seed=3, epoch=2)["inputs"][:, 0].tolist() == list(range(100))
