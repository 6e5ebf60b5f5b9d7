import csv
import gzip
import io
import json
import re

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import InputError, Records
from pandora_audit.records import text_files
from pandora_audit.records.recipe import Recipe
from pandora_audit.support.cache import Cache
from tests.tiny import SENTINEL

TEXTS = ["007", "NA", 'She said "no"; then, left.', "naïve 患者\nsecond line"]
ROWS = [{"id": place, "text": text} for place, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def read(data, **recipe):
    return [record.text for record in Records(data, recipe=Recipe(**recipe))]


def table(separator=",", header=("id", "text"), above=(), rows=None):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([*above, header, *(rows or enumerate(TEXTS))])
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("A.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.replace('"text"', '" Text"')),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", json.dumps(TEXTS)),
        ("a.csv", table()),
        ("a.csv", "\ufeff" + table(";", ("ID", "TEXT"))),
        ("a.csv", table(above=[("Export of notes, March",), ()]) + ",\r\n\r\n"),
        ("a.csv", table(";", ("patient_id", "note"), above=[("Export", "")])),
        ("a.csv", table(header=("text",), rows=[(text,) for text in TEXTS])),
        ("a.csv", re.sub(r"(?m)^(\w+),", r"\1, ", table())),
        ("a.tsv", table("\t")),
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_files_as_people_save_them(tmp_path, name, content, zipped):
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes(gzip.compress(content.encode()) if zipped else content.encode())
    assert read(path) == TEXTS


@given(st.lists(st.text('ab ,;\t"\n|é', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_any_cell_survives_a_table(tmp_path_factory, cells, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(table(separator, rows=list(enumerate(cells))).encode())
    assert read(path) == cells


def test_other_sources(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict({"train": dataset, "test": dataset.select([0])}).save_to_disk(tmp_path / "two")
    (tmp_path / "repo").mkdir()
    pd.DataFrame(ROWS).to_parquet(tmp_path / "repo" / "train.parquet")
    for part in (0, 1):
        (tmp_path / f"part{part}.json").write_text(json.dumps(ROWS[2 * part : 2 * part + 2]))
    paths = [str(tmp_path / name) for name in ("one", "two:train", "repo:train", "repo/train.parquet", "part*.json")]
    for data in [*paths, sorted(tmp_path.glob("part*")), dataset, pd.DataFrame(ROWS), ROWS, TEXTS, iter(TEXTS)]:
        assert read(data) == TEXTS
    with pytest.raises(InputError, match="has the splits train, test"):
        read(tmp_path / "two")
    assert Records(dataset).digest(Cache(False)) != Records(dataset.select([0])).digest(Cache(False))


def test_rows_are_numbered_as_an_editor_shows_them(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    (tmp_path / "a.csv").write_text("Title\n\ntext,id\none,1\n\ntwo,2\n")
    assert [record.row for record in Records(tmp_path / "a.txt")] == [1, 3]
    assert [record.row for record in Records(tmp_path / "a.csv")] == [4, 6]


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"prompt": "q", "completion": "a"}, "completion"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, "completion"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "completion"),
        ({"prompt": "q", "chosen": [USER, ASSISTANT], "rejected": []}, "completion"),
        ({"input": {"messages": [USER]}, "preferred_output": [ASSISTANT]}, "completion"),
        ({"messages": [USER, ASSISTANT], "text": None}, "chat"),
        ({"messages": json.dumps([USER, ASSISTANT])}, "chat"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, ASSISTANT]}, "chat"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, "sharegpt"),
        ({"instruction": "q", "input": "", "output": "a"}, "instruction"),
        ({"instruction": "q", "context": "", "response": "a", "category": "x"}, "instruction"),
    ],
)
def test_row_shapes(row, shape):
    [record] = Records([row])
    assert (record.shape, record.text) == (shape, "q\na")


def test_ambiguous_columns_are_listed_with_the_key_to_set(tmp_path):
    rows = [{"request": "q", "answer": "a"}]
    with pytest.raises(InputError, match=r"`request`, `answer`.*Set `columns` under \[data\]"):
        read(rows)
    assert read(rows, columns="Answer") == ["a"]
    assert read(rows, columns={"prompt": "request", "completion": "answer"}) == ["q\na"]
    with pytest.raises(InputError, match="Did you mean `answer`"):
        read(rows, columns="anser")
    (tmp_path / "bare.tsv").write_text(f"{SENTINEL} was seen, today\tand went home\nnext one here\tand its pair\n")
    with pytest.raises(InputError, match="`column_1`, `column_2`"):
        read(tmp_path / "bare.tsv")
    assert read(tmp_path / "bare.tsv", columns="column_2", ignore=["column_1"]) == ["and went home", "and its pair"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f'{{"text": "a"}}\n{{"text": "{SENTINEL}'.encode(), "a.jsonl row 2 is not valid JSON"),
        ("a.jsonl", f'{{"text": ["{SENTINEL}"]}}'.encode(), "row 1 has a text of type list"),
        ("a.jsonl", f'{{"messages": [{{"content": "{SENTINEL}"}}]}}'.encode(), "no role"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ("a.jsonl", b'{"id": 1}', "row 1 has no column with text, only `id`"),
        ("a.jsonl", b"12\n", "of type int"),
        ("a.jsonl", f'{{"text": "{SENTINEL} é"}}'.encode("cp1252"), "not UTF-8"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.txt", "Пациент жалуется на кашель\n".encode("cp1251"), "not UTF-8"),
        ("a.csv", f'text\nfine\n"{SENTINEL}\n'.encode(), "a quote is left open"),
        ("a.csv", f"text\nfine\n{SENTINEL}, unquoted\n".encode(), "row 3 has more cells"),
        ("a.csv", f"text\n{SENTINEL},, unquoted, twice\nfine\n".encode(), "more cells"),
        ("a.csv", b"text,Text\na,b\n", "two columns named `text`"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "damaged"),
        ("a.parquet", LINES.encode(), "not a Parquet file"),
        ("a.xlsx", b"PK", "not an Excel workbook"),
        ("a.arrow", LINES.encode(), "not an Arrow file"),
        ("a.jsonl.zst", LINES.encode(), "damaged"),
        ("a.jsonl.bz2", LINES.encode(), "damaged"),
        ("a.csv", bytes(range(256)), "not UTF-8"),
        ("a.docx", b"PK", "not a kind of file that we read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause_and_quotes_no_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as caught:
        len(Records(tmp_path / name))
    assert SENTINEL not in str(caught.value)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_text("short\n" + "x" * 500)
    with pytest.raises(InputError, match="row 2 is longer than the limit"):
        read(tmp_path / "a.txt")


def test_a_misspelt_path_is_never_taken_for_a_record_nor_a_record_for_a_path():
    with pytest.raises(InputError, match=r"No file or folder matches trian\.jsonl"):
        Records(["trian.jsonl"])
    with pytest.raises(InputError) as caught:
        Records(f"{SENTINEL} was seen at noon.")
    assert SENTINEL not in str(caught.value)
    assert SENTINEL not in repr(Records([SENTINEL])) + repr(list(Records([SENTINEL])))
