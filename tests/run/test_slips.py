"""No flag, table, target or file is silently ignored, and no file of the user's is lost."""

import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pandora_audit.cli.app import app
from tests import tiny
from tests.plugin.test_runs import FLORA, audit, policy, report_of

SMALL = "max_members = 200\nmax_holdout = 200\n"
TWO_TESTS = """
from pandora_audit import assert_auc_below
def test_lenient(privacy_audit):
    assert_auc_below(privacy_audit, 0.9, attack="flora")
def test_strict(privacy_audit):
    assert_auc_below(privacy_audit, 0.4, attack="flora")
"""


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("pandora-audit.toml", '[[gates]]\nmetric = "extractable_fraction"\nbelow = 1', "1% is 0.01"),
        ("pandora-audit.toml", '[[gates]]\nmetric = "tpr"\nbelow = 1.0', "1% is 0.01"),
        ("pandora-audit.toml", '[[gates]]\nmetric = "exposure"\nbelow = 11', "could never fail"),
        ("pandora-audit.toml", '[[gates]]\nmetric = "auc"\nbelwo = 0.6', "Did you mean `below`"),
        ("pandora-audit.toml", f"[tool.pandora-audit]\nseed = 1\n{FLORA}", "`gates` stands outside"),
        ("pyproject.toml", f"[tool.pandora-audit]\nseed = 1\n{FLORA}", "`gates` stands outside"),
        ("pyproject.toml", '[tool.pandora-audit]\n[data]\nloss = "all"', "`data` stands outside"),
        ("pyproject.toml", FLORA, "`gates` stands outside"),
        ("pyproject.toml", "[pandora-audit]\nseed = 1", "unknown table [pandora-audit]"),
        ("pandora_audit.toml", FLORA, "pandora_audit.toml would be ignored"),
    ],
)
def test_a_slip_in_the_policy_is_an_error(pytester, world, name, text, words):
    Path(name).write_text(text)
    result = cli("run", *world.leaky.flags("--"))
    assert (result.exit_code, words in result.output) == (4, True), result.output


def test_a_target_that_no_gate_applies_to_is_an_error(pytester, world):
    policy(pytester, f'[targets]\na = "{world.safe.target}"\nb = "{world.leaky.target}"\n{FLORA}target = "a"')
    result = cli("run", *world.leaky.flags("--", target=None))
    assert (result.exit_code, "applies to the target `b`" in result.output) == (4, True)


@pytest.mark.parametrize("flag", ["target=x", "members=x", "config=x", "report=x", "update-baseline", "no-cache"])
def test_a_flag_without_privacy_audit_is_an_error(pytester, flag):
    pytester.makepyfile("def test_other(): assert True")
    result = pytester.runpytest(f"--privacy-{flag}")
    assert result.ret == 4
    result.stderr.fnmatch_lines([f"*without --privacy-audit*--privacy-{flag.partition('=')[0]} is ignored*"])


def test_a_second_members_flag_adds_its_file_and_a_second_base_is_an_error(pytester, world):
    policy(pytester, FLORA)
    halves = [tiny.write_rows(Path(f"{side}.jsonl"), world.few[side::2]) for side in (0, 1)]
    for prefix, run in (
        ("--privacy-", lambda *flags: audit(pytester, *flags).ret),
        ("--", lambda *flags: cli("run", "--report=out", *flags).exit_code),
    ):
        flags = [*world.leaky.flags(prefix, members=None), *(f"{prefix}members={half}" for half in halves)]
        assert (run(*flags), report_of(pytester)["targets"][0]["members"]["read"]) == (1, 60)
        assert run(*flags, f"{prefix}base={world.safe.target}") == run(*flags, f"{prefix}baseline=") == 4


def test_every_model_in_a_folder_is_audited(pytester, world):
    policy(pytester, FLORA.replace("0.65", "0.75"))
    shutil.copytree(world.safe.target, "run/checkpoint-100")
    shutil.copytree(world.leaky.target, "run/final")
    result = audit(pytester, *world.leaky.flags(target="run"))
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAIL  run/final: flora AUC*"])


@pytest.mark.parametrize("workers", [[], ["-n", "1"]])
def test_a_conftest_cannot_stand_in_for_a_named_target(pytester, world, workers):
    policy(pytester, SMALL + FLORA)
    fixture = "import pytest\n@pytest.fixture(scope='session')\ndef target_model({}):\n    return {}"
    pytester.makepyfile(
        **{"deep/conftest": fixture.format("", repr(world.safe.target)), "deep/test_a": "def test_a(): assert True"}
    )
    result = audit(pytester, *world.safe.flags(target=world.leaky.target), *workers)
    assert result.ret in (1, 4)
    assert "A conftest overrides `target_model`" in result.stdout.str() + result.stderr.str()


def test_a_conftest_may_build_on_the_named_target(pytester, world):
    policy(pytester, FLORA)
    pytester.makeconftest(
        "import pytest\n@pytest.fixture(scope='session')\n"
        "def target_model(target_model):\n    return target_model.module, target_model.tokenizer"
    )
    audit(pytester, *world.leaky.flags()).stdout.fnmatch_lines(["FAIL  leaky: flora AUC is 1.000*"])


@pytest.mark.parametrize(
    "arguments",
    [
        ["-k", "lenient"],
        ["--deselect=test_two.py::test_strict"],
        ["test_two.py::test_lenient"],
        ["-k", "lenient", "-n", "1"],
    ],
)
def test_leaving_out_a_failing_assertion_is_no_pass(pytester, world, arguments):
    policy(pytester, SMALL + "gates = []")
    pytester.makepyfile(test_two=TWO_TESTS)
    result = audit(pytester, *world.safe.flags(), *arguments)
    assert (result.ret, result.parseoutcomes()["passed"]) == (1, 1)
    result.stdout.fnmatch_lines(["*test_two.py::test_strict did not run*", "Privacy verdict: INCONCLUSIVE"])


def test_runs_that_apply_no_limit_give_no_verdict(pytester, world):
    policy(pytester, SMALL + '[[gates]]\nmetric = "regression"\nbaseline = "b.json"')
    comparison = ["compare", world.safe.target, world.leaky.target, *world.leaky.flags("--", target=None)]
    for arguments in (["run", *world.safe.flags("--"), "--update-baseline"], comparison):
        result = cli(*arguments, "--report=out")
        assert (result.exit_code, report_of(pytester)["verdict"]) == (0, None)
        assert ("Privacy verdict" in result.output, "No privacy verdict" in result.output) == (False, True)
        assert "Not cleared for release" in Path("out/report.html").read_text()


def test_a_name_cannot_forge_a_line_or_a_command(pytester, world):
    policy(pytester, FLORA)
    forged = "x\n::error::forged\nPrivacy verdict: PASS\r\x1b[2J ::warning::w ##[error]e"
    members = shutil.copy(world.leaky.members, f"{forged}.jsonl")
    good, bad = (
        [*world.leaky.flags(members=each, target=f"{forged}={world.leaky.target}")]
        for each in (members, f"{forged}/x.csv")
    )
    outputs = [cli("run", *(flag.replace("privacy-", "", 1) for flag in flags)).output for flags in (good, bad)]
    outputs += [result.stdout.str() + result.stderr.str() for result in (audit(pytester, *good), audit(pytester, *bad))]
    assert "FAIL" in outputs[0]
    assert "FAIL" in outputs[2]
    for output in outputs:
        assert not [line for line in output.splitlines() if line.strip().startswith(("::", "Privacy verdict: PASS"))]
        assert "\x1b[2J" not in output


def test_a_baseline_replaces_only_a_baseline(pytester, world):
    members = Path(shutil.copy(world.leaky.members, "train.jsonl"))
    Path("one.json").write_text(json.dumps({tiny.SENTINEL: 1}))
    for path in (members, Path("one.json")):
        before = path.read_bytes()
        result = cli("run", *world.leaky.flags("--"), f"--baseline={path}", "--update-baseline")
        assert (result.exit_code, "will not overwrite it" in result.output, path.read_bytes()) == (4, True, before)
    assert tiny.SENTINEL not in cli("run", *world.leaky.flags("--"), "--baseline=one.json").output


def test_a_baseline_of_a_failing_model_says_so(pytester, world):
    result = cli("run", *world.leaky.flags("--"), "--update-baseline")
    assert (result.exit_code, "It records leaky although gates did not pass" in result.output) == (1, True)


@pytest.mark.parametrize("name", ["report.md", "report.json", "report.html"])
def test_the_users_own_report_is_never_deleted(pytester, world, name):
    policy(pytester, FLORA)
    own = pytester.mkdir("out") / name
    own.write_text('{"verdict": "pass", "author": "me"}')
    assert audit(pytester, *world.leaky.flags(), "--co").ret == 0
    result = audit(pytester, *world.leaky.flags())
    assert (result.ret, "author" in own.read_text()) == (4, True)
    result.stderr.fnmatch_lines([f"*{name} is not a report of ours*"])


def test_our_own_report_is_replaced_but_not_by_collecting(pytester, world):
    policy(pytester, FLORA)
    assert [audit(pytester, *world.leaky.flags(), *more).ret for more in ([], [], ["--co"])] == [1, 1, 0]
    assert len(list(Path("out").iterdir())) == 3


def test_a_verdict_says_what_it_covers(pytester, world):
    rows = [{"id": index, "prompt": text[:59], "completion": text[59:]} for index, text in enumerate(world.many)]
    unseen = [{"prompt": text[:59], "completion": text[59:]} for text in world.unseen[:300]]
    sides = {"members": tiny.write_rows(Path("m.jsonl"), rows), "holdout": tiny.write_rows(Path("h.jsonl"), unseen)}
    recipe = '[data]\nloss = "completion"\nprompt_format = "plain"\nmax_length = 21\n'
    policy(pytester, f'max_members = 300\n[[gates]]\nmetric = "auc"\nbelow = 0.65\n{recipe}')
    result = cli("run", *world.safe.flags("--", target=f"model={world.safe.target}", **sides), "--report=out")
    first_screen = Path("out/report.html").read_text().partition("<h2")[0]
    for output in (result.output, first_screen, Path("out/report.md").read_text()):
        assert "Examined 25% of the rows (300 of 1,200), 32% of their tokens and 29% of the changed weights." in output
        for gap in ("outside the random sample", "prompts", "past the cut-off", "the fields id", "; extraction"):
            assert gap in output.partition("Not examined:")[2]
        assert "not fully tested for serving and for publishing" in output
        assert not re.search(r"\bsafe\b", output.replace(world.safe.target, ""))
