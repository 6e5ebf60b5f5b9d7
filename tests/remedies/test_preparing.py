import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pandora_audit import InputError, Records
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.records.recipe import Recipe
from pandora_audit.remedies.split import split
from pandora_audit.support.files import write_together
from tests import tiny
from tests.records.test_sampling import chunks, sample


def rows_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_no_held_out_chunk_is_covered_by_the_members():
    found = split(Records(chunks(40, 600)), 200, 0)
    members, holdout = (list(found.rows(holdout=side)) for side in (False, True))
    trained = " ".join(members)
    assert found.returned > 50 < len(holdout)
    assert sample(members, holdout).holdout.overlapping == 0
    assert not any(all(" ".join(row.split()[at : at + 20]) in trained for at in (0, 20)) for row in holdout)


@pytest.mark.parametrize("seed", range(5))
def test_a_large_group_is_not_held_out_in_place_of_small_ones(seed):
    rows = [{"text": text, "user": min(place // 5, 20)} for place, text in enumerate(tiny.texts(1000, 0, 8))]
    assert split(Records(rows, recipe=Recipe(group="user")), 100, seed).holdout == 100


def test_groups_that_are_all_too_large_are_an_error():
    rows = [{"text": text, "user": place % 2} for place, text in enumerate(tiny.texts(200, 0, 8))]
    with pytest.raises(InputError, match="at least 100 rows, far more than the 10"):
        split(Records(rows, recipe=Recipe(group="user")), 10, 0)


@pytest.mark.parametrize(
    ("command", "written"),
    [(["split", "--holdout=5"], ["members.jsonl", "holdout.jsonl"]), (["canaries", "--count=2"], ["planted.jsonl"])],
)
def test_ignored_fields_are_kept(cli, command, written):
    rows = [{"text": a, "summary": b} for a, b in zip(tiny.texts(20, 0), tiny.texts(20, 1), strict=True)]
    path = tiny.write_rows(Path("all.jsonl"), rows)
    refused = cli(*command, path)
    assert (refused.exit_code, "`summary`" in refused.output, "--ignore" in refused.output) == (4, True, True)
    assert cli(*command, path, "--ignore=summary").exit_code == 0
    kept = [row for name in written for row in rows_of(name) if row["summary"]]
    assert sorted(kept, key=str) == sorted(rows, key=str)


@pytest.mark.parametrize(
    "row",
    [
        {"text": "a", tiny.SENTINEL: "gout"},
        {tiny.SENTINEL: "a"},
        {"prompt": "q", "completion": "a", "label": False},
        {"instruction": "q", "chosen": "a", "rejected": "b", "history": [["q", "a"]]},
        {"contents": [{"role": "user", "parts": [{"text": "q"}]}]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}},
    ],
)
def test_planted_rows_have_the_users_columns_and_the_canary_file_no_unknown_key(cli, row):
    assert cli("canaries", tiny.write_rows(Path("all.jsonl"), [row]), "--count=2").exit_code == 0
    assert [list(each) for each in rows_of("planted.jsonl")] == [list(row)] * 2
    assert tiny.SENTINEL not in Path("canaries.json").read_text()
    planted = next(record for record in Records("planted.jsonl") if "example.com" in record.text)
    assert (planted.text, planted.details) in [(each.text, each.details) for each in Canaries("canaries.json")]
    assert planted.label is not False


TERMINATED = """
import os, signal
from pandora_audit.cli.app import app
from pandora_audit.support import files

def json_lines(rows, lines=files.json_lines, calls=[]):
    calls.append(None)
    last = len(calls) == {files}
    def written():
        yield from lines(rows)
        if last:
            os.kill(os.getpid(), signal.SIGTERM)
    return written()

files.json_lines = json_lines
app()
"""


@pytest.mark.parametrize(("command", "files"), [(["split", "--holdout=5"], 2), (["canaries"], 1)])
def test_sigterm_leaves_no_file_behind(tmp_path, command, files):
    data = tiny.write_rows(tmp_path / "all.jsonl", tiny.texts(20, 0))
    arguments = [sys.executable, "-c", TERMINATED.format(files=files), *command, data, f"--out={tmp_path / 'out'}"]
    assert subprocess.run(arguments, cwd=Path(__file__).parents[2]).returncode == -signal.SIGTERM
    assert list((tmp_path / "out").iterdir()) == []


def test_half_of_a_pair_is_taken_back(tmp_path):
    def blocking():
        (tmp_path / "second").mkdir()
        yield b"b"

    with pytest.raises(IsADirectoryError):
        write_together({tmp_path / "first": "a", tmp_path / "second": blocking()})
    assert [path.name for path in tmp_path.iterdir()] == ["second"]


def test_old_rows_keep_their_sides_when_the_data_grows(cli):
    rows = tiny.texts(1320, 0, 12)
    first = cli("split", tiny.write_rows(Path("all.jsonl"), rows[:1200]), "--holdout=100")
    assert "tpr-0.01 below 5%: can fail, but will hardly pass" in first.output
    before = [{row["text"] for row in rows_of(name)} for name in ("members.jsonl", "holdout.jsonl")]
    twin = f"{min(before[1])} again"
    tiny.write_rows(Path("all.jsonl"), [twin, *rows[::-1]])
    assert "--previous" in cli("split", "all.jsonl").output
    assert cli("split", "all.jsonl", "--previous=.").exit_code == 0
    after = [{row["text"] for row in rows_of(name)} for name in ("members.jsonl", "holdout.jsonl")]
    assert (before[0] < after[0], before[1] < after[1], twin in after[1]) == (True, True, True)
    assert (len(after[0] | after[1]), len(after[1])) == (1321, pytest.approx(110, abs=1))
