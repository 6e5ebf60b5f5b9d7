import bz2
import csv
import gzip
import json
import lzma
import os
import tracemalloc

import datasets
import pandas as pd
import pyarrow
import pytest

from pandora_audit import InputError, Records
from pandora_audit.records import tables
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.shapes import Shaper
from pandora_audit.support.cache import Cache
from tests.records.test_reading import LINES, ROWS, TEXTS, read, table
from tests.tiny import SENTINEL

WESTERN = ["Zoë paid 5 € at the café", "She said “no”, then left"]


def file(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ";"), ("a.txt", "\t")])
@pytest.mark.parametrize("before", [0, 9000])
def test_text_as_excel_saves_it(tmp_path, encoding, name, separator, before):
    texts = ["plain words"] * before + WESTERN * (1 + before // 2)
    content = table(separator, rows=list(enumerate(texts))).encode(encoding)
    assert read(file(tmp_path, name, content)) == texts


def test_text_with_tabs_but_no_header_is_read_as_lines(tmp_path):
    lines = ["Question", 'Ann\t"has gout', "Bob\thas none"]
    assert read(file(tmp_path, "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True))],
)
def test_compressed_files(tmp_path, suffix, compress):
    for name, content in (("a.jsonl", LINES), ("a.csv", table())):
        assert read([str(file(tmp_path, f"{name}.{suffix}", compress(content.encode())))]) == TEXTS
    with pytest.raises(InputError, match="damaged"):
        read(file(tmp_path, f"cut.jsonl.{suffix}", compress(LINES.encode())[:-9]))


def test_arrow_files_and_streams(tmp_path):
    pd.DataFrame(ROWS).to_feather(tmp_path / "a.arrow")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.arrow") == read(tmp_path / "saved" / "*.arrow") == read(tmp_path / "sav*") == TEXTS


def test_a_workbook_is_read_and_its_other_sheets_are_not_passed_over(tmp_path):
    def workbook(name, **sheets):
        with pd.ExcelWriter(tmp_path / name, engine="xlsxwriter") as writer:
            for title, rows in sheets.items():
                pd.DataFrame(rows).to_excel(writer, sheet_name=title, index=False, startrow=2)
        return tmp_path / name

    one, two = workbook("one.xlsx", empty=[], notes=ROWS), workbook("two.xlsx", notes=ROWS, **{SENTINEL: ROWS[:1]})
    assert [(row["id"], record.row, record.text) for row, record in Records(one).rows()] == [
        (str(place), place + 4, text) for place, text in enumerate(TEXTS)
    ]
    with pytest.raises(InputError, match="has cells in sheets 1, 2") as caught:
        read(two)
    assert SENTINEL not in str(caught.value)
    assert read([f"{two}:notes", f"{two}:2"]) == TEXTS + TEXTS[:1]
    assert Records(f"{two}:1").digest(Cache(False)) != Records(f"{two}:2").digest(Cache(False))


def test_each_text_file_of_a_folder_is_a_record_that_goes_by_number(tmp_path):
    for name, text in zip([f"{SENTINEL}.txt", "a/b.md", ".hidden"], TEXTS[::-1], strict=False):
        file(tmp_path, name, text)
    assert read(tmp_path) == TEXTS[2:]
    assert SENTINEL not in str(list(Records(tmp_path)))
    file(tmp_path, "a/c.docx", "other")
    with pytest.raises(InputError, match="not all of one kind"):
        read(tmp_path)


def test_a_glob_or_a_folder_takes_in_subfolders_once(tmp_path):
    file(tmp_path, "a.jsonl", '"one"')
    file(tmp_path, "more/deeper/b.jsonl", '"two"')
    assert read(tmp_path) == read(tmp_path / "*") == read(tmp_path / "**") == ["one", "two"]
    for name in ("train.jsonl", "test.jsonl"):
        file(tmp_path, name, LINES)
    with pytest.raises(InputError, match="both training and test files"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "shown"), [(b"caf\xe9", "caf\\udce9"), (b"a\n::error::b", "a\\n::error::b")])
def test_odd_file_names_are_read_and_shown_inert(tmp_path, name, shown):
    path = file(tmp_path, os.fsdecode(name) + ".parquet", pd.DataFrame(ROWS).to_parquet())
    for data in (path, tmp_path, tmp_path / "*"):
        assert (read(data), Records(data).name) == (TEXTS, f"{tmp_path}/{shown}.parquet")
        assert Records(data).digest(Cache(tmp_path / ".cache"))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "row", [[{"role": "user", "content": "a" * 5000}], {"data": [1, 2], "text": "a" * 5000}], ids=["list", "data"]
)
def test_valid_json_lines_is_never_called_invalid(tmp_path, row, count):
    assert read(file(tmp_path, "a.jsonl", (json.dumps(row) + "\n") * count)) == ["a" * 5000] * count


@pytest.mark.parametrize("indent", [None, 1])
def test_the_other_keys_of_a_json_document_are_accounted_for(tmp_path, indent):
    document = {"version": "1", "data": TEXTS, "test": [{"text": f"{SENTINEL} was seen at noon"}]}
    path = file(tmp_path, "a.json", json.dumps(document, indent=indent))
    with pytest.raises(InputError, match=r"Beside its rows, .* has prose in `test\.text`"):
        read(path)
    shaper = Shaper(Recipe(ignore=["test"]))
    assert [record.text for _, record in Records(path).read(shaper)] == TEXTS
    assert list(shaper.unread.names) == ["version", "test"]


def test_a_cell_past_the_limit_is_refused_without_reading_it_all(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_CELL_CHARACTERS", 500_000)
    usual = csv.field_size_limit()
    assert read(file(tmp_path, "a.csv", "text\n" + "a" * 400_000)) == ["a" * 400_000]
    path = file(tmp_path, "a.csv.gz", gzip.compress(b'text\n"' + (b"a" * 999 + b"\n") * 30_000, 1))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="row 2 has a cell above the limit"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    assert csv.field_size_limit() == usual


@pytest.mark.parametrize("header", ["ticket,channel,body\n", ""])
def test_a_cell_that_says_text_is_not_the_header(tmp_path, header):
    path = file(tmp_path, "a.csv", header + "1,web,First\n\n2,text,Second\n3,fax,Third\n")
    assert read(path, columns=None if header else "column_3") == ["First", "Second", "Third"]


@pytest.mark.parametrize("content", ["Ann Smith,Gout\nBob Jones,Rash\n", "Smith,text,Gout\nJones,text,Rash\n"])
@pytest.mark.parametrize("recipe", [{}, {"columns": "gouty"}, {"header": True, "group": "smyth"}])
def test_no_cell_of_a_table_without_a_header_is_printed(tmp_path, content, recipe):
    with pytest.raises(InputError) as caught:
        read(file(tmp_path, "a.csv", content), **recipe)
    assert not any(word in str(caught.value) for word in ("Smith", "smith", "Gout", "`gout`"))


@pytest.mark.parametrize("third", ['5" tall', 'tall, 5"'])
def test_stray_quotes_never_merge_rows(tmp_path, third):
    texts = ['"Fine, he said', "second", third, "fourth"]
    path = file(tmp_path, "a.tsv", "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    with pytest.raises(InputError, match=r"row 2 .*quote.*`quoted = false`"):
        read(path)
    assert read(path, quoted=False) == texts


def test_columns_with_one_name_or_none_are_all_kept(tmp_path):
    [(row, _)] = Records(file(tmp_path, "a.csv", "text,tag,tag,,\na,b,c,d,e\n")).rows()
    assert list(row.values()) == list("abcde")
