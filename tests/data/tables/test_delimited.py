"""CSV as people's tools save it gives the rows of its clean twin, or a message."""

import bz2
import gzip
import lzma
import zipfile

import pyarrow as pa
import pytest

from orchestrator.data.io import delimited, open_table, text
from orchestrator.errors import InputError
from tests.data.tables.helpers import as_csv, chunks, records, write

ROWS = [["age", "city", "y"], ["41", "Zürich", "a"], ["7", "Rome, IT", "b"], ["19", "Paris", "a"]]
CLEAN = as_csv(ROWS)
HEADER, BODY = CLEAN.split("\n", 1)
EXPECTED = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
TWINS = {
    "semicolons": as_csv(ROWS, delimiter=";"),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "pipes": as_csv(ROWS, delimiter="|"),
    "all quoted": as_csv(ROWS, quoting=1),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cp1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "spaces": 'age , city, y\n41, Zürich\u00a0, a\n 7, "Rome, IT" , b \n19,  Paris,a\n',
    "title": "Survey 2024\n\n" + CLEAN,
    "padded title": "Survey 2024,,\n,,\n" + CLEAN,
    "title with commas": "Survey, by city, 2024\n\n" + CLEAN,
    "title that looks like data": "2024, survey, by city\n" + CLEAN,
    "footnote": CLEAN + "\nSource: a survey\n",
    "padded footnote": CLEAN + ",,\nSource: a survey,,\n",
    "export details": "Exported,2024-01-31\nRows,3\n\n" + CLEAN,
    "comments": "# made by a tool, version 2\n" + CLEAN + "# end\n",
    "header as a comment": "# " + CLEAN,
    "sep line": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "group names": "Person,,Answer\n" + CLEAN,
    "units": f"{HEADER}\nyears,,\n{BODY}",
    "empty rows": CLEAN.replace("a\n", "a\n\n  \n,,\n"),
    "empty columns": as_csv([["", row[0], "", *row[1:], ""] for row in ROWS]),
    "separator after the data": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header": f"{HEADER},\n{BODY}",
    "separator after one row": CLEAN.replace("b\n", "b,,\n"),
    "repeated header": CLEAN.replace("19,", f"{HEADER}\n19,"),
    "totals": CLEAN + "Total,3,\n",
    "end-of-file mark": CLEAN + "\x1a",
}
PACKED = {
    "gz": gzip.compress,
    "BZ2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
}


@pytest.mark.parametrize("form", TWINS)
def test_a_file_saved_another_way_gives_the_same_rows(tmp_path, form):
    assert records(write(tmp_path, TWINS[form])) == EXPECTED


@pytest.mark.parametrize("suffix", PACKED)
def test_a_compressed_table_is_told_by_its_suffix(tmp_path, suffix):
    rows = [{"n": str(n), "square": str(n * n)} for n in range(300)]
    content = PACKED[suffix](as_csv([["n", "square"], *map(dict.values, rows)]).encode())
    assert records(write(tmp_path, content, f"data.csv.{suffix}")) == rows
    with pytest.raises(InputError, match=rf"Cannot read .*data\.csv\.{suffix}"):
        records(write(tmp_path, content[:-12], f"data.csv.{suffix}"))
    with pytest.raises(InputError, match=r"data\.csv is not text.*give it that suffix"):
        records(write(tmp_path, content))


def test_a_zipped_table_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.csv.zip", "w") as archive:
        archive.writestr("data.csv", CLEAN)
        archive.writestr("__MACOSX/._data.csv", "junk")
    assert records(tmp_path / "data.csv.zip") == EXPECTED


@pytest.mark.parametrize("form", ["title", "units", "totals", "cp1252", "repeated header"])
def test_what_was_skipped_or_guessed_is_reported(tmp_path, form):
    source = open_table(write(tmp_path, TWINS[form]))
    assert len(source.notes + [note for chunk in source.read() for note in chunk.notes]) == 1


def test_a_category_called_total_is_data(tmp_path):
    assert len(records(write(tmp_path, "brand,litres\nTotal,5\nShell,3\nTotal,4\n"))) == 3
    assert len(records(write(tmp_path, "brand,litres,y\nShell,3,a\nTotal,4,b\n"))) == 2


WESTERN = [
    *([word] for word in ("España", "naïve", "£5", "Genève", "città", "Málaga")),
    *([sign] for sign in ("m³", "°", "Ä", "ß", "§")),
    ["20 °C", "µg", "it’s"],
    ["São Paulo", "Besançon", "Größe", "5 €"],
]
OTHER_CODE_PAGES = [
    ("cp1251", ["Москва", "Нижний Новгород", "Санкт-Петербург", "Екатеринбург"]),
    ("cp1251", ["муж", "жен"]),
    ("cp932", ["東京都の天気", "おおさかのまち", "これはペンです", "京都のお寺"]),
    ("gbk", ["北京", "上海市", "广州", "浙江省"]),
    ("cp1250", ["Przesyłka dotarła z opóźnieniem", "Jakość mogłaby być lepsza", "Świetna obsługa"]),
]


def read_back(tmp_path, words, saved_as, **options):
    content = as_csv([["n", "word"], *enumerate(words * 3)]).encode(saved_as)
    return [row["word"] for row in records(write(tmp_path, content), **options)]


@pytest.mark.parametrize(("encoding", "words"), OTHER_CODE_PAGES)
def test_another_code_page_is_read_when_it_is_named(tmp_path, encoding, words):
    assert read_back(tmp_path, words, encoding, encoding=encoding) == words * 3


@pytest.mark.parametrize(
    ("encoding", "words"), [*OTHER_CODE_PAGES, *(("cp1252", words) for words in WESTERN)]
)
def test_a_legacy_encoding_is_detected(tmp_path, encoding, words):
    assert read_back(tmp_path, words, encoding) == words * 3


def test_utf8_with_a_row_in_a_code_page_is_refused_and_not_garbled(tmp_path):
    content = "n,city\n" + "1,Zürich\n2,Köln\n" * 500
    with pytest.raises(InputError, match="save the whole file as UTF-8"):
        records(write(tmp_path, content.encode() + "3,Malmö\n".encode("cp1252")))


def with_an_accent_after(rows):
    return "n,word\n" + f"1,{'plain' * 20}\n" * rows + "2,café\n"


@pytest.mark.parametrize(("encoding", "rows"), [("utf-8", 50_000), ("cp1252", 30_000)])
def test_an_accent_far_down_an_ascii_file_is_read(tmp_path, encoding, rows):
    *_, last = chunks(write(tmp_path, with_an_accent_after(rows).encode(encoding)))
    assert last.table["word"][-1].as_py() == "café"
    assert any("read as cp1252" in note for note in last.notes) == (encoding == "cp1252")


def test_bytes_that_do_not_decode_are_refused_with_the_file_and_the_setting(tmp_path):
    path = write(tmp_path, with_an_accent_after(50_000).encode("cp1252"))
    with pytest.raises(InputError, match=r"data\.csv is not text in utf-8.*data\.encoding"):
        chunks(path)
    assert chunks(path, encoding="cp1252")[-1].table["word"][-1].as_py() == "café"


@pytest.mark.parametrize("form", ["bom", "utf-16", "cp1252"])
def test_a_byte_order_mark_overrules_the_setting(tmp_path, form):
    assert records(write(tmp_path, TWINS[form]), encoding="latin-1") == EXPECTED


def test_zero_bytes_at_the_end_do_not_overrule_the_setting(tmp_path):
    path = write(tmp_path, "a,b\n1,café\n3,tea\n\0\0\0".encode("cp1252"))
    assert [row["b"] for row in records(path, encoding="cp1252")] == ["café", "tea"]


def test_a_later_file_with_few_letters_takes_the_encoding_of_the_first(tmp_path):
    path = write(tmp_path, "n,size\n1,M\n2,Б\n".encode("cp1251"))
    assert records(path, encoding="cp1251", hints=True)[1]["size"] == "Б"


def test_json_lines_report_a_guessed_encoding(tmp_path):
    [chunk] = chunks(write(tmp_path, '{"city": "Zürich"}'.encode("cp1252"), "a.jsonl"))
    assert chunk.table.to_pylist() == [{"city": "Zürich"}]
    assert "read as cp1252" in chunk.notes[0]


@pytest.mark.parametrize("separator", [" ", "¦"])
def test_a_given_separator_stays_within_quotes(tmp_path, separator):
    rows = [["n", "text"], ["1", f"a{separator}b"], ["2", 'say "no"\ntwice']]
    found = records(write(tmp_path, as_csv(rows, delimiter=separator)), separator=separator)
    assert [list(row.values()) for row in found] == rows[1:]


def test_a_cell_like_a_code_fence_is_data_beside_a_padded_quote(tmp_path):
    found = records(write(tmp_path, 'mark,n,y\nx,1, "a"\n```,2, "b"\nx,3, "a"\n'))
    assert [row["mark"] for row in found] == ["x", "```", "x"]


def test_a_wrong_or_unknown_encoding_names_the_setting(tmp_path):
    for encoding in ("utf-8", "klingon"):
        with pytest.raises(InputError, match=r"data\.encoding"):
            records(write(tmp_path, TWINS["cp1252"]), encoding=encoding)


@pytest.mark.parametrize(
    ("content", "columns", "rows"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5\n", ["a", "b"], 2),
        ("size, cm;b\n1,5;2\n3,5;4\n", ["size, cm", "b"], 2),
        ("value\n1,5\n2\n3,25\n", ["value"], 3),
        ("name\nAnn Lee\nBo Li\n", ["name"], 2),
        ("a   b  c\n1.5  2 3\n 4   5 6\n", ["a", "b", "c"], 2),
        (",a\n0,1.5\n1,2.5\n", ["column 1", "a"], 2),
        ('"a"\t"b"\n"1"\t5\t6\n"2"\t7\t8\n', ["column 1", "a", "b"], 2),
        ("0,1,2,y\n.5,.1,.2,a\n.3,.2,.1,b\n", ["0", "1", "2", "y"], 2),
        ("0,1,label\n.5,.1,1\n.3,.2,0\n", ["0", "1", "label"], 2),
        ("land,2019,2020\nChad,5,6\nPeru,7,8\n", ["land", "2019", "2020"], 2),
        ("a,a,b\n1,2,3\n", ["a", "a (2)", "b"], 1),
        ('"two\nlines",b\n1,2\n', ["two lines", "b"], 1),
        ("#,colour\n1,#fff\n2,#000\n", ["#", "colour"], 2),
        ("colour,n\n#fff,1\n#000,2\n", ["colour", "n"], 2),
        ("a,b,c,d\n1,,,\n2,,,\n3,x,y,z\n", ["a", "b", "c", "d"], 3),
        ("a,b,y\nNA,NA,x\n1,2,z\n3,4,x\n", ["a", "b", "y"], 3),
        ("a,b,y\nlow,high,p\n2,3,q\n3,4,p\n4,5,q\n", ["a", "b", "y"], 4),
        ("| x | y |\n|---|:-:|\n| 1 | a |\n| 2 | b |\n", ["x", "y"], 2),
        ("a,b\nx,y\n\nz,w\nx,w\n", ["a", "b"], 3),
    ],
)
def test_the_header_and_separator_of_odd_tables(tmp_path, content, columns, rows):
    found = records(write(tmp_path, content))
    assert (list(found[0]), len(found)) == (columns, rows)


def test_a_file_without_a_header_asks_for_names_and_takes_them(tmp_path):
    path = write(tmp_path, BODY)
    with pytest.raises(InputError, match=r"no header.*data\.columns"):
        open_table(path)
    assert records(path, columns=ROWS[0]) == EXPECTED
    with pytest.raises(InputError, match=r"2 names, but .* has 3 columns"):
        records(path, columns=["a", "b"])


@pytest.mark.parametrize("first", [",,,p", "1,,,", "x,y,z,p"])
def test_an_odd_first_row_of_a_file_without_a_header_is_data(tmp_path, first):
    path = write(tmp_path, f"{first}\n1,2,3,p\n4,5,6,q\n7,8,9,p\n")
    assert len(records(path, columns=["a", "b", "c", "y"])) == 4


def test_given_names_allow_for_a_file_that_has_a_header_or_lacks_the_target(tmp_path):
    assert records(write(tmp_path, CLEAN), columns=ROWS[0]) == EXPECTED
    assert records(write(tmp_path, "A,B,C\n" + BODY), columns=ROWS[0]) == EXPECTED
    bare = records(write(tmp_path, "41,Bern\n7,Rome\n"), columns=ROWS[0], optional=["Y"])
    assert bare == [{"age": "41", "city": "Bern"}, {"age": "7", "city": "Rome"}]


def test_options_of_one_file_do_not_override_what_another_shows(tmp_path):
    saved = open_table(write(tmp_path, "a;b\n1,5;é\n".encode("cp1252"))).options
    assert (saved.separator, saved.decimal, saved.encoding) == (";", ",", "cp1252")
    [chunk] = open_table(write(tmp_path, "a,b\n1.5,é\n"), saved).read()
    assert (chunk.table.to_pylist(), chunk.style.decimal) == ([{"a": "1.5", "b": "é"}], ".")


def test_missing_values_have_their_usual_spellings_unless_others_are_given(tmp_path):
    path = write(tmp_path, "a,b\nNA,1\n?,2\n#DIV/0!,3\nNone,4\n-999.0,5\n")
    assert [row["a"] for row in records(path)] == [None, None, None, "None", "-999.0"]
    assert [row["a"] for row in records(path, missing=["-999", "?"])] == [
        "NA",
        None,
        "#DIV/0!",
        "None",
        None,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", r"data\.csv, row 3 has 2 cell"),
        ("a,b,c\n4,5\n1,2,3\n6,7,8\n", r"data\.csv, row 2 has 2 cell"),
        ("a,b,c\n1,2,3\n\n4,5,6,7\n6,7,8\n", r"data\.csv, row 4 has '7' in column 4"),
        ("a,b\n1,2,3\n4,5,6\n7,8,9\n", r"data\.csv, row 2 has '3' in column 3"),
        ('a,b\n1,x\n2,"y\n3,z\n', r"data\.csv, row 3 opens a quote"),
        ('a,b\n1,x\n2,"y', r"data\.csv, row 3 opens a quote"),
        ('a,b\n1,"x\n2,"y"\n3,z\n', r"data\.csv, row 2 opens a quote"),
        ("", r"data\.csv is empty"),
        ("\n \n", r"data\.csv is empty"),
        ("a,b\n", r"data\.csv has no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10\0\0\0\x10\x08\x02\0", "is not text"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(16), "save it as xlsx"),
    ],
)
def test_a_broken_file_is_refused_by_name_and_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        records(write(tmp_path, content))


def test_rows_keep_their_numbers_through_chunks_and_filters(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 50)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 50)
    lines = ["Title", "row,x", *(f"{n},a" if n % 7 else "" for n in range(3, 100))]
    parts = chunks(write(tmp_path, "\n".join(lines)))
    assert len(parts) > 3
    for chunk in (part.filter(part.rows % 2 == 0) for part in parts):
        for index, number in enumerate(chunk.table["row"].to_pylist()):
            assert chunk.where(index) == f"{tmp_path}/data.csv, row {number}"


def test_limits_on_row_length_and_columns(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="50,001 columns; the limit is 50,000"):
        open_table(write(tmp_path, "a," * 50_000 + "a\n"))
    with pytest.raises(InputError, match="row 2 is longer than the limit of 16 MiB"):
        open_table(write(tmp_path, "a,b\n1," + "x" * (text.MAX_ROW_BYTES + 1)))
