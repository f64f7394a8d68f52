"""Numbers and dates as people write them."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from orchestrator.data.columns import label_keys, match_column, numbers
from orchestrator.data.columns.dates import read_dates
from orchestrator.errors import InputError
from tests.data.tables.helpers import as_csv, chunk, chunks, encoder_of, features, write


def column(tmp_path, cells, separator=",", **options):
    rows = [["x", "y"], *([cell, "ab"[n % 2]] for n, cell in enumerate(cells))]
    return chunk(write(tmp_path, as_csv(rows, delimiter=separator)), **options)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1E+05", "+2", ".5", "5.", "-1e-2"], [1e5, 2, 0.5, 5, -0.01]),
        (["1,234.5", "1,234", "12,34,567", "1'000"], [1234.5, 1234, 1234567, 1000]),
        (
            ["1.234,5", "1.234", "0,5", "1\u00a0234,25", "1,5E+03"],
            [1234.5, 1234, 0.5, 1234.25, 1500],
        ),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["(12.5)", "3-", "−4", "１２"], [-12.5, -3, -4, 12]),
        (["$1,200.50", "-$3", "($4)", "5"], [1200.5, -3, -4, 5]),
        (["12,5 €", "3 €"], [12.5, 3]),
        (["12%", "7.5 %"], [0.12, 0.075]),
        (["1.5 kg", "2kg"], [1.5, 2]),
        (["1", "inf", "-Infinity", "-", "none", "#N/A"], [1, np.inf, -np.inf, *[np.nan] * 3]),
        (["TRUE", "no"], [1, 0]),
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_spellings_of_numbers(tmp_path, cells, values, separator):
    np.testing.assert_allclose(numbers(column(tmp_path, cells, separator), "x"), values)


@pytest.mark.parametrize("cell", ["1,23,4", "1.2.3", "(5", "--5", "5-6", "0x1F", "1 2", "2,5"])
def test_what_only_resembles_a_number_is_refused_with_its_row(tmp_path, cell):
    with pytest.raises(InputError, match=r"row 3: .* in column 'x' is not a number"):
        numbers(column(tmp_path, ["1.5", cell], decimal="."), "x")


@pytest.mark.parametrize(("cell", "separator"), [("1.234", ";"), ("1,234", ";"), ("1,234", "\t")])
def test_a_mark_that_could_be_either_asks_for_the_setting(tmp_path, cell, separator):
    with pytest.raises(InputError, match=r"row 3: '1.234'.*data\.decimal"):
        encoder_of([column(tmp_path, ["7", cell], separator)])
    for mark in ".,":
        found = numbers(column(tmp_path, ["7", cell], separator, decimal=mark), "x")
        assert found.tolist() == [7, 1.234 if mark in cell else 1234]


def test_another_column_can_show_the_decimal_mark(tmp_path):
    assert numbers(chunk(write(tmp_path, "x;z\n1.234;0,5\n")), "x").tolist() == [1234]


def test_a_comma_taken_for_thousands_without_proof_is_reported(tmp_path):
    one = column(tmp_path, ["1,234", "7"])
    assert numbers(one, "x").tolist() == [1234, 7]
    assert "data.decimal" in encoder_of([one]).notes[0]


def test_typed_numbers():
    table = chunk({"d": [decimal.Decimal("1.25")], "t": [datetime.timedelta(minutes=2)]})
    assert (numbers(table, "d").tolist(), numbers(table, "t").tolist()) == ([1.25], [120])


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("2024-01-31", "2024-01-31"),
        ("2024/1/31 7:05", "2024-01-31 07:05"),
        ("31/01/2024", "2024-01-31"),
        ("1/31/24 12:30:15 AM", "2024-01-31 00:30:15"),
        ("01.02.2024", "2024-02-01"),
        ("31-Jan-99", "1999-01-31"),
        ("Wednesday, January 31st, 2024 1:00 pm", "2024-01-31 13:00"),
        ("2024-01-31T00:10:00.5-00:30", "2024-01-31 00:40:00.5"),
        ("2024-02-29T10:00:00+05:30", "2024-02-29 04:30"),
        ("2024-03", "2024-03-01"),
        ("13:45", "1970-01-01 13:45"),
    ],
)
def test_spellings_of_dates(tmp_path, cell, moment):
    expected = datetime.datetime.fromisoformat(moment).replace(tzinfo=datetime.UTC).timestamp()
    seconds = read_dates(column(tmp_path, [cell]), "x").seconds
    assert seconds["dmy"].tolist() == seconds["mdy"].tolist() == [expected]


@pytest.mark.parametrize("cell", ["2023-02-29", "2024-13-01", "1.2.10", "marketing 12", "61:30"])
def test_what_only_resembles_a_date_is_none(tmp_path, cell):
    assert read_dates(column(tmp_path, [cell]), "x").other.all()


def test_an_order_of_day_and_month_that_could_be_either_asks_for_the_setting(tmp_path):
    cells = ["01/02/2024", "03/02/2024", "05/06/2024"]
    with pytest.raises(InputError, match=r"row 2: '01/02/2024'.*data\.date_order"):
        encoder_of([column(tmp_path, cells)])
    given = [column(tmp_path, cells, date_order="dmy")]
    twin = [column(tmp_path, ["2024-02-01", "2024-02-03", "2024-06-05"])]
    expected = features(encoder_of(twin), twin)
    np.testing.assert_array_equal(features(encoder_of(given), given), expected)
    # The order of the training data decides for a later file, unless that shows its own.
    np.testing.assert_array_equal(encoder_of(given).features(column(tmp_path, cells)), expected)
    american = column(tmp_path, ["2/1/2024", "2/13/2024"])
    np.testing.assert_array_equal(encoder_of(given).features(american)[0], expected[0])
    with pytest.raises(InputError, match=r"data\.date_order"):
        encoder_of(twin).features(column(tmp_path, cells))


def test_one_file_can_show_the_order_of_dates_for_the_others(tmp_path):
    write(tmp_path, "x,y\n01/02/2024,a\n", "1.csv")
    write(tmp_path, "x,y\n01/13/2024,b\n", "2.csv")
    assert dict(encoder_of(chunks(tmp_path)).descriptions)["x"] == "date, month first"


def test_label_keys_are_alike_for_all_spellings_of_a_value(tmp_path):
    cells = ["1", "1.0", "1E+00", "2.50", "007", "TRUE", "NA", "Cat", "12345678901234567891"]
    expected = ["1", "1", "1", "2.5", "007", "true", None, "Cat", "12345678901234567891"]
    assert label_keys(column(tmp_path, cells), "x").tolist() == expected
    typed = chunk({"f": [1.0, 2.5, np.nan], "b": [True, False, None], "n": pa.nulls(3)})
    assert label_keys(typed, "f").tolist() == ["1", "2.5", None]
    assert label_keys(typed, "b").tolist() == ["true", "false", None]
    assert label_keys(typed, "n").tolist() == [None] * 3


def test_a_column_is_found_despite_letter_case_and_spaces():
    assert match_column(" fixed_Acidity", ["fixed acidity", "y"], "data.target") == "fixed acidity"
    assert match_column("Y", ["y", "Y"], "data.target") == "Y"
    with pytest.raises(InputError, match=r"data\.target: there is no column 'chrun'.*'churn'"):
        match_column("chrun", ["churn", "age"], "data.target")
    with pytest.raises(InputError, match="could mean"):
        match_column("AGE", ["Age", "age"], "data.target")
