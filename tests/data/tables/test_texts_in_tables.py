"""Tables of texts as corpora and spreadsheets have them: stray quotes, spills and no header."""

import pandas as pd
import pytest

from orchestrator.cli.main import run
from orchestrator.data.io import ReadOptions, delimited, open_table
from orchestrator.data.kinds.text_sources import open_columns, open_plain, plain_files
from orchestrator.errors import InputError
from tests.data.tables.helpers import as_csv, checked, chunks, records, write

TEXTS = "kind: text, target: label"


def reviews(count=40, **odd):
    """`at5="…"` replaces the text in that place."""
    usual = "The lamp was {} after {} days"
    return [
        [label, odd.get(f"at{n}", usual.format(label, n))]
        for n, label in enumerate(["bad", "good"] * (count // 2))
    ]


def unquoted(rows, separator="\t", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def cells(source, **options):
    return [list(row.values()) for row in records(source, **options)]


STRAY_QUOTES = {
    "open": {"at4": '"Never again, I said'},
    "open in the first row": {"at0": '"Never again, I said'},
    "open in the last row": {"at39": '"Never again, I said'},
    "joining": {"at4": '"Never again, I said', "at14": 'its cord is only 12"'},
    "joining two": {"at4": '"Never again, I said', "at5": 'its cord is only 12"'},
    "quotations": {"at4": '"Fine" is what I said', "at9": '"Great"', "at20": '"', "at21": '" so "'},
}


@pytest.mark.parametrize("odd", STRAY_QUOTES)
@pytest.mark.parametrize(("separator", "end"), [("\t", "\n"), ("\t", "\r\n"), ("|", "\r")])
@pytest.mark.parametrize("order", [1, -1])
def test_quotes_in_an_unquoted_file_are_text(tmp_path, odd, separator, end, order):
    rows = [row[::order] for row in reviews(**STRAY_QUOTES[odd])]
    content = unquoted([["label", "text"][::order], *rows], separator, end)
    assert cells(write(tmp_path, content, "data.tsv")) == rows


@pytest.mark.parametrize("odd", ["open", "joining"])
def test_the_command_counts_every_row_of_an_unquoted_tsv(tmp_path, capsys, odd):
    content = unquoted([["label", "text"], *reviews(**STRAY_QUOTES[odd])])
    code, said = checked(write(tmp_path, content, "data.tsv"), TEXTS, capsys)
    assert (code, "32 train, 8 validation" in said) == (0, True)


def test_the_first_quote_may_lie_far_beyond_the_first_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 2000)
    rows = reviews(1000, at500='"Never again', at700='only 12"', at900='"Great"')
    assert cells(write(tmp_path, unquoted([["label", "text"], *rows]), "data.tsv")) == rows


def test_a_quote_may_open_one_sentence_of_a_pair_and_close_the_other(tmp_path):
    rows = [[str(n), f"It was day {n} there", "It was a day", "entailment"] for n in range(20)]
    rows[7][1:3] = ['"It was late, he said', 'He said "late"']
    rows[9][1:3] = ['"It was late', 'so it was"']
    content = unquoted([["index", "sentence1", "sentence2", "label"], *rows])
    assert cells(write(tmp_path, content, "data.tsv")) == rows


@pytest.mark.parametrize(
    "text",
    [
        "a\ttab",
        "two\nlines",
        'say "no"',
        '"Great"',
        '"open',
        "two\nlines\twith a tab",
        "a\n\nb\r\nc",
    ],
)
@pytest.mark.parametrize("quoting", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_a_properly_quoted_tsv_keeps_its_cells(tmp_path, text, quoting, order):
    rows = [row[::order] for row in reviews(at4=text)]
    frame = pd.DataFrame(rows, columns=["label", "text"][::order])
    frame.to_csv(tmp_path / "data.tsv", sep="\t", index=False, quoting=quoting)
    assert cells(tmp_path / "data.tsv") == rows


def test_new_texts_are_read_like_those_of_training(tmp_path):
    content = unquoted([["label", "text"], *reviews(**STRAY_QUOTES["open"])])
    options = vars(open_table(write(tmp_path, content, "train.tsv")).options) | {"keep_empty": True}
    texts = [['"Never again, I said'], ["Fine, really, thanks"], ['only 12"'], ['"Great"']]
    assert cells(write(tmp_path, unquoted([["text"], *texts]), "new.tsv"), **options) == texts
    for name, separator in (("saved.csv", ","), ("saved.tsv", "\t")):
        path = write(tmp_path, as_csv([["text"], *texts], delimiter=separator), name)
        assert cells(path, **options) == texts


def test_quotes_that_join_rows_of_a_csv_are_decided_by_the_setting(tmp_path):
    rows = reviews(at4='"Never again', at14='only 12"')
    path = write(tmp_path, unquoted([["label", "text"], *rows], ","))
    with pytest.raises(InputError, match=r"row 6 opens a quote that joins.*data\.quoted"):
        records(path)
    assert cells(path, quoted=False) == rows
    assert len(records(path, quoted=True)) == len(records(path, format=2)) == 30


def spilled(count, *at):
    """The rows, and a spreadsheet's export in which some of their texts fill spare columns."""
    tails = (", and so was its box", ",000 of them, I think")
    rows = reviews(count)
    for place, tail in zip(at, tails, strict=False):
        rows[place][1] += tail
    lines = [",".join(row) for row in [["label", "text"], *rows]]
    return rows, "".join(line + "," * (3 - line.count(",")) + "\n" for line in lines)


@pytest.mark.parametrize(
    ("count", "at", "sizes"), [(250, (228, 241), "200 train, 50"), (40, (7, 22), "32 train, 8")]
)
def test_texts_that_spill_into_spare_columns_are_joined(tmp_path, capsys, count, at, sizes):
    rows, content = spilled(count, *at)
    path = write(tmp_path, content)
    assert cells(path) == cells(path, columns=["y", "x"]) == rows
    assert list(records(path, columns=["label", "text", "a", "b"])[0]) == [
        "label",
        "text",
        "a",
        "b",
    ]
    code, said = checked(path, f"{TEXTS}, features: [text]", capsys)
    assert (code, f"{sizes} validation" in said) == (0, True)
    assert f"rows {at[0] + 2} and {at[1] + 2}" in said


@pytest.mark.parametrize("at", [(0, 1), (1, 0), (3, 2)])
def test_a_spill_in_a_few_new_rows_is_joined_too(tmp_path, at):
    rows, content = spilled(4, *at)
    assert cells(write(tmp_path, content), keep_empty=True) == rows


def test_a_spill_does_not_take_the_place_of_the_label(tmp_path):
    rows = [row[::-1] for row in reviews()]
    lines = [",".join(row) + ",," for row in [["text", "label"], *rows]]
    lines[5] = "It broke, and so did its box,bad,"
    lines[6] = "It is still fine,good,ask again,"
    rows[4][0], rows[5][0] = "It broke, and so did its box", "It is still fine"
    assert cells(write(tmp_path, "\n".join(lines))) == rows


def test_numbers_that_may_have_moved_are_refused_and_a_remark_is_left_out(tmp_path):
    content = "a,b,,\n" + "1,2,,\n" * 20
    with pytest.raises(InputError, match=r"row 22 has '5' in column 3"):
        records(write(tmp_path, content + "1,234,5,\n"))
    [chunk] = chunks(write(tmp_path, content + "3,4,checked,\n5,6,,7\n"))
    assert chunk.table.slice(20).to_pydict() == {"a": ["3", "5"], "b": ["4", "6"]}
    assert "rows 22 and 23" in chunk.notes[0]


def test_a_header_that_was_renamed_is_no_row_of_new_data(tmp_path):
    train = write(tmp_path, spilled(40, 7)[1])
    options = vars(open_table(train, ReadOptions(columns=["y", "x"])).options)
    new = write(tmp_path, "text\nIt is still fine\n", "new.csv")
    assert records(new, **options | {"optional": ["y"]}) == [{"x": "It is still fine"}]


def test_a_western_export_with_garbled_signs_is_read_as_it_was_saved(tmp_path):
    rows = reviews(at3="Win å£1000 now", at9="that‰Û÷s it Ì_ know", at20="ÌÏ said ‰Ûªok")
    assert cells(write(tmp_path, as_csv([["v1", "v2"], *rows]).encode("cp1252"))) == rows


@pytest.mark.parametrize("labels", [("bad", "good"), ("0", "1")])
@pytest.mark.parametrize("order", [1, -1])
def test_texts_without_a_header_ask_for_names(tmp_path, labels, order):
    odd = reviews(**STRAY_QUOTES["joining"])
    rows = [[labels[n % 2], text][::order] for n, (_, text) in enumerate(odd)]
    path = write(tmp_path, unquoted(rows), "SMSSpamCollection")
    with pytest.raises(InputError, match=r"seems to have no header.*data\.columns"):
        open_table(path)
    assert cells(path, columns=["a", "b"]) == rows


def test_the_command_names_the_setting_for_a_missing_header(tmp_path, capsys):
    code, said = checked(write(tmp_path, unquoted(reviews()), "data.tsv"), TEXTS, capsys)
    assert (code, "seems to have no header" in said, "data.columns" in said) == (2, True, True)


@pytest.mark.parametrize("header", [["bad", "text"], ["Your verdict", "What did you think of it?"]])
def test_a_header_may_be_a_question_or_a_label(tmp_path, header):
    path = write(tmp_path, unquoted([header, *reviews()]), "data.tsv")
    assert open_table(path).columns == header


@pytest.mark.parametrize(
    ("format", "first"), [(3, "Café au lait"), (2, "Cafe\u0301\u00a0au lait ")]
)
def test_what_an_editor_does_not_show_is_no_part_of_a_text(tmp_path, format, first):
    path = write(tmp_path, "Cafe\u0301\u00a0au lait \n  is hot\n", "a.txt")
    [plain] = open_plain(plain_files(str(path)), ReadOptions(format=format), "paragraph").chunks()
    assert plain.table["text"].to_pylist() == [f"{first}\n  is hot"]
    frame = pd.DataFrame({"text": ["au\u00a0lait"]})
    [table] = open_columns(frame, ReadOptions(format=format), []).chunks()
    assert table.table["text"].to_pylist() == ["au lait" if format == 3 else "au\u00a0lait"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_signs_within_a_single_column_of_texts_part_nothing(tmp_path, separator):
    texts = [["It was fine; so it is"], ["It broke, I am sorry"], ["It is a lamp"], ["Yes it is"]]
    assert cells(write(tmp_path, as_csv([["text"], *texts], delimiter=separator))) == texts


def test_a_model_trained_on_an_unquoted_corpus_predicts_each_row(tmp_path, monkeypatch):
    rows = reviews(**STRAY_QUOTES["joining"])
    write(tmp_path, unquoted(rows), "corpus")
    write(tmp_path, unquoted([["text"], *(row[1:] for row in rows)]), "new.tsv")
    write(tmp_path, as_csv([["label", "text"], *rows]), "clean.csv")
    data = f"{{train: corpus, {TEXTS}, columns: [label, text], max_length: 48}}"
    write(tmp_path, f"model: ssm\ndata: {data}\ntrain: {{epochs: 1}}\ntracking: false\n", "e.yaml")
    monkeypatch.chdir(tmp_path)
    assert run(["train", "e.yaml", "--in-process", "--out", "run"]) == 0
    found = []
    for name in ("clean.csv", "corpus", "new.tsv"):
        assert run(["predict", "run", name, "-o", f"{name}.out.csv"]) == 0
        found.append(pd.read_csv(f"{name}.out.csv")["probability_good"].tolist())
    assert len(found[0]) == 40
    assert found[0] == found[1] == found[2]
