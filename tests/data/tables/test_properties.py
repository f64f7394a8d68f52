"""Generated tables, written by the standard library and read back."""

import contextlib
import csv
import datetime
import json
import tempfile
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.data.columns import numbers
from orchestrator.data.columns.dates import read_dates
from orchestrator.data.io import delimited
from orchestrator.errors import InputError
from tests.data.tables.helpers import as_csv, chunk, chunks, encoder_of, features, records, write

quick = settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
words = st.text("ab1 ,;\t|\"'\n\r#.-é漢", max_size=8).map(lambda text: f"w{text}w")
reals = st.floats(-1e9, 1e9).map(lambda value: round(value, 2))
rows = st.lists(
    st.tuples(st.integers(-99, 99), words, reals, words | st.just("")), min_size=1, max_size=30
)
NAMES = ["n", "text", "x", "more"]


@contextlib.contextmanager
def saved(content, name="data.csv"):
    with tempfile.TemporaryDirectory() as folder:
        yield write(Path(folder), content, name)


@quick
@given(
    rows=rows,
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    block=st.integers(1, 200),
)
def test_any_dialect_reads_back_wherever_the_blocks_end(rows, separator, quoting, encoding, block):
    text = as_csv([NAMES, *rows], delimiter=separator, quoting=quoting, lineterminator="\r\n")
    small = mock.patch.multiple(delimited, CHUNK_BYTES=block, _HEAD_BYTES=block)
    with saved(text.encode(encoding)) as path, small:
        parts = chunks(path)
    found = [list(row.values()) for one in parts for row in one.table.to_pylist()]
    assert found == [[str(cell) or None for cell in row] for row in rows]
    assert np.concatenate([one.rows for one in parts]).tolist() == list(range(2, len(rows) + 2))


@quick
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.text(max_size=5)), min_size=1))
def test_json_lines_read_back(rows):
    rows = [{"n": n, "text": unicodedata.normalize("NFC", f"w{text}w")} for n, text in rows]
    with saved("\n".join(json.dumps(row, ensure_ascii=False) for row in rows), "a.jsonl") as path:
        assert records(path) == rows


@quick
@given(
    st.lists(reals, min_size=1, max_size=20),
    st.sampled_from([".", ".,", ". ", ".'", ",", ",.", ",\u00a0"]),
    st.sampled_from(",;\t"),
)
def test_numbers_read_back_in_any_locale(values, marks, separator):
    local = str.maketrans({".": marks[0], ",": marks[1:]})
    cells = [[f"{value:,.2f}".translate(local), "a"] for value in values]
    with saved(as_csv([["x", "y"], *cells], delimiter=separator)) as path:
        assert numbers(chunk(path), "x").tolist() == values


@quick
@given(
    st.lists(
        st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)), min_size=1
    ),
    st.sampled_from(["%Y-%m-%d %H:%M", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y, %H:%M"]),
)
def test_dates_read_back(moments, form):
    table = chunk({"t": [moment.strftime(form) for moment in moments]})
    expected = [
        m.replace(second=0, microsecond=0, tzinfo=datetime.UTC).timestamp() for m in moments
    ]
    assert read_dates(table, "t").seconds["mdy"].tolist() == expected


@quick
@given(rows, st.data())
def test_the_encoding_does_not_depend_on_how_the_rows_are_cut(rows, data):
    cells = [(n, text[:2], x, more or None, x / 3 + 0.001) for n, text, x, more in rows]
    columns = dict(zip([*NAMES, "y"], map(list, zip(*cells, strict=True)), strict=True))
    table = chunk(columns, missing=["NA"])  # So that any number is a real one.
    owner = np.array(data.draw(st.lists(st.integers(0, 3), min_size=len(rows), max_size=len(rows))))
    whole, merged = encoder_of([table]), encoder_of([table.filter(owner == n) for n in range(4)])
    assert merged.descriptions == whole.descriptions
    np.testing.assert_allclose(features(merged, [table]), features(whole, [table]), atol=1e-4)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@quick
@given(st.binary(max_size=60) | st.text('y1,;. "\n\r\t#-[]{}:e/é\0', max_size=60).map(str.encode))
def test_any_bytes_give_finite_inputs_or_a_message(name, content):
    for start in (b"", b"x,y\n1,a\n2,b\n", b'{"x": 1, "y": "a"}\n{"x": 2, "y": "b"}\n'):
        with saved(start + content, name) as path, contextlib.suppress(InputError):
            parts = chunks(path)
            assert np.isfinite(features(encoder_of(parts), parts)).all()
