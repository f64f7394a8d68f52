"""Markers, `NA` and units: values that are refused until a setting says what they mean."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from orchestrator.errors import InputError
from tests.data.tables.helpers import checked, chunk, chunks, encoder_of, write

RANDOM = np.random.default_rng(0)


def with_odd(values, odd, count=5, **options):
    """The odd values come in a chunk of their own."""
    rest = {"x": values, "y": np.arange(len(values)) / 7}
    return [*chunks(rest, **options), *chunks({"x": [odd] * count, "y": [0.5] * count}, **options)]


@pytest.mark.parametrize(
    ("low", "high", "odd"),
    [
        *[(1, 4, -200), (600, 2000, -200), (-20, 40, -999), (0, 30, 9999.9), (-5, 5, -99.99)],
        *[(-5, 1200, -999), (18, 90, 999), (1, 5, 99), (0, 5, -9), (0, 90_000, -9999)],
        *[(0, 1, 1e30), (-20, 40, -32768)],
    ],
)
def test_a_marker_is_refused_until_it_is_listed_or_declared_real(low, high, odd):
    values = np.linspace(low, high, 40)
    with pytest.raises(
        InputError, match=r"column 'x'.*marker.*5 row.*data\.missing to \["
    ) as error:
        encoder_of(with_odd(values, odd))
    advised = str(error.value).split("[")[1].split("]")[0].split(", ")
    listed = encoder_of(with_odd(values, odd, missing=advised))
    assert listed.inputs[0].mean == pytest.approx([values.mean()])
    assert listed.features(chunk({"x": [odd]}, missing=advised)).tolist() == [[0]]
    for options in ({"missing": ["NA"]}, {"format": 2}):
        real = encoder_of(with_odd(values, odd, **options))
        assert real.inputs[0].mean == pytest.approx([np.mean([*values, *[odd] * 5])])


@pytest.mark.parametrize(
    ("values", "odd", "count"),
    [
        ([0] * 90 + [594, 2174, 5178, 7688, 15024], 99999, 3),
        (np.linspace(0, 870, 40), -1, 200),
        (np.linspace(0, 27, 40), 999, 400),
        ([9, 19, 29, 49, 79, 149, 199] * 5, 999, 5),
        ([0, 100, 200] * 9, -100, 9),
        (np.linspace(-190, 200, 40), -200, 5),
        (np.linspace(0, 98, 40), 99, 5),
        (np.linspace(1, 4, 40), -213, 5),
        (RANDOM.normal(size=200), 5e4, 3),
        (10 ** RANDOM.uniform(-200, 0, 200), 1.0, 3),
    ],
)
def test_a_true_extreme_is_a_number(values, odd, count):
    encoder = encoder_of(with_odd(values, odd, count))
    assert encoder.inputs[0].mean == pytest.approx([np.mean([*values, *[odd] * count])])


def test_two_markers_of_one_column_do_not_hide_each_other():
    table = chunk({"x": [*range(40), -9999, -8888], "y": ["a", "b"] * 21})
    with pytest.raises(InputError, match=r"data\.missing to \[-9999, -8888, NA\]"):
        encoder_of([table])


@pytest.mark.parametrize("cell", ["-9,999", "-9.999e3", "-9999.00", "-9999 mm"])
def test_a_listed_number_is_missing_however_it_is_spelt(tmp_path, cell):
    parts = chunks(write(tmp_path, f"x\ty\n1.5\ta\n2.5\tb\n{cell}\ta\n"), missing=["-9999"])
    assert encoder_of(parts).features(parts[0])[:, 0].tolist() == [-1, 1, 0]


@pytest.mark.parametrize(
    ("column", "suffix", "settings"),
    [("x", "csv", ""), ("y", "parquet", ""), ("y", "csv", ", window: 8, horizon: 1")],
)
def test_the_command_refuses_a_marker_in_inputs_targets_and_series(
    tmp_path, capsys, column, suffix, settings
):
    frame = pd.DataFrame(RANDOM.normal(size=(1000, 2)), columns=["x", "y"])
    frame.loc[::40, column] = -9999
    path = tmp_path / f"data.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    code, said = checked(path, f"target: y{settings}", capsys)
    assert code == 2
    assert f"column '{column}', -9999 looks like a marker" in said
    assert "25 row(s)" in said
    assert checked(path, f"target: y, missing: [-9999]{settings}", capsys)[0] == 0


def test_a_marker_is_no_class():
    table = chunk({"x": range(43), "y": [0, 1] * 20 + [-999] * 3})
    with pytest.raises(InputError, match=r"target 'y', -999 looks like a marker"):
        encoder_of([table])


def test_a_marker_that_training_never_saw_is_refused_in_new_rows():
    encoder = encoder_of(chunks({"x": [1.0, 3.0], "y": ["a", "b"]}))
    with pytest.raises(InputError, match=r"row 2: '-9999' in column 'x' looks like a marker"):
        encoder.features(chunk({"x": [2, -9999]}))


@pytest.mark.parametrize("odd", [1.5e12, -3.1e9])
def test_a_few_values_that_would_flatten_their_column_are_refused(odd):
    values = RANDOM.normal(size=200)
    with pytest.raises(InputError, match=r"column 'x', 3 value.*data\.missing"):
        encoder_of(with_odd(values, odd, 3))
    assert "dwarf" in encoder_of(with_odd(values, odd, 3, missing=["NA"])).notes[0]


@pytest.mark.parametrize("kind", ["table", "text"])
@pytest.mark.parametrize(
    "labels",
    [
        ["ZA", "BW"] * 9 + ["ZW", "NA"],
        ["EMEA", "APAC"] * 9 + ["LATAM", "NA"],
        ["a", "b", "NA", "a"],
    ],
)
def test_na_among_labels_that_may_be_a_class_is_decided_by_the_setting(
    tmp_path, capsys, kind, labels
):
    labels = labels * (100 // len(labels))
    rows = "".join(f"w{n % 7},{label}\n" for n, label in enumerate(labels))
    path = write(tmp_path, "x,y\n" + rows)
    code, said = checked(path, f"target: y, kind: {kind}", capsys)
    assert code == 2
    assert f"reads NA in {labels.count('NA')} row(s)" in said
    assert "data.missing" in said
    code, said = checked(path, f"target: y, kind: {kind}, missing: ['']", capsys)
    assert "80 train, 20 validation" in said
    assert f"{len(set(labels))} classes" in said


@pytest.mark.parametrize(
    "labels", [["male", "female"], ["MALE", "FEMALE"], ["M", "F"], ["YES", "NO"]]
)
def test_the_na_of_r_is_a_missing_label(tmp_path, labels):
    rows = "".join(f"{n}.5,{label}\n" for n, label in enumerate([*labels * 15, "NA"]))
    [table] = chunks(write(tmp_path, "mass,y\n" + rows))
    encoder = encoder_of([table])
    assert encoder.classes == tuple(sorted(labels))
    assert encoder.labels(table)[-1] == -100


@pytest.mark.parametrize("format", [2, 3])
def test_a_bare_number_among_percentages_is_refused(format):
    encoder = encoder_of(chunks({"x": ["5%", "15%"], "y": ["a", "b"]}, format=format))
    fine = chunk({"x": ["10 %", "0", None]}, format=format)
    assert encoder.features(fine)[:, 0] == pytest.approx([0, -2, 0], abs=1e-6)
    for cells in (["5%", "5"], [0, 5], [0, 0.05]):
        with pytest.raises(InputError, match=r"row 2: .* in column 'x' has no % sign"):
            encoder.features(chunk({"x": cells}, format=format))
    plain = encoder_of(chunks({"x": [5, 15], "y": ["a", "b"]}, format=format))
    with pytest.raises(InputError, match="has a unit, but the model was trained on plain numbers"):
        plain.features(chunk({"x": ["5%"]}, format=format))


def test_a_sheet_s_cells_that_show_percentages_are_percentages(tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "z"], [0.05, "p"], [0.15, "q"]):
        book.active.append(row)
    for cell in book.active["A"]:
        cell.number_format = "0%"
    book.save(tmp_path / "new.xlsx")
    encoder = encoder_of(chunks({"x": ["5%", "15%"], "y": ["a", "b"]}))
    assert encoder.features(chunk(tmp_path / "new.xlsx"))[:, 0] == pytest.approx([-1, 1])


@pytest.mark.parametrize(
    "cells",
    [
        [f"{n}%" if n % 5 else str(n + 1) for n in range(60)],
        [f"{n}.5 {'kg' if n % 2 else 'lb'}" for n in range(60)],
        [str(n + 18) if n % 3 else "refused" for n in range(60)],
        [f"{n}.25" if n % 5 < 2 else "n.d." for n in range(60)],
    ],
)
def test_measurements_do_not_become_categories(cells):
    table = chunk({"x": cells, "z": range(60), "y": ["a", "b"] * 30})
    with pytest.raises(InputError, match=r"row \d+: .* in column 'x'.*data\.categorical"):
        encoder_of([table])
    assert encoder_of([table], categorical=["x"]).inputs[0].values == sorted(set(cells))


def test_a_zero_needs_no_percent_sign():
    table = chunk({"x": ["0", "10%", "20%"], "y": ["a", "b", "a"]})
    assert encoder_of([table], normalize=False).features(table)[:, 0] == pytest.approx(
        [0, 0.1, 0.2]
    )


@pytest.mark.parametrize(
    ("labels", "format", "classes"),
    [
        (["spam", "spam", "Spam", "ham", "ham", "ham."], 3, ("ham", "spam")),
        (["spam", "Spam", "ham"], 2, ("Spam", "ham", "spam")),
        (["AABB", "AaBb", "aabb"], 3, ("AABB", "AaBb", "aabb")),
        (["A", "a", "B"], 3, ("A", "B", "a")),
    ],
)
def test_spellings_of_one_label_are_one_class(labels, format, classes):
    table = chunk({"x": range(len(labels)), "y": labels}, format=format)
    encoder = encoder_of([table])
    assert encoder.classes == classes
    found = [classes[place].lower() for place in encoder.labels(table)]
    assert found == [label.lower().rstrip(".") for label in labels]


def test_a_spreadsheet_s_count_of_days_is_the_date_that_it_shows():
    dates = chunk({"order date": ["2024-01-31", "2024-03-01", None], "y": ["a", "b", "a"]})
    counts = chunk({"order date": [45322, 45352, None], "y": ["a", "b", "a"]})
    expected = encoder_of([dates]).features(dates)
    for table in (counts, dates):
        np.testing.assert_allclose(encoder_of([counts]).features(table), expected, atol=1e-6)
    assert encoder_of(chunks({"updates": [45322, 45352], "y": ["a", "b"]})).width == 1
