"""Series as they are recorded. `step` rises by 1 within a stretch, and leaps between two."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.data.prepare.cache import prepare
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from tests.data.helpers import everything, experiment, joined, reloaded

PLAIN = {"window": 4, "target": "step", "features": ["step"], "normalize": False, "shuffle": False}
DAYS = pd.date_range("2021-01-04", periods=2000)


def recorded(times, first=0):
    return pd.DataFrame({"when": times, "step": first + np.arange(len(times))})


def windows(rows):
    cut = everything(rows)
    return np.concatenate([cut["inputs"], cut["labels"]], axis=1)[..., 0]


def starts(prepared, split="train"):
    steps = windows(getattr(prepared.open(), split))
    assert (np.diff(steps) == 1).all() and len(steps) == prepared.rows[split]
    return steps[:, 0].astype(int).tolist()


def with_hole():
    return pd.concat([recorded(DAYS[:20]), recorded(DAYS[60:90], 100)])


def shops(**lengths):
    parts = enumerate(lengths.items())
    return pd.concat([recorded(DAYS[40 - n : 40], 100 * k).assign(shop=s) for k, (s, n) in parts])


@pytest.mark.parametrize("order", [1, -1])
def test_no_window_crosses_a_hole_and_a_notice_names_it(make, in_files, order):
    prepared = make(train=in_files(with_hole()[::order], 3), **PLAIN)
    assert starts(prepared) == [*range(16), *range(100, 116)]
    assert starts(prepared, "validation") == [*range(116, 126)]
    assert "from 2021-01-23 to 2021-03-05" in " ".join(prepared.notes)


def test_format_1_keeps_its_windows_beside_the_new_ones(tmp_path):
    settings, cache = experiment(train=with_hole(), **PLAIN), Folder.at(tmp_path)
    for format, count in [(1, 36), (2, 32), (1, 36)]:
        prepared = prepare(settings, cache, engine="local", format=format)
        assert len(windows(prepared.open().train)) == count
        scored = joined(reloaded(prepared).batches(with_hole(), 8, labelled=True))
        assert len(scored["inputs"]) == count + 10


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y%m%d"])
def test_format_1_turns_a_file_with_its_newest_row_first(tmp_path, spelling):
    frame = recorded(DAYS[:30].strftime(spelling))[::-1]
    frame.to_csv(tmp_path / "s.csv", index=False)
    settings = experiment(train=str(tmp_path / "s.csv"), **PLAIN | {"features": None})
    prepared = prepare(settings, Folder.at(tmp_path), engine="local", format=1)
    assert starts(prepared) == [*range(20)]
    assert reloaded(prepared).input_columns == ["step"]
    with pytest.raises(InputError, match="out of order"):
        reloaded(prepared).open(frame.sample(frac=1, random_state=0), labelled=True)


@pytest.mark.parametrize("empty", ['""', ""])
def test_an_empty_row_in_a_series_without_times_is_a_missing_step(make, tmp_path, empty):
    def saved(name, gap, below=""):
        cells = [gap if step in (10, 11, 38) else str(step) for step in range(40)]
        (tmp_path / name).write_text("\n".join(["v", *cells]) + f"\n{below}")
        return str(tmp_path / name)

    settings = PLAIN | {"target": "v", "features": ["v"]}
    spelled = make(train=saved("na.csv", "NA"), **settings)
    file = saved("empty.csv", empty, below=f"{empty}\n" * 3)
    prepared = make(train=file, **settings)
    assert prepared.rows == spelled.rows
    np.testing.assert_array_equal(windows(prepared.open().train), windows(spelled.open().train))
    last = joined(reloaded(prepared).batches(file, 8, labelled=False))["inputs"]
    assert last.flatten().tolist() == [36, 37, 37, 39]


def test_a_double_spaced_series_has_no_gaps(make, tmp_path):
    (tmp_path / "s.csv").write_text("\n\n".join(["v", *map(str, range(30))]))
    settings = PLAIN | {"target": "v", "features": ["v"]}
    assert starts(make(train=str(tmp_path / "s.csv"), **settings)) == [*range(20)]


def trading(days, every):
    minutes = pd.timedelta_range("09:30:00", "16:00:00", freq=every)
    return pd.DatetimeIndex([day + minute for day in days for minute in minutes])


REGULAR = {
    "weekdays with holidays": pd.bdate_range("2021-01-04", periods=300).delete([10, 84, 85, 200]),
    "months": pd.date_range("2001-01-01", periods=60, freq="MS"),
    "minutes of two days": trading(DAYS[:2], "min"),
    "minutes around a weekend": trading(DAYS[[3, 4, 7]], "5min"),
    "hours of weeks with a holiday": trading(pd.bdate_range(DAYS[0], periods=30).delete(5), "h"),
    "hours of weekdays": pd.DatetimeIndex(
        [t for t in pd.date_range(DAYS[0], periods=400, freq="h") if t.day_of_week < 5]
    ),
    "summers": DAYS[DAYS.month.isin([6, 7, 8])],
    "events": DAYS[0]
    + pd.to_timedelta(np.random.default_rng(0).exponential(60, 2000).cumsum(), "s"),
    "local time, put back": pd.date_range(
        "2021-10-30", periods=400, freq="10min", tz="CET"
    ).tz_localize(None),
}


@pytest.mark.parametrize("name", REGULAR)
def test_spacings_that_recur_are_no_holes_but_a_far_longer_step_is(make, name):
    times = REGULAR[name]
    assert make(train=recorded(times), validation=0, **PLAIN).rows["train"] == len(times) - 4
    later = times + pd.Timedelta(weeks=52 * 12)
    broken = make(train=recorded(times.append(later)), validation=0, **PLAIN)
    assert broken.rows["train"] == 2 * len(times) - 8


def test_rows_that_no_window_takes_are_counted(make):
    frame = pd.concat([recorded(DAYS[:3]), recorded(DAYS[50:100], 100)])
    assert any("3 row(s) are in no window" in n for n in make(train=frame, **PLAIN).notes)


def test_a_missing_date_is_no_hole_and_a_gap_is_not_filled_from_another_series(make):
    frame = shops(a=20, b=20).astype({"step": float}).reset_index(drop=True)
    frame.loc[5:10, "when"], frame.loc[20, "step"] = None, np.nan
    cut = windows(make(train=frame, series_id="shop", validation=0, **PLAIN).open().train)
    assert len(cut) == 32 and cut[16].tolist() == [0, 101, 102, 103, 104]


LAYOUTS = {
    "stacked": lambda frame: frame,
    "by date": lambda frame: frame.sort_values("when", kind="stable"),
    "newest first": lambda frame: frame[::-1],
    "by week number": lambda f: f.assign(when=f.when.dt.day_of_year).rename(
        columns={"when": "week"}
    ),
    "numbered shops": lambda frame: frame.assign(shop=frame.shop.map({"a": 7, "b": 3})),
    "without time": lambda frame: frame.drop(columns="when"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_several_series_are_refused_until_named_and_then_split_one_by_one(make, in_files, layout):
    files, settings = in_files(LAYOUTS[layout](shops(a=40, b=10)), 3), PLAIN | {"features": None}
    with pytest.raises(InputError, match=r"Set data\.series_id to shop"):
        make(train=files, **settings)
    prepared = make(train=files, series_id="shop", **PLAIN)
    assert sorted(starts(prepared)) == [*range(28), *range(100, 104)]
    assert sorted(starts(prepared, "validation")) == [*range(28, 36), 104, 105]


def test_ignoring_the_dates_does_not_mix_series(make):
    frame = shops(a=40, b=10).rename(columns={"shop": "brand"})
    with pytest.raises(InputError, match="series_id to brand"):
        make(train=frame, ignore=["when"], window=4)


def test_two_columns_may_name_a_series(make):
    both = [shops(a=20, b=20).assign(item=n, step=lambda f, n=n: f.step + 1000 * n) for n in (0, 1)]
    with pytest.raises(InputError, match=r"series_id to \[shop, item\]"):
        make(train=pd.concat(both), series_id="shop", **PLAIN)
    assert len(starts(make(train=pd.concat(both), series_id=["shop", "item"], **PLAIN))) == 48


def test_words_in_blocks_of_one_rising_time_get_a_warning(make):
    frame = recorded(DAYS[:40]).assign(phase=["warm"] * 20 + ["cold"] * 20)
    assert any("'phase'" in n and "series_id" in n for n in make(train=frame, window=4).notes)


def test_rows_in_no_order_are_sorted_by_the_time_that_is_named(make):
    frame = shops(a=20, b=20).sample(frac=1, random_state=0)
    with pytest.raises(InputError, match=r"out of order.*data\.time"):
        make(train=frame, series_id="shop", **PLAIN)
    prepared = make(train=frame, series_id="shop", time="when", **PLAIN)
    assert sorted(starts(prepared)) == [*range(12), *range(100, 112)]


HOURS = pd.date_range("2004-03-10 18:00", periods=150, freq="h").delete(range(60, 110))
CLOCKS = {
    "date and time": {"Date": "%Y-%m-%d", "Time": "%H:%M:%S"},
    "with dots": {"Date": "%d/%m/%Y", "Time": "%H.%M.%S"},
    "time first": {"Time": "%I:%M %p", "Date": "%m/%d/%y"},
    "date and hour": {"dteday": "%Y-%m-%d", "hr": "%H"},
    "four numbers": {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H"},
    "unix time": {"timestamp": "%s"},
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_a_time_may_lie_in_several_columns(make, in_files, clock):
    columns = {name: HOURS.strftime(form) for name, form in CLOCKS[clock].items()}
    frame = pd.DataFrame(columns | {"step": [*range(60), *range(100, 140)]})
    prepared = make(train=in_files(frame[::-1], 1), validation=0, **PLAIN)
    assert starts(prepared) == [*range(56), *range(100, 136)]


@pytest.mark.parametrize("first", [98, 1499, 1899, 2199])
@pytest.mark.parametrize("form", ["{0:04}-{1:02}", "{1:02}/{0:04}", "{0:04}-{1:02}-01"])
def test_any_year_is_read(make, first, form):
    months = [form.format(first + n // 12, n % 12 + 1) for n in range(36)]
    assert starts(make(train=recorded(months)[::-1], validation=0, **PLAIN)) == [*range(32)]


def test_prediction_takes_each_series_last_window_and_names_those_without_one(make):
    preprocessor = reloaded(make(train=shops(a=40, b=20), series_id="shop", horizon=2, **PLAIN))
    new = pd.concat([shops(a=9, c=3, b=4), with_hole()[:22].assign(shop="d")]).sort_values("when")
    inputs = joined(preprocessor.batches(new, 1, labelled=False))["inputs"][..., 0]
    assert inputs.tolist() == [[5, 6, 7, 8], [200, 201, 202, 203]]
    source = preprocessor.open(new, labelled=False)
    assert source.predicted_for["shop"].to_pylist() == ["a", "a", "b", "b"]
    assert "2 series get no forecast" in " ".join(source.notes)


def test_a_short_file_is_judged_by_the_spacing_of_the_training_data(make):
    days = REGULAR["weekdays with holidays"]
    preprocessor = reloaded(make(train=recorded(days), **PLAIN))
    [batch] = preprocessor.batches(recorded(days[8:12]), 8, labelled=False)
    assert batch["inputs"].flatten().tolist() == [0, 1, 2, 3]
    with pytest.raises(InputError, match="2 rows to use without crossing a hole"):
        list(preprocessor.batches(recorded(days[[1, 2, 50, 51]]), 8, labelled=False))


TEN_MINUTES = pd.date_range("2021-01-01 20:00", periods=400, freq="10min").delete(range(60, 360))
IN_DIGITS = {
    "to the minute": {"stamp": "%Y%m%d%H%M"},
    "to the second": {"stamp": "%Y%m%d%H%M%S"},
    "date and time": {"<DATE>": "%Y%m%d", "<TIME>": "%H%M%S"},
    "date and minute": {"Date": "%Y-%m-%d", "Time": "%H%M"},
    "five numbers": {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "min": "%M"},
    "a month before the date": {"month": "%Y%m", "date": "%Y-%m-%d %H:%M"},
}


@pytest.mark.parametrize("clock", IN_DIGITS)
def test_a_time_in_digits_has_its_true_holes_and_none_at_midnight(make, in_files, clock):
    columns = {name: TEN_MINUTES.strftime(form) for name, form in IN_DIGITS[clock].items()}
    frame = pd.DataFrame(columns | {"step": [*range(60), *range(100, 140)]})
    prepared = make(train=in_files(frame, 1), validation=0, **PLAIN)
    assert starts(prepared) == [*range(56), *range(100, 136)]


@pytest.mark.parametrize(
    "columns",
    [
        {"week": [100 * year + week for year in (2019, 2020) for week in range(1, 53)]},
        {"FY": 2000 + np.arange(104) // 12, "month": np.arange(104) % 12 + 1},
        {"pressure": 101301 + np.arange(104) * 7 % 9},
    ],
)
def test_one_unbroken_series_stays_whole(make, columns):
    frame = pd.DataFrame(columns | {"step": range(104)})
    assert starts(make(train=frame, validation=0, **PLAIN)) == [*range(100)]


def test_outages_of_many_lengths_do_not_become_the_spacing(make):
    lengths = [1, 1, 2, 2, 4, 5, 6, 8, 12, 15, 20, 25, 40, 50, 60, 70, 200]
    ends = np.cumsum([40 + n for n in lengths])
    out = [day for end, n in zip(ends, lengths, strict=True) for day in range(end - n, end)]
    times = DAYS[:1500].delete(out)
    prepared = make(train=recorded(times), validation=0, **PLAIN)
    assert prepared.rows["train"] == len(times) - 4 * (1 + sum(n >= 3 for n in lengths))


def test_one_outage_by_day_is_no_night(make):
    times = pd.date_range(DAYS[0], periods=1800, freq="min").delete(range(480, 1200))
    assert make(train=recorded(times), validation=0, **PLAIN).rows["train"] == len(times) - 8


@pytest.mark.parametrize(("key", "time"), [([1, 2, 3], "time_sec"), ([0.5, 1.5, 2.5], "week")])
def test_a_time_that_starts_again_is_never_passed_over(make, key, time):
    times = [*range(60), 59]
    frame = pd.DataFrame({"run": np.repeat(key, 61), time: times * 3, "y": range(183)})
    settings = PLAIN | {"target": "y", "features": ["y"]}
    with pytest.raises(InputError, match="series_id to run"):
        make(train=frame, **settings)
    assert "goes back" in " ".join(make(train=frame.drop(columns="run"), **settings).notes)


def test_series_whose_names_are_equal_as_numbers_stay_apart(make, in_files):
    frame = recorded(DAYS[:40]).assign(version=["1.1"] * 20 + ["1.10"] * 20)
    prepared = make(train=in_files(frame, 1), series_id="version", validation=0, **PLAIN)
    assert starts(prepared) == [*range(16), *range(20, 36)]


def test_pandas_rows_without_values_are_data_and_its_numbered_levels_are_names(make, tmp_path):
    frame = pd.DataFrame(np.arange(120).reshape(30, 4) + 0.5, DAYS[:30], list("abcd"))
    frame.iloc[2] = np.nan
    frame.to_csv(tmp_path / "gap.csv")
    frame.columns = pd.MultiIndex.from_product([["sales", "stock"], [1, 2]])
    frame.fillna(1).to_csv(tmp_path / "levels.csv")
    for file, target in [("gap.csv", "a"), ("levels.csv", "stock_2")]:
        assert (
            make(train=tmp_path / file, target=target, window=4, validation=0).rows["train"] == 26
        )
