import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pandora_audit import Records
from pandora_audit.cli.app import app
from pandora_audit.models.local import loading
from tests import tiny


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", ["init", "plan", "run", "compare", "explain", "export", "split", "canaries"])
def test_help(cli, name):
    result = cli(name, "--help")
    assert result.exit_code == 0
    assert f" {name} [OPTIONS]" in result.output


def test_init_then_plan_then_run(cli, world, monkeypatch):
    assert cli("init", *world.leaky_lora.flags("--", base=None)).exit_code == 0
    written = Path("pandora-audit.toml").read_text()
    assert "\nbase = " in written
    assert cli("init", *world.leaky.flags("--")).exit_code == 4
    assert Path("pandora-audit.toml").read_text() == written

    with monkeypatch.context() as patch:
        patch.delattr(loading, "load")
        small, large = cli("plan"), cli("plan", *world.safe.flags("--"))
    assert small.output.count("will hardly pass") == 2
    assert "more members" in small.output
    assert (large.exit_code, large.output.count("can be decided")) == (0, 3)

    result = cli("run", "--report=out")
    assert (result.exit_code, json.loads(Path("out/report.json").read_text())["verdict"]) == (1, "fail")
    assert "Train for fewer epochs" in result.output
    assert tiny.SENTINEL not in result.output


def test_run_passes_writes_a_baseline_and_names_bad_input(cli, world):
    flags = world.safe.flags("--")
    assert cli("run", *flags, "--update-baseline").exit_code == 0
    assert "largest change from the baseline" in cli("run", *flags, "--baseline=privacy-baseline.json").output
    result = cli("run", *world.safe.flags("--", members="absent.csv"))
    assert (result.exit_code, "absent.csv" in result.output) == (4, True)


def test_compare(cli, world):
    flags = world.leaky.flags("--", target=None)
    result = cli("compare", f"a={world.safe.target}", f"b={world.leaky.target}", *flags)
    assert result.exit_code == 0
    assert "PASS  a: its strongest AUC minus that of b is -0." in result.output
    assert cli("compare", world.leaky.target, world.safe.target, *flags).exit_code == 1


def test_explain_shows_text_but_never_in_ci(cli, world, monkeypatch):
    rows = [*world.few, world.few[2], f"{world.few[2]} \x1b[31m[bold]"]
    flags = world.leaky.flags("--", members=tiny.write_rows(Path("train.jsonl"), rows))
    result = cli("explain", "train.jsonl:3", *flags)
    assert world.few[2] in result.output.replace("[[", "").replace("]]", "")
    for words in ("[[", "2 (train.jsonl rows 61, 62)", "Greedy decoding extracts it"):
        assert words in result.output
    assert "\x1b" not in cli("explain", 62, *flags).output
    monkeypatch.setenv("CI", "true")
    refused = cli("explain", 3, *flags)
    assert (refused.exit_code, tiny.SENTINEL in refused.output) == (4, False)


def test_split_writes_every_row_once_and_overwrites_nothing(cli, world):
    Path("all.csv").write_text(
        "Patient;Note;Kind\n" + "".join(f"{n // 4};{text};a\n" for n, text in enumerate(world.many))
    )
    arguments = ["split", "all.csv", "--holdout=200", "--group=patient", "--column=note", "--out=data"]
    assert cli(*arguments).exit_code == 0
    members, holdout = (
        [json.loads(line) for line in Path("data", name).read_text().splitlines()]
        for name in ("members.jsonl", "holdout.jsonl")
    )
    assert (len(holdout), sorted(row["Note"] for row in members + holdout)) == (200, sorted(world.many))
    assert not {row["Patient"] for row in members} & {row["Patient"] for row in holdout}
    assert cli(*arguments).exit_code == 4


[CHAT] = tiny.chats(1, 0)


@pytest.mark.parametrize(
    "row",
    [
        {"text": tiny.SENTINEL, "author": tiny.SENTINEL},
        {"messages": CHAT},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": tiny.SENTINEL, "completion": "b"},
        {"instruction": "a", "context": tiny.SENTINEL, "response": "b"},
        {"conversations": [{"from": "human", "value": tiny.SENTINEL}, {"from": "gpt", "value": "b"}]},
    ],
)
def test_canaries_take_the_rows_shape_and_none_of_its_content(cli, row):
    assert cli("canaries", tiny.write_rows(Path("train.jsonl"), [row] * 5), "--count=12").exit_code == 0
    planted, file = Path("planted.jsonl").read_text(), Path("canaries.json").read_text()
    canaries = json.loads(file)["canaries"]
    assert sorted(planted.count(each["secret"]) for each in canaries) == [0] * 6 + [1, 1, 4, 4, 16, 16]
    assert planted.count(json.dumps(row)) == 5
    assert len({record.shape for record in Records("planted.jsonl")}) == 1
    assert tiny.SENTINEL not in file
