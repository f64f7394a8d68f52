"""Formats other than CSV, and tables made of several files."""

import datetime
import json
import pickle
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from orchestrator import storage
from orchestrator.data.io import columnar, format_of, json_lines, open_table
from orchestrator.errors import InputError
from tests.data.tables.helpers import chunk, chunks, encoder_of, features, records, write

DAYS = [datetime.date(2024, 1, 31), datetime.date(2024, 2, 1), datetime.date(2023, 7, 4)]
DATA = {
    "size": [1.5, None, -3.0],
    "n": [1, 2, 4],
    "ok": [True, False, True],
    "day": DAYS,
    "city": ["Bern", "Oslo", None],
    "y": ["a", "b", "a"],
}
TABLE = pa.table(DATA)


def save_workbook(path, *sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet() if number else book.active
        for row in rows:
            sheet.append(row)
    book.save(path)


def save_ipc(path, new):
    with new(path, TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=2)


SAVERS = {
    "parquet": lambda path: pq.write_table(TABLE, path),
    "arrow": lambda path: save_ipc(path, pa.ipc.new_file),
    "arrows": lambda path: save_ipc(path, pa.ipc.new_stream),
    "json": lambda path: path.write_text(json.dumps(TABLE.to_pylist(), default=str, indent=1)),
    "jsonl": lambda path: path.write_text(
        "\n\n".join(json.dumps(row, default=str) for row in TABLE.to_pylist())
    ),
    "xlsx": lambda path: save_workbook(
        path,
        [["Cover"]],
        [["Title"], [], [None, *DATA], *([None, *r.values()] for r in TABLE.to_pylist())],
    ),
}


@pytest.mark.parametrize("form", [*SAVERS, "frame", "table"])
def test_every_format_gives_the_inputs_of_the_csv(tmp_path, form):
    twin = chunks(write(tmp_path, pd.DataFrame(DATA).to_csv(index=False)))
    source = {"frame": pd.DataFrame(DATA).astype({"city": "category"}), "table": TABLE}.get(form)
    if source is None:
        SAVERS[form](source := tmp_path / f"data.{form}")
    parts = [
        c for part in open_table(source).parts for c in pickle.loads(pickle.dumps(part)).read()
    ]
    assert encoder_of(parts).descriptions == encoder_of(twin).descriptions
    expected = features(encoder_of(twin), twin)
    np.testing.assert_allclose(features(encoder_of(parts), parts), expected, atol=1e-6)
    np.testing.assert_allclose(features(encoder_of(twin), parts), expected, atol=1e-6)


def test_columns_match_by_name_across_files_saved_in_different_ways(tmp_path):
    write(tmp_path, "code,size,y\n007,1.5,a\n", "part-2.csv")
    write(tmp_path, "Y;Size ;CODE\nb;2,5;abc\n".encode("utf-16"), "part-10.csv")
    pq.write_table(
        pa.table({"y": ["a"], "size": [4.0], "code": ["7"]}), tmp_path / "part-11.parquet"
    )
    for clutter in ("README.txt", "_SUCCESS", ".part-2.csv.crc", "~$open.xlsx"):
        write(tmp_path, "clutter", clutter)
    parts = chunks(tmp_path)
    encoder = encoder_of(parts, normalize=False)
    assert encoder.inputs[0].values == ["007", "7", "abc"]
    assert features(encoder, parts).tolist() == [[1, 0, 0, 1.5], [0, 0, 1, 2.5], [0, 1, 0, 4]]


def test_a_column_that_one_file_lacks_is_reported_and_an_unrelated_file_refused(tmp_path):
    write(tmp_path, "a,b,y\n1,2,x\n", "1.csv")
    write(tmp_path, "a,y\n3,x\n", "2.csv")
    assert records(tmp_path)[1] == {"a": "3", "b": None, "y": "x"}
    assert "2.csv lacks 'b'" in open_table(tmp_path).notes[0]
    write(tmp_path, "p,q\n3,4\n", "3.csv")
    with pytest.raises(InputError, match=r"3\.csv has other columns"):
        open_table(tmp_path)


@pytest.mark.parametrize("scheme", ["", "file://", "s3://"])
def test_files_folders_and_globs_on_a_disk_and_behind_a_uri(tmp_path, monkeypatch, scheme):
    bucket = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_filesystem", lambda root: bucket)
    for name, value in {"a1.csv": 1, "a2.csv": 2, "b.csv": 3, "deep/a3.csv": 4}.items():
        write(tmp_path, f"n,y\n{value},x\n", f"bucket/é [1]/{name}")
    root = "s3://bucket" if scheme == "s3://" else f"{scheme}{tmp_path}/bucket"
    wanted = {"é [1]/b.csv": "3", "é [1]": "1234", "*/a*.csv": "12", "**/a*.csv": "124"}
    for pattern, values in wanted.items():
        assert "".join(row["n"] for row in records(f"{root}/{pattern}")) == values
    with pytest.raises(InputError, match="There is no file"):
        open_table(f"{root}/*.parquet")


def test_a_message_shows_no_password_of_a_uri(tmp_path, monkeypatch):
    bucket = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    monkeypatch.setattr(storage, "_filesystem", lambda root: bucket)
    with pytest.raises(InputError, match=r"no file s3://bucket/a\.csv\.$"):
        open_table("s3://name:secret@bucket/a.csv?region=x")


def test_a_misspelt_file_gets_a_suggestion(tmp_path):
    write(tmp_path, "a\n1\n", "churn.csv")
    with pytest.raises(InputError, match=r"Did you mean 'churn\.csv'"):
        open_table(tmp_path / "chrun.csv")


@pytest.mark.parametrize("name", ["data.txt", "data.csv", "data"])
@pytest.mark.parametrize(
    "content",
    [
        '{"a": 1, "y": 0}\n{"a": 2, "y": 1}\n',
        '\ufeff\n// rows\n{"a":1}\n{"a":2}\n',
        json.dumps([{"a": 1, "y": 0}, {"a": 2, "y": 1}], indent=2),
    ],
)
def test_json_under_another_suffix_is_refused(tmp_path, name, content):
    with pytest.raises(InputError, match=rf"{name} holds JSON.*\.jsonl"):
        open_table(write(tmp_path, content, name))


def test_json_in_the_cells_of_delimited_text_is_text(tmp_path):
    path = write(tmp_path, 'note\ty\n{"a": 1}\t0\n{"a": 2}\t1\n', "data.txt")
    assert records(path) == [{"note": '{"a": 1}', "y": "0"}, {"note": '{"a": 2}', "y": "1"}]


def test_tables_are_told_by_suffix():
    assert all(map(format_of, ["a.CSV", "a.tsv.gz", "s3://b/a.parquet?region=x", "a.jsonl.zst"]))
    assert not any(map(format_of, ["a.npz", "a.png", "csv", "a.gz"]))


def test_parquet_is_cut_into_parts_that_know_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "PART_BYTES", 4000)
    images = [{"bytes": b"\xff", "path": "p"}] * 1000
    table = pa.table({"n": range(1, 1001), "image": images})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    assert len(open_table(tmp_path / "a.parquet").parts) > 2
    parts = chunks(tmp_path / "a.parquet")
    assert all(one.rows.tolist() == one.table["n"].to_pylist() for one in parts)
    assert records(tmp_path / "a.parquet") == table.to_pylist()


def test_a_part_of_a_table_in_memory_is_pickled_without_the_rest(monkeypatch):
    monkeypatch.setattr(columnar, "PART_BYTES", 8000)
    parts = open_table(pa.table({"n": range(100_000)})).parts
    assert len(pickle.dumps(parts[3])) < 10_000


def test_a_frame_may_have_mixed_cells_arrays_and_an_index():
    frame = pd.DataFrame({0: [1, "x", None], "v": list(np.eye(3))}, index=[7, 8, 9])
    assert chunk(frame).table.to_pydict() == {"0": ["1", "x", None], "v": np.eye(3).tolist()}
    assert open_table(frame.rename_axis("day")).columns == ["day", "0", "v"]


def test_a_number_listed_as_missing_is_so_in_typed_columns():
    assert records({"n": [1, -999]}, missing=["-999"]) == [{"n": 1}, {"n": None}]


def test_json_lines_may_mix_types_and_leave_keys_out(tmp_path):
    path = write(tmp_path, '{"a": 1, "b": 2}\n{"a": "x"}\n{"b": 2.5, "a": [1]}\n', "a.jsonl")
    assert chunk(path).table.to_pydict() == {"a": ["1", "x", "[1]"], "b": [2, None, 2.5]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', r"a\.jsonl, row 3 is not JSON"),
        ("a.jsonl", '{"a": 1}\n5\n', r"a\.jsonl, row 2 should be an object"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "nested too deeply"),
        ("a.parquet", b"PAR1\x15 cut short", r"Cannot read .*a\.parquet"),
        ("a.parquet", "a,b\n1,2\n", r"Cannot read .*a\.parquet"),
        ("a.arrow", "a,b\n1,2\n", r"Cannot read .*a\.arrow"),
        ("a.parquet", b"", r"a\.parquet is empty"),
        ("a.xlsx", b"PK\x03\x04 cut short", r"Cannot read .*a\.xlsx"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_broken_file_of_any_format_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        records(write(tmp_path, content, name))


def test_a_key_that_first_comes_late_is_a_column_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "CHUNK_BYTES", 100)
    late = '{"a": 2, "late": 5}\n'
    path = write(tmp_path, '{"a": 1}\n' * 50 + late, "a.jsonl")
    assert records(path)[-2:] == [{"a": 1, "late": None}, {"a": 2, "late": 5}]
    assert records(path, format=2)[-1] == {"a": 2}
    path = write(tmp_path, '{"a": 1}\n' * 500 + late, "a.jsonl")
    with pytest.raises(InputError, match=r"row 501 has the key 'late'.*data\.columns"):
        records(path)
    assert records(path, columns=["late"])[-1] == {"a": 2, "late": 5}


def test_a_table_on_several_sheets_is_read_as_the_setting_says(tmp_path):
    path = tmp_path / "a.xlsx"
    save_workbook(path, [["x", "y"], [1, "a"], [2, "b"]], [["y", "x"], ["a", 3]])
    with pytest.raises(InputError, match=r"several sheets: 'Sheet', 'Sheet1'.*data\.sheet"):
        open_table(path)
    with pytest.raises(InputError, match=r"data\.sheet: .* no sheet 'Sheet2'"):
        records(path, sheet=["Sheet2"])
    for options, values in [
        ({"sheet": ["sheet1"]}, [3]),
        ({"sheet": ["Sheet", "Sheet1"]}, [1, 2, 3]),
        ({"hints": True}, [1, 2, 3]),
        ({"format": 2}, [1, 2]),
    ]:
        assert [row["x"] for row in records(path, **options)] == values


def test_the_sheet_with_the_target_is_read_and_not_the_codebook(tmp_path):
    codebook = [["column", "meaning"], *([f"c{n}", f"what {n} is"] for n in range(9))]
    save_workbook(tmp_path / "a.xlsx", codebook, [["x", "y"], [1, "a"], [2, "b"]])
    assert records(tmp_path / "a.xlsx", wanted=["y"]) == [{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]


def test_a_required_column_must_be_in_every_file_and_be_spelt_alike(tmp_path):
    write(tmp_path, "a,c,colour,y\n1,2,red,x\n", "1.csv")
    write(tmp_path, "a,c,y\n3,4,x\n", "2.csv")
    with pytest.raises(InputError, match=r"2\.csv has no column 'colour'"):
        records(tmp_path, required=["a", "colour"])
    write(tmp_path, "a,c,color,y\n3,4,red,x\n", "2.csv")
    with pytest.raises(InputError, match=r"2\.csv has the column 'color' where .* has 'colour'"):
        records(tmp_path)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x\n1\n\n3\n4\n\n\n", ["1", None, "3", "4"]),
        ('x\r\n\r\n1\r\n""\r\n', [None, "1", None]),
        ("x,z\n1,2\n\n,\n3,4\n,\n", ["1", None, "3", None]),
        ("x,z\n1,2\n3,4\n,\nSource: a survey,\n", ["1", "3"]),
    ],
)
def test_empty_rows_can_be_kept(tmp_path, content, values):
    assert [row["x"] for row in records(write(tmp_path, content), keep_empty=True)] == values


def test_a_verbatim_column_keeps_what_looks_missing(tmp_path):
    path = write(tmp_path, "id,x\nNA,NA\n?,1\n")
    assert records(path, verbatim=["ID"]) == [{"id": "NA", "x": None}, {"id": "?", "x": "1"}]


def test_reading_and_encoding_import_no_heavy_library(tmp_path):
    write(tmp_path, pd.DataFrame(DATA).to_csv(index=False))
    SAVERS["parquet"](tmp_path / "data.parquet")
    script = (
        "import sys; from orchestrator.data import columns as c, io as r\n"
        "parts = list(r.open_table(sys.argv[1]).read()); p = c.Profile.of(parts[0])\n"
        "e = c.fit(p, p, c.ColumnSpec(['y']))\n"
        "[(e.features(x), e.labels(x), c.label_keys(x, 'y')) for x in parts]\n"
        "print(sorted({'pandas', 'torch', 'ray'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, timeout=120
    )
    assert done.stdout.strip() == b"[]", done.stderr
