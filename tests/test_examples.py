import json
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from examples import tuned_reference
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.cli.app import app
from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


def stage(example, subject, **models):
    shutil.copytree(EXAMPLES / example, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(subject.members, "train.jsonl")
    shutil.copy(subject.holdout, "validation.jsonl")
    for name, folder in (models or {"lora": subject.target}).items():
        shutil.copytree(folder, f"out/{name}")


def test_the_quick_start_under_the_workflows_command(pytester, world):
    stage("quick_start", world.leaky_lora)
    steps = yaml.safe_load((EXAMPLES / "github-workflow.yml").read_text())["jobs"]["audit"]["steps"]
    [command] = [step["run"] for step in steps if step.get("run", "").startswith("pytest")]
    pytester.runpytest(*shlex.split(command)[1:]).assert_outcomes(failed=6, passed=1)
    assert Path(steps[-1]["with"]["path"], "report.html").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    assert subprocess.run(["actionlint", EXAMPLES / "github-workflow.yml"], check=False).returncode == 0


def test_a_custom_attack(pytester, world, request):
    request.addfinalizer(lambda: ATTACKS.pop("big_gains"))
    stage("custom_attack", world.leaky_lora)
    pytester.runpytest("--privacy-audit").stdout.fnmatch_lines(["FAIL  lora: big_gains AUC is *"])


def test_lora_against_full_with_a_baseline(pytester, world):
    stage("lora_against_full", world.leaky, full=world.leaky.target, lora=world.light_lora.target)
    shutil.copytree(world.base, "base")
    pytester.runpytest("--privacy-audit", "--privacy-update-baseline")
    result = pytester.runpytest("--privacy-audit", "--privacy-report=report")
    verdicts = {
        (gate["target"], gate["metric"]): gate for gate in json.loads(Path("report/report.json").read_text())["gates"]
    }
    assert verdicts["lora", "leaks_less"]["verdict"] == "pass"
    assert verdicts["lora", "regression"]["value"] == verdicts["full", "regression"]["value"] == 0
    assert result.ret == 1  # 60 records cannot certify the absolute limit


def test_gating_a_trl_chat_fine_tune(pytester, world):
    shutil.copytree(EXAMPLES / "trl_chat", ".", dirs_exist_ok=True)
    tiny.write_rows(Path("chats.jsonl"), [{"messages": chat} for chat in tiny.chats(80, 0)])
    for command in ("split chats.jsonl --out data --holdout 40", "canaries data/members.jsonl --out data --count 12"):
        assert CliRunner().invoke(app, command).exit_code == 0
    runpy.run_path("train.py")["main"](world.base)
    result = pytester.runpytest("--privacy-audit", "--privacy-report=report")
    report = json.loads(Path("report/report.json").read_text())
    assert (result.ret, report["problems"], report["targets"][0]["recipe"]["inferred"]) == (1, [], [])
    assert report["targets"][0]["exposure"]["planting"]["ok"]


@pytest.mark.parametrize("kind", ["--tuned-on", "--distilled-from"])
def test_a_trained_reference(world, leaky_audit, tmp_path, kind):
    source = (
        tiny.write_rows(tmp_path / "other.jsonl", tiny.texts(200, 9)) if kind == "--tuned-on" else world.leaky.target
    )
    tuned_reference.main([world.base, str(tmp_path / "reference"), kind, source, "--samples=64", "--tokens=20"])
    result = leaky_audit.membership("ez_mia", reference=tmp_path / "reference")
    assert result.auc.value > 0.9
    assert result.holdout_scores.tolist() != leaky_audit.membership("ez_mia").holdout_scores.tolist()


@pytest.mark.hub
def test_the_demo_exits_0_and_explains_its_verdicts(tmp_path):
    command = [sys.executable, "-m", "examples.demo", f"--out={tmp_path}", "--records=24"]
    result = subprocess.run(command, cwd=EXAMPLES.parent, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    for words in ("\nlora: ", "$ pandora-audit distil", "\nstudent: ", "Holdout loss: ", "To audit your own model"):
        assert words in result.stdout
