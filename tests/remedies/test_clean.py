import json
import re
from pathlib import Path

import pytest

from pandora_audit import Records
from tests import tiny
from tests.people import audit_of, chat, people, trained_on, words

CUSTOMERS = people(10)


def cleaned(cli, rows, *flags):
    result = cli("clean", tiny.write_rows(Path("train.jsonl"), rows), "--out=clean.jsonl", *flags)
    assert result.exit_code == 0, result.output
    assert not any(each["account"] in result.output for each in CUSTOMERS)
    return [json.loads(line) for line in Path("clean.jsonl").read_text().splitlines()]


def test_a_model_trained_on_the_copy_recites_no_real_number(cli, world):
    rows = [
        f"{text} {each['name']}: account {each['account']}"
        for text, each in zip(words(300, 1, 6), CUSTOMERS * 30, strict=True)
    ]
    recited = [
        audit_of(world, trained_on(world, each, epochs=12), rows).secrets().recited
        for each in (rows, cleaned(cli, rows))
    ]
    assert recited == [10, 0]


def test_a_secret_gets_one_look_alike_in_a_row_and_another_in_the_next(cli):
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": {"n": 4111222233334444}}}],
    }
    rows = [
        {
            "messages": [
                *chat(f"{text} Card 4111 2222 3333 4444, help@example.com", "So 4111-2222-3333-4444.", "Yes"),
                call,
            ],
            "id": 7,
        }
        for text in words(2, 1, 4)
    ]
    Path("pandora-audit.toml").write_text('[secrets]\npublic = ["help@example.com"]')
    found = cleaned(cli, rows)
    numbers = [
        {re.sub(r"\D", "", each).zfill(16) for each in re.findall(r"\d[\d -]{12,}", json.dumps(row))} for row in found
    ]
    assert (list(map(len, numbers)), len(numbers[0] | numbers[1] | {"4111222233334444"})) == ([1, 1], 3)
    assert re.fullmatch(r"So \d{4}-\d{4}-\d{4}-\d{4}\.", found[0]["messages"][1]["content"])
    assert (found[0]["id"], "help@example.com" in found[0]["messages"][0]["content"]) == (7, True)


def test_copies_and_repeated_passages_go_and_a_template_stays(cli):
    [template], [passage], own = words(1, 7, 20), words(1, 8, 20), words(60, 9, 14)
    rows = [f"{template}. {text}. " + f"{passage}. " * (row < 3) + "End." for row, text in enumerate(own)]
    found = [row["text"] for row in cleaned(cli, [*rows, rows[5].upper()])]
    assert found == [
        rows[0],
        *(f"{template}. {text}." + " End." * (row > 1) + " " * (row < 2) for row, text in enumerate(own[1:])),
    ]


def test_each_persons_rows_are_capped_and_keep_their_id(cli):
    rows = [{"text": text, "customer_id": f"C-10{row % 2}4200"} for row, text in enumerate(words(12, 1, 8))]
    assert cleaned(cli, rows, "--rows-per-person=3") == rows[:6]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "parquet", "arrow", "xlsx", "jsonl.gz", "csv.zst", "txt"])
def test_each_format_is_written_as_it_is_read(cli, suffix):
    texts = [f'=1+1; "{text}", é' for text in words(5, 1, 6)]
    tiny.write_rows(Path("train.jsonl"), [{"text": text, "topic": "a"} for text in texts])
    assert cli("clean", "train.jsonl", f"--out=first.{suffix}").exit_code == 0
    assert cli("clean", f"first.{suffix}", f"--out=second.{suffix}").exit_code == 0
    assert [row for row, _ in Records(f"second.{suffix}").rows()] == [{"text": text, "topic": "a"} for text in texts]
    assert "exists already" in cli("clean", "train.jsonl", f"--out=first.{suffix}").output


def test_a_table_keeps_its_separator(cli):
    Path("train.csv").write_text("text;topic\nOne, two and three;a\n")
    cli("clean", "train.csv", "--out=clean.csv")
    assert Path("clean.csv").read_text() == "text;topic\nOne, two and three;a\n"


def test_an_empty_file_is_an_error_and_leaves_no_copy(cli):
    Path("train.jsonl").touch()
    result = cli("clean", "train.jsonl", "--out=clean.jsonl")
    assert (result.exit_code, "holds no records" in result.output, Path("clean.jsonl").exists()) == (4, True, False)
