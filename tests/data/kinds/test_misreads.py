"""Data that is easy to read wrongly without anyone noticing."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator import InputError
from tests.data.helpers import everything, reloaded

MONTHS = pd.date_range("2010-01-01", periods=40, freq="MS")
SERIES = {"window": 4, "horizon": 1, "validation": 0, "shuffle": False, "normalize": False}


def first_window(prepared):
    return everything(prepared.open().train)["inputs"][0].tolist()


@pytest.mark.parametrize("form", ["%Y%m%d", "%b %Y", "%B %Y", "%m/%Y", "%Y/%m", int, None])
def test_a_series_is_turned_round_however_its_dates_are_written(make, tmp_path, form):
    source = frame = pd.DataFrame({"sales": np.arange(40.0)}, MONTHS)[::-1]
    if form is int:
        source = frame.assign(day=frame.index.strftime("%Y%m%d").astype(int)).reset_index(drop=True)
    elif form:
        frame.to_csv(source := tmp_path / "sales.csv", index_label="day", date_format=form)
    assert first_window(make(train=source, **SERIES)) == [[0], [1], [2], [3]]


def test_a_series_without_dates_gets_a_note_and_keeps_its_large_numbers(make):
    prepared = make(train=pd.DataFrame({"people": 20160801 + np.arange(40)}), **SERIES)
    assert prepared.info.input_shape == (4, 1)
    assert any("no column of dates" in note for note in prepared.notes)


def test_several_rows_for_each_date_are_refused_unless_the_dates_are_ignored(make):
    frame = pd.DataFrame({"day": MONTHS.repeat(2), "sales": np.arange(80.0)})
    with pytest.raises(InputError, match=r"several rows for each date.*data\.ignore"):
        make(train=frame, **SERIES)
    assert first_window(make(train=frame[::-1], ignore=["day"], **SERIES)) == [[0], [1], [2], [3]]


def test_a_fraction_for_test_comes_after_a_range_for_validation(make):
    settings = SERIES | {"train": pd.DataFrame({"x": range(1000)}), "window": 10}
    settings |= {"validation": {"rows": [600, 800]}}
    data = make(test=0.2, **settings).open()
    cut = [everything(rows) for rows in (data.train, data.validation, data.test)]
    spans = [(part["inputs"].min(), part["labels"].max() + 1) for part in cut]
    assert spans == [(0, 600), (590, 800), (790, 1000)]
    with pytest.raises(InputError, match="ends at row 800"):
        make(test=0.3, **settings)


def saved(path, **arrays):
    np.savez(path, **arrays)
    return str(path)


def test_new_arrays_with_swapped_axes_are_refused(make, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(20, 10, 3))
    train = saved(tmp_path / "a.npz", inputs=inputs, labels=np.arange(20) % 2)
    preprocessor = reloaded(make(train=train))
    swapped = saved(tmp_path / "b.npz", inputs=inputs.swapaxes(1, 2))
    with pytest.raises(InputError, match=r"shape \[3, 10\]"):
        next(preprocessor.batches(swapped, 8, labelled=False))
    flat = saved(tmp_path / "c.npz", inputs=inputs.reshape(20, 30))
    assert next(preprocessor.batches(flat, 8, labelled=False))["inputs"].shape == (8, 10, 3)


@pytest.mark.parametrize("problem", ["classification", "regression"])
def test_padded_arrays_may_have_another_width(make, tmp_path, problem):
    inputs, lengths = np.random.default_rng(0).normal(size=(20, 6, 2)), 2 + np.arange(20) % 3
    labels = (inputs[..., 0] > 0).astype(int)
    train = saved(tmp_path / "a.npz", inputs=inputs, labels=labels, lengths=lengths)
    preprocessor = reloaded(make(train=train, problem=problem))
    narrow = saved(tmp_path / "b.npz", inputs=inputs[:, :4], labels=labels[:, :4], lengths=lengths)
    assert next(preprocessor.batches(narrow, 3, labelled=True))["labels"].shape == (3, 4)
    outputs = np.zeros((3, 4, 2) if problem == "classification" else (3, 4))
    predictions = preprocessor.decode(outputs, lengths[:3])["prediction"].to_pylist()
    assert [len(row) for row in predictions] == [2, 3, 4]


@pytest.mark.parametrize("dtype", [int, float])
def test_one_hot_labels_are_refused_unless_the_problem_is_given(make, tmp_path, dtype):
    inputs, labels = np.arange(80.0).reshape(20, 4), np.eye(4, dtype=dtype)[np.arange(20) % 4]
    train = saved(tmp_path / "a.npz", inputs=inputs, labels=labels)
    with pytest.raises(InputError, match="not one-hot rows"):
        make(train=train)
    assert make(train=train, problem="regression").info.label_shape == (4,)


def pictures_in(root, folders, pixels, suffix="png"):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        Image.fromarray(pixels).save(root / folder / f"one.{suffix}")
    return root


def test_folders_of_splits_are_not_learnt_as_classes(make, tmp_path):
    black = np.zeros((4, 4), np.uint8)
    root = pictures_in(tmp_path / "pets", ["train/cat", "train/dog", "test/cat"], black)
    with pytest.raises(InputError, match=r"data\.train=.*pets/train"):
        make(train=root, kind="images", validation=0)
    vehicles = pictures_in(tmp_path / "vehicles", ["train", "car"], black)
    assert make(train=vehicles, validation=0).info.classes == ("car", "train")


@pytest.mark.parametrize("dtype", [np.float32, np.uint16, np.int32])
def test_deep_tiffs_keep_their_contrast(make, tmp_path, dtype):
    pixels = np.array([[0, 51], [102, 255]], dtype)
    root = pictures_in(tmp_path / "scans", ["a", "b"], pixels, "tiff")
    prepared = make(train=root, validation=0, normalize=False)
    inputs = everything(prepared.open().train)["inputs"]
    np.testing.assert_allclose(inputs[0, 0], pixels / 255, atol=1e-6)
    bright = pictures_in(tmp_path / "bright", ["a"], pixels * 100, "tiff")
    with pytest.raises(InputError, match="pixels from 0 to 25500"):
        next(reloaded(prepared).batches(str(bright), 1, labelled=False))
