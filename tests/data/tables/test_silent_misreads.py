"""Files that could be read wrongly without any error."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.io import open_table
from orchestrator.data.kinds.table import TableKind
from orchestrator.errors import InputError
from tests.data.helpers import everything
from tests.data.tables.helpers import chunk, records, write


def prices(*levels, names=None, index="Date"):
    columns = pd.MultiIndex.from_product(levels, names=names)
    days = pd.date_range("2021-01-01", periods=12, name=index)
    return pd.DataFrame(np.arange(12 * len(columns)).reshape(12, -1) + 0.5, days, columns)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (prices(["Close", "Open"], ["ACME"], names=["Price", "Ticker"]), ["Close", "Open"]),
        (prices(["ACME"], ["Close", "Open"], names=["Ticker", "Price"]), ["Close", "Open"]),
        (prices(["lo", "hi"], ["a", "b"]), ["lo_a", "lo_b", "hi_a", "hi_b"]),
        (prices(["sales"], [7, 9], names=[None, "shop"]), ["7", "9"]),
        (prices(["x"], ["lo", "hi"], ["a", "b"]), ["lo_a", "lo_b", "hi_a", "hi_b"]),
    ],
)
def test_a_header_of_several_rows_is_read_as_pandas_wrote_it(tmp_path, frame, names, suffix):
    path = tmp_path / f"prices.{suffix}"
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path)
    table = chunk(path).table
    assert table.column_names == ["Date", *names]
    np.testing.assert_array_equal(table.select(names).to_pandas().astype(float), frame)


def test_levels_are_joined_without_an_index_name(tmp_path, make):
    prices(["lo", "hi"], ["a", "b"], index=None).to_csv(tmp_path / "p.csv")
    assert chunk(tmp_path / "p.csv").table.column_names[1:] == ["lo_a", "lo_b", "hi_a", "hi_b"]
    prepared = make(train=tmp_path / "p.csv", target="hi_b", validation=0)
    assert prepared.preprocessing["encoder"]["columns"]["scales"][0]["mean"] == [25.5]


def test_only_a_job_of_format_2_knows_columns_by_one_row_of_their_header(tmp_path):
    prices(["lo", "hi"], ["a", "b"], index=None).to_csv(tmp_path / "p.csv")
    config = DataConfig(train=str(tmp_path / "p.csv"), target="hi (2)")
    assert "hi (2)" in TableKind(config, None, 2).open(config.train, None).columns
    with pytest.raises(InputError, match=r"data\.target"):
        TableKind(config).open(config.train, None)


def test_a_row_with_only_a_name_is_no_header(tmp_path):
    path = write(tmp_path, "name,a,b\nAnn,1,2\nBob,,\nCid,3,4\nDee,5,6\n")
    assert [row["name"] for row in records(path)] == ["Ann", "Bob", "Cid", "Dee"]


def test_a_first_row_of_words_that_all_come_again_is_no_header(tmp_path):
    path = write(tmp_path, "low,red\nlow,blue\nhigh,red\nlow,red\nhigh,blue\n")
    with pytest.raises(InputError, match=r"no header.*data\.columns"):
        chunk(path)
    assert len(chunk(path, columns=["grade", "colour"])) == 5
    doubtful = write(tmp_path, "rare,red\nlow,blue\nhigh,red\n", "other.csv")
    assert "data.columns" in " ".join(open_table(doubtful).notes)


def test_numbers_parted_by_spaces_before_a_tab_are_columns(tmp_path):
    path = write(tmp_path, "".join(f'{n}.5   8   307.0  1\t"a car {n}"\n' for n in range(9)))
    assert records(path, columns=list("abcde"))[2] == {
        "a": "2.5",
        "b": "8",
        "c": "307.0",
        "d": "1",
        "e": "a car 2",
    }
    lists = write(tmp_path, "id\tvector\n" + "1\t1 2 3\n" * 9, "lists.tsv")
    assert chunk(lists).table.column_names == ["id", "vector"]


@pytest.mark.parametrize(
    ("between", "name"),
    [("a,b\n", "d.csv"), (",\n", "d.csv"), ("# a remark\n", "d.csv"), ("// x\n", "d.jsonl")],
)
def test_every_skipped_row_is_counted(tmp_path, between, name):
    head, row = ("a,b\n", "1,2\n") if name == "d.csv" else ("", '{"a": 1}\n')
    read = chunk(write(tmp_path, head + (3 * row + between) * 7 + row, name))
    assert (len(read), read.skipped) == (22, 7)
    assert any("7 such rows" in note or "7 empty row" in note for note in read.notes)


@pytest.mark.parametrize("sample", [None, 4])
def test_held_out_labels_with_a_full_stop_are_matched(make, in_files, sample):
    train = pd.DataFrame({"x": range(60), "y": ["<=50K", ">50K"] * 30})
    held = train[:4].assign(x=range(60, 64), y=train.y[:4] + ".")
    prepared = make(train=in_files(train, 6), validation=held, target="y", sample=sample)
    assert prepared.splits["validation"].rows == 4
    assert everything(prepared.open().validation)["labels"].tolist() in ([0, 1, 0, 1], [0])
    assert any("'<=50K.' counts as '<=50K'" in note for note in prepared.notes)


def test_a_huge_group_gets_a_notice_with_the_true_share(make):
    frame = pd.DataFrame(
        {"x": range(100), "y": np.arange(100) / 3, "g": [0] * 90 + [*range(1, 11)]}
    )
    prepared = make(train=frame, target="y", group="g")
    assert prepared.rows["validation"] == 10
    assert any("10.0% of the rows, and not 20.0%" in note for note in prepared.notes)
