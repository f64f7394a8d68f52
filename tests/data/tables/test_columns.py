"""Types, statistics and labels."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

from orchestrator.data.columns import ColumnSpec, Profile, TableEncoder, fit
from orchestrator.data.io import delimited
from orchestrator.errors import InputError
from tests.data.tables.helpers import chunk, chunks, encoder_of, features, profile_of, write

ROWS = 60
LABELS = ["a", "b"] * (ROWS // 2)
RANDOM = np.random.default_rng(0).normal(5, 2, ROWS)


def how_read(cells, name="x", **spec):
    table = chunk({name: cells, "z": RANDOM, "y": LABELS})
    return dict(encoder_of([table], **spec).descriptions)[name]


def test_statistics_and_categories_come_from_training_rows_alone():
    table = chunk(
        {"x": [1.0, 3.0, None, 100.0], "c": ["p", "q", "p", "new"], "y": [10.0, 30, 20, 7.5]}
    )
    train = table.filter([True, True, True, False])
    encoder = fit(Profile.of(table), Profile.of(train), ColumnSpec(["y"]))
    assert encoder.features(table).tolist() == [[-1, 1, 0], [1, 0, 1], [0, 1, 0], [98, 0, 0]]
    deviation = np.std([10, 30, 20])
    assert encoder.target_scale == pytest.approx([deviation])
    np.testing.assert_allclose(
        encoder.labels(table)[:, 0], np.array([-10, 10, 0, -12.5]) / deviation
    )
    np.testing.assert_allclose(
        encoder.decode_targets(encoder.labels(table))[:, 0], [10, 30, 20, 7.5], 1e-6
    )


@pytest.mark.parametrize(("cell", "value"), [("1E+05", 1e5), ("2.5", 2.5)])
def test_a_float_far_down_a_column_of_integers(tmp_path, monkeypatch, cell, value):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2**16)
    parts = chunks(write(tmp_path, "x,y\n" + "1,a\n2,b\n" * 50_000 + f"{cell},a\n"))
    assert len(parts) > 1
    assert features(encoder_of(parts, normalize=False), parts)[-2:, 0].tolist() == [2, value]


def test_awkward_columns_give_finite_inputs_and_are_reported():
    table = chunk(
        {
            "customer_id": range(ROWS),
            "constant": [0.1] * ROWS,
            "empty": pa.nulls(ROWS),
            "remark": [f"said {n} things" for n in range(ROWS)],
            "x": [np.inf, None, 1e300, *RANDOM[3:]],
            "blob": [b"\xff"] * ROWS,
            "y": [None, *LABELS[1:]],
        }
    )
    encoder = encoder_of([table])
    expected = np.zeros((ROWS, 3))
    expected[3:, 2] = (RANDOM[3:] - RANDOM[3:].mean()) / RANDOM[3:].std()
    np.testing.assert_allclose(encoder.features(table), expected, atol=1e-6)
    assert (encoder.labels(table) == -100).tolist() == [True] + [False] * (ROWS - 1)
    assert [note.split("'")[1] for note in encoder.notes] == table.table.column_names[:-1]
    assert "3 missing or infinite" in encoder.notes[4]


@pytest.mark.parametrize(
    ("name", "cells", "description"),
    [
        ("x", range(ROWS), "number"),
        ("x", [1, 2, 3] * 20, "number"),
        ("paid", range(0, 100 * ROWS, 100), "number"),
        ("store_id", [1, 2, 3] * 20, "number"),
        ("PassengerId", range(ROWS), "left out: IDs"),
        ("PASSENGERID", range(ROWS), "left out: IDs"),
        ("Unnamed: 0", range(ROWS), "left out: IDs"),
        ("x", ["Yes", "no", "NO"] * 20, "boolean"),
        ("x", ["yes", "no", "unknown"] * 20, "category, 3 value(s)"),
        ("x", ["none", "unknown"] * 30, "category, 2 value(s)"),
        ("x", ["1", "2", "3+"] * 20, "category, 3 value(s)"),
        ("x", ["1st", "2nd", "9th"] * 20, "category, 3 value(s)"),
        ("x", ["None", "low", None] * 20, "category, 2 value(s) and missing"),
        ("x", ["male", "MALE", "male.", "female"] * 15, "category, 2 value(s)"),
        ("x", ["Aa", "AA", "aa"] * 20, "category, 3 value(s)"),
        ("x", ["1.5 kg", "2 kg", "-"] * 20, "number in kg"),
        ("x", ["[1, 2.5]", "[3 4]", None] * 20, "list of 2 numbers"),
        ("x", [[[1, 2], [3, 4]]] * ROWS, "list of 4 numbers"),
        ("x", [[1], [1, 2]] * 30, "left out: lists of 1 to 2 numbers, not of one length"),
        ("x", [["p"], ["q"]] * 30, "left out: neither numbers nor text"),
    ],
)
def test_what_a_column_is_taken_for(name, cells, description):
    assert how_read(cells, name) == description


def test_settings_override_what_a_column_is_taken_for():
    assert how_read([1, 2, 3] * 20, categorical=["X"]) == "category, 3 value(s)"
    assert how_read(["male", "MALE"] * 30, categorical=["x"]) == "category, 2 value(s)"
    assert how_read(range(ROWS), "id", features=["id"]) == "number"
    assert how_read(RANDOM, ignore=["x"]) == how_read(RANDOM, features=["z"]) == "ignored"


@pytest.mark.parametrize(
    ("usual", "stray"),
    [(RANDOM, "about 5"), (RANDOM, "1.5k"), (range(ROWS), "l2"), (["2024-01-31"] * ROWS, "soon")],
)
def test_a_stray_cell_does_not_silently_turn_a_column_into_text(usual, stray):
    cells = [*map(str, usual[:-1]), stray]
    with pytest.raises(InputError, match=rf"row 60: '{stray}' in column 'x'.*data\.missing"):
        how_read(cells)
    assert how_read(cells, ignore=["x"]) == "ignored"
    assert encoder_of(chunks({"x": cells, "y": LABELS}, missing=[stray])).notes == [
        "'x': 1 missing value(s) take the training mean."
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"features": ["y"]}, "is the target"),
        ({"categorical": ["y"]}, r"data\.problem"),
        ({"categorical": ["x"], "ignore": ["x"]}, "not among the inputs"),
        ({"ignore": ["x", "z"]}, "No column is left"),
        ({"ignore": ["w"]}, r"data\.ignore: there is no column"),
        ({"problem": "regression"}, "row 1: 'a' in column 'y' is not a number"),
        ({"target": ["x", "z"], "problem": "classification"}, "takes one column"),
    ],
)
def test_settings_that_cannot_work_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        how_read(RANDOM, **spec)


@pytest.mark.parametrize(
    ("cells", "problem", "classes"),
    [
        (["b", "a", "None"] * 20, None, ("None", "a", "b")),
        (["10", "2.0", "2"] * 20, None, (2, 10)),
        (["007", "010"] * 30, None, ("007", "010")),
        (["TRUE", "false", "True"] * 20, None, (False, True)),
        (["Yes", "Yes", "yes", "No"] * 15, None, ("No", "Yes")),
        ([0.5, 1.0] * 30, "classification", (0.5, 1.0)),
        (pa.array([0.1, 0.2] * 30, pa.float32()), "classification", (0.1, 0.2)),
        ([0.5, 1.0] * 30, None, ()),
        (range(ROWS), None, ()),
        ([1, 2, 3] * 20, "regression", ()),
        ([True, False] * 30, "regression", ()),
    ],
)
def test_classes_or_regression(cells, problem, classes):
    table = chunk({"x": RANDOM, "y": cells})
    encoder = encoder_of([table], problem=problem)
    assert repr(encoder.classes) == repr(classes)
    assert encoder.problem == ("classification" if classes else "regression")
    labels = encoder.labels(table)
    if classes:
        assert set(labels.tolist()) == set(range(len(classes)))
    else:
        assert (labels.mean(), labels.std()) == pytest.approx((0, 1), abs=1e-6)


@pytest.mark.parametrize(
    ("cells", "problem", "message"),
    [
        (["a"] * 30, None, "fewer than two classes"),
        ([None] * 30, None, "no value"),
        ([f"text {n}" for n in range(30)], None, "occur only once"),
        (range(10_001), "classification", "the limit is 10,000"),
    ],
)
def test_a_target_that_cannot_be_learnt_is_refused(cells, problem, message):
    with pytest.raises(InputError, match=message):
        encoder_of(chunks({"x": range(len(cells)), "y": cells}), problem=problem)


def test_several_targets_are_each_scaled():
    table = chunk({"x": [1, 2, 3], "p": [0, 2, 1], "q": [10.0, 30.0, None], "r": [5, 5, 5]})
    encoder = encoder_of([table.filter([True, True, False])], ["q", "p", "r"])
    assert np.isnan(encoder.labels(table)).any(1).tolist() == [False, False, True]
    assert encoder.labels(table)[:2].tolist() == [[-1, -1, 0], [1, 1, 0]]
    assert encoder.decode_targets([[2, 0, 0]]).tolist() == [[40, 1, 5]]


def test_a_series_takes_its_numeric_columns_with_the_target():
    table = chunk({"date": ["2024-01-01", "2024-01-02"], "y": [0, 1], "c": ["p", "q"], "x": [4, 2]})
    encoder = encoder_of([table], numeric_only=True)
    assert (encoder.feature_columns, encoder.problem) == (["y", "x"], "regression")


def test_an_unseen_category_is_unknown_and_an_unseen_label_shows_both_spellings():
    encoder = encoder_of(chunks({"c": ["red", "blue"], "y": ["<=50K", ">50K"]}))
    test = chunk({"Y": ["<=50K", ">50KK"], "C": ["RED", "green"], "extra": [1, 2]})
    assert encoder.features(test).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(InputError, match=r"row 2: '>50KK'.*Did you mean '>50K'\?"):
        encoder.labels(test)


def test_rows_to_predict_need_no_target_but_every_input_in_its_unit():
    encoder = encoder_of(chunks({"mass": ["1 kg", "3 kg"], "y": ["a", "b"]}))
    assert encoder.features(chunk({"Mass": [2, 4]})).tolist() == [[0], [2]]
    for table, message in [
        ({"mas": [1]}, "no column 'mass'. Did you mean 'mas'"),
        ({"mass": ["500 g"]}, "trained on numbers in kg"),
        ({"mass": ["heavy"]}, "row 1: 'heavy' in column 'mass' is not a number"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder.features(chunk(table))


def test_each_place_of_a_list_is_scaled_on_its_own():
    table = chunk({"v": [[1.0, 10], [3, 30], None, [None, 20]], "y": LABELS[:4]})
    encoder, third = encoder_of([table]), np.sqrt(1.5)
    np.testing.assert_allclose(encoder.features(table), [[-1, -third], [1, third], [0, 0], [0, 0]])
    with pytest.raises(InputError, match=r"row 1.*should hold 2 numbers"):
        encoder.features(chunk({"v": [[1, 2, 3]]}))


def test_a_date_gives_its_place_in_the_week_and_the_day():
    table = chunk({"t": ["2024-01-01 06:00", "2024-01-08 06:00", None], "y": LABELS[:3]})
    first, second, missing = encoder_of([table]).features(table)
    assert (first[0], second[0], missing.tolist()) == (-1, 1, [0] * 7)
    np.testing.assert_allclose(first[3:], second[3:], atol=1e-6)
    np.testing.assert_allclose(first[5:], [1, 0], atol=1e-6)


def test_only_the_common_values_of_a_large_category_are_inputs():
    cells = [f"v{n}" for n in range(300) for _ in range(3 + (n >= 44))]
    encoder = encoder_of(chunks({"c": cells, "y": [n % 2 for n in range(len(cells))]}))
    assert set(encoder.inputs[0].values) == {f"v{n}" for n in range(44, 300)}
    assert "256 most common of its 300" in encoder.notes[0]


def test_an_encoder_survives_json_and_a_newer_format_is_refused():
    table = chunk(
        {"x": [1.5, 2], "c": ["p", None], "t": ["2024-01-01"] * 2, "v": [[1], [2]], "y": [0.5, 2]}
    )
    encoder = encoder_of([table])
    stored = json.loads(json.dumps(encoder.to_json(), allow_nan=False))
    assert TableEncoder.from_json(stored) == encoder
    assert encoder.features(table.filter([False, False])).shape == (0, encoder.width)
    with pytest.raises(InputError, match="Upgrade"):
        TableEncoder.from_json(stored | {"format": 2})


def test_a_profile_stays_small_however_many_values_there_are():
    ids = np.arange(100_000)
    profile = profile_of(chunks({"n": ids, "x": ids / 7, "t": [f"row {n}" for n in ids]}))
    assert len(pickle.dumps(profile)) < 5000
