"""`data.split`: entities, duplicates and time stay on one side."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.data.io import ReadOptions, open_table
from orchestrator.data.prepare import sketch, splitting
from orchestrator.data.prepare.cache import prepare
from orchestrator.data.prepare.chronology import Trend
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from tests.data.helpers import everything, experiment

PLAIN = {"target": "y", "normalize": False}
AT_RANDOM = "Split at random, row by row."


def members(prepared):
    """For each fold and split, the rows' `x`, which is the first input."""
    first = prepared.open()
    return [
        {
            name: everything(getattr(fold, name))["inputs"][:, 0].astype(int)
            for name in prepared.rows
        }
        for fold in (first, *first.other_folds)
    ]


def assert_apart(prepared, owners):
    for fold in members(prepared):
        each = [set(np.asarray(owners)[rows]) for rows in fold.values()]
        assert sum(map(len, each)) == len(set().union(*each))


def visits(column="patient_id", spell=str, people=60, each=5, shuffled=True):
    """The label and the height belong to the person."""
    random = np.random.default_rng(0)
    who = np.repeat(np.arange(people), each)
    who = random.permutation(who) if shuffled else who
    height, label = random.normal(170, 9, people), random.permutation(np.arange(people) % 2)
    names = [spell(1000 + n) for n in who]
    return pd.DataFrame(
        {"x": np.arange(len(who)), column: names, "height": height[who], "y": label[who]}
    )


def days(count=100, each=3):
    dates = pd.date_range("2021-01-01", periods=count).repeat(each)
    noise = np.random.default_rng(0).normal(size=len(dates))
    return pd.DataFrame({"x": np.arange(len(dates)), "date": dates, "y": noise})


@pytest.mark.parametrize(
    ("column", "spell", "shuffled"),
    [
        ("patient_id", int, False),
        ("PatientID", "P{}".format, True),
        ("user", "u{}".format, True),
        ("Customer No.", int, True),
        ("subject", int, False),
        ("session_id", "{:x}-ab".format, True),
        ("speaker", lambda n: "".join(chr(97 + int(digit)) for digit in str(n)), True),
        ("machine_id", int, True),
        ("USUBJID", int, True),
        ("id", lambda n: 10**18 + n, True),
        ("ref", "R-{}".format, True),
    ],
)
def test_an_entity_is_found_kept_whole_and_is_no_input(make, in_files, column, spell, shuffled):
    frame = visits(column, spell, shuffled=shuffled)
    prepared = make(train=in_files(frame, 3), test=0.1, **PLAIN)
    assert_apart(prepared, frame[column])
    assert prepared.rows == {"train": 210, "validation": 60, "test": 30}
    assert prepared.info.input_shape == (2,)
    assert prepared.split.settings == {"split": "auto", "group": column}
    assert prepared.split.line.startswith(f"Split by {column!r}: the rows of each of its 60 ")


@pytest.mark.parametrize("more", [{"ignore": ["patient_id"]}, {"features": ["x"]}, {"folds": 3}])
def test_it_groups_the_rows_whatever_the_inputs_are_and_in_folds(make, more):
    assert_apart(make(train=visits(), test=0.1, **more, **PLAIN), visits().patient_id)


def test_the_found_entity_gives_the_split_of_the_named_one_however_the_rows_are_cut(make, in_files):
    [found] = members(make(train=in_files(visits(), 7), **PLAIN))
    for split in ("auto", "random"):
        [named] = members(make(train=visits(), group="patient_id", split=split, **PLAIN))
        assert set(named["validation"]) == set(found["validation"])


def test_rows_without_an_id_are_not_one_group(make):
    frame = visits()
    frame.loc[:149, "patient_id"] = None
    [rows] = members(make(train=frame, **PLAIN))
    assert 15 < (rows["validation"] < 150).sum() < 45


def test_a_rare_class_on_later_visits_reaches_every_fold(make):
    frame = visits(shuffled=False).assign(y=0)
    frame.loc[[4, 34, 64, 94, 124], "y"] = 1
    for rows in members(make(train=frame, folds=5, **PLAIN)):
        assert frame.y[rows["validation"]].sum() == 1


def test_of_several_ids_the_person_is_kept_whole(make):
    frame = visits(each=6, shuffled=False)
    frame = frame.assign(
        id=frame.x, visit_id=frame.x // 2, session=frame.x % 6, ward_id=frame.x % 25
    )
    assert make(train=frame, **PLAIN).split.settings["group"] == "patient_id"


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("city", [f"town{n}" for n in range(40)]),
        ("store_type", list("abcd")),
        ("store_id", range(8)),
        ("product_class", range(30)),
        ("category_id", range(30)),
        ("subject", ["maths", "art", "law", "music", "history", "physics"]),
        ("member", ["yes", "no"]),
        ("visit_number", range(1, 9)),
        ("family", range(7)),
        ("customer_id", range(300)),
        ("shop", [f"s{n}" for n in range(50)]),
    ],
)
def test_a_category_is_no_entity_and_rows_are_drawn_as_at_random(make, column, values):
    random = np.random.default_rng(0)
    which = random.permutation(np.arange(300) % len(values))
    frame = pd.DataFrame({"x": np.arange(300), column: np.array(values)[which], "y": which % 2})
    found, drawn = (make(train=frame, split=split, **PLAIN) for split in ("auto", "random"))
    assert (found.split.line, drawn.split.leak) == (AT_RANDOM, None)
    assert found.info == drawn.info
    np.testing.assert_array_equal(members(found)[0]["validation"], members(drawn)[0]["validation"])


def readings(column, count, each, spell=str):
    """A thing shows in both measurements, and in part of the target."""
    random = np.random.default_rng(0)
    which = random.permutation(np.repeat(np.arange(count), each))
    values = random.normal(size=(count, 3))[which] + random.normal(0, 0.1, (len(which), 3))
    values[:, 2] += random.normal(0, 0.5, len(which))
    frame = pd.DataFrame(values, columns=["a", "b", "y"])
    frame.insert(0, "x", np.arange(len(which)))
    return frame.assign(**{column: list(map(spell, which))})


@pytest.mark.parametrize(
    ("column", "count", "each", "spell"),
    [
        ("device_id", 15, 80, int),
        ("cow", 40, 8, int),
        ("card_number", 40, 8, int),
        ("ref", 40, 8, "R-{}".format),
    ],
)
def test_a_thing_that_its_measurements_give_away_is_kept_whole(make, column, count, each, spell):
    frame = readings(column, count, each, spell)
    assert_apart(make(train=frame, **PLAIN), frame[column])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("store_id", range(30)),
        ("product_id", range(60)),
        ("card_number", range(30)),
        ("customer", ["new", "returning", "staff", "guest", "trade", "online"]),
    ],
)
def test_ids_that_the_other_columns_do_not_show_stay_inputs(make, column, values):
    frame = readings("unused", 300, 1).drop(columns="unused")
    frame[column] = np.resize(list(values), 300)
    prepared = make(train=frame, **PLAIN)
    assert prepared.split.line == AT_RANDOM
    assert prepared.info.input_shape[0] > 3


def test_entities_that_are_the_classes_are_not_held_out(make):
    frame = visits("speaker_id", people=6, each=20)
    prepared = make(train=frame.assign(y="voice " + frame.speaker_id), **PLAIN)
    assert (prepared.split.line, prepared.rows["validation"]) == (AT_RANDOM, 24)


def test_random_and_older_formats_draw_rows(make, tmp_path):
    frame = visits()
    [plain] = members(make(train=frame.drop(columns="patient_id"), **PLAIN))
    drawn = make(train=frame, split="random", **PLAIN)
    older = prepare(experiment(train=frame, **PLAIN), Folder.at(tmp_path), engine="local", format=2)
    for prepared in (drawn, older):
        np.testing.assert_array_equal(members(prepared)[0]["validation"], plain["validation"])
    assert "rows of one 'patient_id' are both trained on and held out" in drawn.split.leak


def test_texts_are_grouped_by_their_author_and_kept_with_their_copies(make):
    frame = visits("author").assign(text=lambda rows: "row " + rows.x.astype(str) + " says little")
    prepared = make(train=frame, kind="text", target="y")
    assert prepared.split.settings["group"] == "author"
    assert everything(prepared.open().validation)["labels"].sum() == 30
    words = np.random.default_rng(0).integers(1000, 2000, (50, 6))
    copied = pd.DataFrame(
        {"text": [" ".join(f"w{n}" for n in row) for row in words], "y": [0, 1] * 25}
    )
    data = make(train=pd.concat([copied] * 3), kind="text", target="y").open()
    train, held = (
        {*map(bytes, everything(rows)["inputs"])} for rows in (data.train, data.validation)
    )
    assert (len(train), len(held), train & held) == (40, 10, set())


@pytest.mark.parametrize("more", [{"test": 0.1}, {"folds": 3}])
def test_duplicates_stay_together_although_each_has_an_id_of_its_own(make, in_files, more):
    once = visits(people=100, each=1).drop(columns="patient_id")
    frame = pd.concat([once] * 3).sample(frac=1, random_state=0).assign(id=np.arange(300))
    prepared = make(train=in_files(frame, 4), **more, **PLAIN)
    assert_apart(prepared, np.arange(100))
    assert prepared.split.line == "Split at random, keeping duplicate rows together."


def test_beyond_what_is_counted_duplicates_stay_together_and_rare_classes_train(
    make, in_files, monkeypatch
):
    monkeypatch.setattr(sketch, "MAX_KEYS", 32)
    monkeypatch.setattr(splitting, "MAX_COUNTED_GROUPS", 32)
    once = visits(people=500, each=1).drop(columns="patient_id")
    once.loc[:19, "y"] = np.arange(2, 22)
    frame = pd.concat([once] * 2)
    whole, cut = (
        make(train=rows, problem="classification", **PLAIN) for rows in (frame, in_files(frame, 6))
    )
    assert_apart(cut, np.arange(500))
    assert len(cut.info.classes) == 22
    np.testing.assert_array_equal(members(whole)[0]["validation"], members(cut)[0]["validation"])


def few_possible_rows(rows, seed):
    random = np.random.default_rng(seed)
    sizes = {"x": 5, "colour": 4, "floor": 9, "y": 2}
    return pd.DataFrame({name: random.integers(size, size=rows) for name, size in sizes.items()})


def test_a_toy_table_with_one_row_for_each_class_is_split_row_by_row(make):
    frame = pd.DataFrame({"x": [0.123456, 0.654321] * 4, "y": [0, 1] * 4})
    assert make(train=frame, **PLAIN).rows == {"train": 6, "validation": 2}


def test_a_column_in_two_units_makes_no_duplicates(make):
    celsius = np.random.default_rng(0).normal(20, 10, 1500).round(1)
    frame = pd.DataFrame({"c": celsius, "f": (1.8 * celsius + 32).round(2), "y": celsius > 20})
    prepared = make(train=frame[:200], test=frame[200:], **PLAIN)
    assert (prepared.split.line, prepared.split.leak) == (AT_RANDOM, None)


def test_rows_that_are_equal_by_chance_are_ordinary(make):
    prepared = make(train=few_possible_rows(600, 0), test=few_possible_rows(200, 1), **PLAIN)
    assert (prepared.split.line, prepared.split.leak) == (AT_RANDOM, None)


@pytest.mark.parametrize(("name", "settings"), [("groups", {}), ("who", {"group": "who"})])
@pytest.mark.parametrize("kind", ["arrays", "tokens"])
def test_arrays_are_grouped(make, tmp_path, name, settings, kind):
    frame = visits()
    arrays = {"inputs": frame[["x"]], "labels": frame.y, name: frame.patient_id.to_numpy(str)}
    np.savez(tmp_path / "a.npz", **arrays)
    plain = {"normalize": False} if kind == "arrays" else {}
    prepared = make(train=tmp_path / "a.npz", kind=kind, **plain, **settings)
    assert_apart(prepared, frame.patient_id)
    with pytest.raises(InputError, match="has no array 'whom'"):
        make(train=tmp_path / "a.npz", group="whom")


def test_duplicate_arrays_stay_together(make, tmp_path):
    inputs = np.random.default_rng(0).normal(size=(100, 3))
    inputs[:, 0] = np.arange(100)
    np.savez(tmp_path / "a.npz", inputs=np.tile(inputs, (3, 1)), labels=np.arange(300) % 2)
    assert_apart(make(train=tmp_path / "a.npz", normalize=False), np.arange(100))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%Y%m%d", 1_600_000_000, 45_000]
)
def test_a_table_in_order_of_date_holds_out_its_latest_rows(make, in_files, step, form):
    frame = days()[::step]
    written = frame.date.dt.strftime(form) if isinstance(form, str) else form + frame.x // 3
    prepared = make(train=in_files(frame.assign(date=written), 4), test=0.1, **PLAIN)
    [rows] = members(prepared)
    assert {name: sorted(own) for name, own in rows.items()} == {
        "train": [*range(210)],
        "validation": [*range(210, 270)],
        "test": [*range(270, 300)],
    }
    assert prepared.split.settings == {"split": "time", "time": "date"}


@pytest.mark.parametrize("saved_as", ["frame", "csv", "parquet"])
def test_dates_in_an_unnamed_index_order_the_rows_however_they_are_saved(make, tmp_path, saved_as):
    source = frame = days(300, 1).set_index("date").rename_axis(None)
    if saved_as != "frame":
        source = str(tmp_path / f"days.{saved_as}")
        getattr(frame, f"to_{saved_as}")(source)
    prepared = make(train=source, ignore=["column 1"], **PLAIN)
    assert sorted(members(prepared)[0]["validation"]) == [*range(240, 300)]
    assert prepared.split.settings == {"split": "time", "time": "column 1"}


def test_a_job_of_format_2_still_leaves_an_unnamed_index_out():
    frame = days().set_index("date").rename_axis(None)
    assert open_table(frame, ReadOptions(format=2)).columns == ["x", "y"]


def test_rows_of_one_time_do_not_straddle_and_the_line_names_the_first_day(make):
    prepared = make(train=days(7, 10), ignore=["date"], **PLAIN)
    assert sorted(members(prepared)[0]["validation"]) == [*range(60, 70)]
    line = "Split by time in 'date': the latest rows are held out, from 2021-01-07 on."
    assert prepared.split.line == line


@pytest.mark.parametrize(
    ("name", "counts", "orders"),
    [
        ("Year", 1990 + np.arange(300) // 10, True),
        ("year", 1990 + np.arange(300) % 30, True),
        ("day", np.arange(300), True),
        ("joined", 44000 + np.arange(300), True),
        ("salary", 44000 + np.arange(300), False),
        ("year", 2007 + np.arange(300) // 100, False),
        ("day", 1 + np.arange(300) % 30, False),
        ("age", np.arange(300), False),
    ],
)
def test_years_and_counters_order_a_table_and_a_cycle_does_not(make, name, counts, orders):
    prepared = make(train=days().drop(columns="date").assign(**{name: counts}), **PLAIN)
    [rows] = members(prepared)
    assert (counts[rows["train"]].max() < counts[rows["validation"]].min()) == orders


@pytest.mark.parametrize("more", [{}, {"folds": 2}])
def test_a_rare_class_that_comes_late_is_trained_on(make, more):
    frame = days().assign(y=["a", "b"] * 150)
    frame.loc[[280, 295], "y"] = "late"
    folds = members(make(train=frame, **more, **PLAIN))
    for rows in folds:
        assert set(rows["train"][rows["train"] > rows["validation"].min()]) == {280, 295}


def test_folds_roll_in_time(make):
    for number, rows in enumerate(members(make(train=days(), folds=3, test=0.2, **PLAIN)), 1):
        assert sorted(rows["train"]) == [*range(60 * number)]
        assert sorted(rows["validation"]) == [*range(60 * number, 60 * number + 60)]
        assert sorted(rows["test"]) == [*range(240, 300)]


@pytest.mark.parametrize(
    "settings", [{"split": "time"}, {"time": "date"}, {"split": "time", "time": ["era", "week"]}]
)
def test_unsorted_rows_are_split_by_time_only_if_asked(make, in_files, settings):
    frame = days().assign(era=lambda rows: rows.x // 90, week=lambda rows: rows.x % 90 // 3)
    source = in_files(frame.sample(frac=1, random_state=0), 5)
    assert make(train=source, **PLAIN).split.line == AT_RANDOM
    [rows] = members(make(train=source, **settings, **PLAIN))
    assert sorted(rows["validation"]) == [*range(240, 300)]


def test_a_roughly_sorted_log_is_split_by_time(make, in_files):
    frame = days(300, 1)
    rough = frame.iloc[np.argsort(frame.x + np.random.default_rng(0).normal(0, 5, 300))]
    [rows] = members(make(train=in_files(rough, 4), **PLAIN))
    assert sorted(rows["validation"]) == [*range(240, 300)]
    times = rough.x.to_numpy(float)
    merged = Trend.of(times[:70]).merge(Trend.of(times[70:]))
    assert merged.correlation == pytest.approx(np.corrcoef(times, np.arange(300))[0, 1])


def test_the_date_that_orders_the_rows_is_found_among_others(make):
    frame = days()
    frame.insert(1, "joined", frame.date.sample(frac=1, random_state=0).to_numpy())
    assert make(train=frame, **PLAIN).split.settings["time"] == "date"


@pytest.mark.parametrize("order", [["date"], ["store_id", "date"]])
def test_stores_with_rows_throughout_are_split_by_time_and_stay_inputs(make, order):
    frame = days(40, 25).assign(store_id=lambda rows: rows.x % 25)
    frame["y"] += frame.store_id / 5
    prepared = make(train=frame.sort_values(order), **PLAIN)
    assert sorted(members(prepared)[0]["validation"]) == [*range(800, 1000)]
    assert dict(prepared.columns)["store_id"] == "number"


def test_patients_with_visits_throughout_stay_whole(make):
    frame = visits().assign(date=days().date)
    prepared = make(train=frame, **PLAIN)
    assert_apart(prepared, frame.patient_id)
    assert prepared.split.settings == {"split": "auto", "group": "patient_id"}


def test_of_patients_who_come_and_go_the_latest_are_held_out_whole(make):
    frame = visits(shuffled=False).assign(date=days(150, 2).date)
    prepared = make(train=frame, test=0.1, **PLAIN)
    [rows] = members(prepared)
    assert sorted(rows["validation"]) == [*range(210, 270)]
    assert prepared.split.settings == {"split": "time", "time": "date", "group": "patient_id"}
    [again] = members(make(train=frame, test=0.1, **prepared.split.settings, **PLAIN))
    np.testing.assert_array_equal(again["test"], rows["test"])


@pytest.mark.parametrize(
    ("frame", "settings", "said"),
    [
        (visits(), {"split": "time"}, "no column holds dates. Set data.time"),
        (days(), {"time": "when"}, "data.time: there is no column 'when'"),
        (days(4, 9), {"folds": 5}, "only 4 different time"),
        (days(), {"split": "random", "time": "date"}, "data.time would have no effect"),
        (days(), {"split": "random", "window": 4}, "a series is split by time"),
        (days().assign(y=["a", "b"] * 145 + ["c"] * 10), {}, "'c' has 10 validation rows and none"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(make, frame, settings, said):
    with pytest.raises(InputError, match=said):
        make(train=frame, target="y", **settings)


def test_a_sample_says_that_the_job_decides(make, in_files):
    prepared = make(train=in_files(days().drop(columns="date"), 10), sample=50, **PLAIN)
    assert prepared.split.line.endswith("a job decides from all rows.")
    assert prepared.split.settings == {"split": "auto"}
