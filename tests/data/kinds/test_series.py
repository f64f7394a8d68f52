import numpy as np
import pandas as pd
import pytest

from orchestrator.errors import InputError
from tests.data.helpers import assert_same, everything, joined, reloaded

SHAPE = {"window": 8, "horizon": 3}


def series(rows=100):
    dates = pd.date_range("2020-01-01", periods=rows, freq="D")
    return pd.DataFrame({"date": dates, "step": np.arange(rows), "load": np.sin(np.arange(rows))})


def test_validation_is_the_tail_and_no_target_row_lies_in_two_splits(make, in_files):
    data = make(train=in_files(series(), 3), test=0.1, normalize=False, stride=2, **SHAPE).open()
    windows = {name: everything(getattr(data, name)) for name in ("train", "validation", "test")}
    for cut in windows.values():
        steps = np.concatenate([cut["inputs"], cut["labels"]], axis=1)[..., 0]
        assert (np.diff(steps) == 1).all()
    assert sorted(windows["train"]["inputs"][:, 0, 0]) == list(range(0, 60, 2))
    assert windows["train"]["labels"][..., 0].max() < 70
    assert windows["validation"]["labels"][:, 0, 0].tolist() == list(range(70, 88))
    assert windows["test"]["labels"][:, 0, 0].tolist() == list(range(90, 98))


def test_statistics_come_from_training_rows_and_ranges_reach_back(make):
    frame = series()
    prepared = make(train=frame, validation={"rows": [50, 70]}, test={"rows": [70, 90]}, **SHAPE)
    assert prepared.rows == {"train": 40, "validation": 18, "test": 18}
    values = frame[["step", "load"]].to_numpy()
    scaled = (values - values[:50].mean(0)) / values[:50].std(0)
    test = everything(prepared.open().test)
    np.testing.assert_allclose(test["inputs"][0], scaled[62:70], atol=1e-5)
    np.testing.assert_allclose(test["labels"][-1], scaled[87:90], atol=1e-5)
    assert (prepared.info.target_channels, prepared.info.target_scale) == ((0, 1), (1, 1))


def test_rows_are_stored_once_and_a_file_of_its_own_is_windowed_alone(make):
    prepared = make(train=series(), validation=series(120)[100:], **SHAPE)
    assert prepared.splits["train"].rows == 100
    assert prepared.rows == {"train": 90, "validation": 10}
    with pytest.raises(InputError, match=r"data\.validation has 10 rows.* need 11"):
        make(train=series(), validation=series(110)[100:], **SHAPE)


def test_a_target_need_not_be_an_input(make):
    both = make(train=series(), target="load", **SHAPE).info
    apart = make(train=series(), target="load", features=["step"], **SHAPE).info
    assert (both.input_shape, both.label_shape, both.target_channels) == ((8, 2), (3, 1), (1,))
    assert (apart.input_shape, apart.target_channels) == ((8, 1), ())


def test_a_gap_takes_the_value_before_it(make, in_files):
    frame = series().astype({"step": float})
    frame.loc[[49, 50], "step"] = [np.nan, np.inf]
    prepared = make(train=in_files(frame, 2), normalize=False, shuffle=False, **SHAPE)
    assert everything(prepared.open().train)["inputs"][47, :5, 0].tolist() == [47, 48, 48, 48, 51]
    assert any("take the value before" in note for note in prepared.notes)


def test_a_series_with_its_newest_row_first_is_turned_round(make, in_files):
    expected = make(train=series(), **SHAPE)
    turned = make(train=in_files(series()[::-1], 3), **SHAPE)
    for name, values in everything(expected.open().validation).items():
        np.testing.assert_allclose(everything(turned.open().validation)[name], values, atol=1e-6)
    assert any("newest row first" in note for note in turned.notes)


def test_dates_out_of_order_are_refused_unless_ignored(make):
    twice = pd.concat([series(50), series(50)])
    with pytest.raises(InputError, match="row 51: 'date' is out of order"):
        make(train=twice, **SHAPE)
    ignored = make(train=twice, ignore=["date"], normalize=False, **SHAPE)
    cut = everything(ignored.open().train)
    assert (np.diff(np.concatenate([cut["inputs"], cut["labels"]], axis=1)[..., 0]) == 1).all()
    assert ignored.rows["train"] == (50 - 10) + (30 - 10)


def test_prediction_takes_the_last_window_and_answers_in_the_users_units(make):
    frame = series()
    prepared = make(train=frame, validation=0, shuffle=False, **SHAPE)
    preprocessor, train = reloaded(prepared), everything(prepared.open().train)
    assert_same(joined(preprocessor.batches(frame, 32, labelled=True)), train)
    last = joined(preprocessor.batches(frame[:97][::-1], 32, labelled=False))
    assert_same(last, {"inputs": train["inputs"][-1:]})
    decoded = preprocessor.decode(train["labels"][-1:]).to_pandas()
    np.testing.assert_allclose(decoded[["step", "load"]], frame[["step", "load"]][97:], atol=1e-4)
    with pytest.raises(InputError, match="has 7 rows, and the model needs 8"):
        list(preprocessor.batches(frame[:7], 32, labelled=False))


def test_a_series_too_long_for_memory_gives_the_same_windows(make, in_files, request):
    prepared = make(train=in_files(series(400), 3), **SHAPE)
    expected = everything(prepared.open().train, seed=4)
    request.getfixturevalue("streamed")
    assert not prepared.splits["train"].fits
    assert_same(everything(prepared.open().train, seed=4), expected)


def test_only_a_series_with_gaps_in_its_targets_has_a_mask(make):
    frame = series().astype({"step": float})
    frame.loc[20, "step"] = np.nan
    settings = {"train": frame, "shuffle": False, **SHAPE}
    assert "label_mask" not in everything(make(target="load", **settings).open().train)
    mask = everything(make(**settings).open().train)["label_mask"]
    assert np.argwhere(~mask).tolist() == [[10, 2, 0], [11, 1, 0], [12, 0, 0]]


def test_no_window_crosses_a_time_that_starts_again(make):
    frame = pd.DataFrame({"t": [*range(40), *range(25), *range(35)], "y": np.arange(100.0)})
    plain = {"validation": 0, "normalize": False, "shuffle": False, **SHAPE}
    first_rows = everything(make(train=frame, **plain).open().train)["inputs"][:, 0, 1]
    assert first_rows.tolist() == [*range(30), *range(40, 55), *range(65, 90)]
    with pytest.raises(InputError, match=r"row 7: 't' goes back.* 11 rows.*data\.ignore"):
        make(train=frame.assign(t=np.arange(100) % 6), **plain)


@pytest.mark.parametrize(
    "columns",
    [
        {"week": np.arange(100) % 52 + 1},
        {"year": 2000 + np.arange(100) // 6, "period": np.arange(100) % 6},
        {"time": np.random.default_rng(0).random(100)},
    ],
)
def test_a_calendar_or_a_measurement_is_no_time_that_starts_again(make, columns):
    frame = pd.DataFrame(columns | {"y": np.arange(100.0) ** 2})
    assert make(train=frame, target="y", validation=0, **SHAPE).rows["train"] == 90
