"""The docs' snippets run, with tiny models in place of the ones that they name."""

import re
import shlex
import shutil
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.cli.app import app
from pandora_audit.run.policy import Policy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())]


@pytest.fixture
def project(pytester, world):
    subject = world.leaky_lora
    for source, name in [
        (subject.target, "out/lora"),
        (world.leaky.target, "out/full"),
        (world.base, "distilbert/distilgpt2"),
    ]:
        shutil.copytree(source, name)
    shutil.copy(subject.members, "train.jsonl")
    shutil.copy(subject.holdout, "validation.jsonl")
    Path("pandora-audit.toml").write_text(next(block for block in blocks("toml") if "[targets]" in block))
    return pytester


def test_policies_are_valid():
    assert [Policy.parse(tomllib.loads(block), "docs") for block in blocks("toml")]


def test_python_runs(project, world, monkeypatch, capsys):
    monkeypatch.setattr("pandora_audit.attacks.registry.ATTACKS", dict(ATTACKS))
    monkeypatch.setattr(
        "pandora_audit.training.watch_training", watch := mock.create_autospec(lambda trainer, *, canaries: None)
    )
    for block in blocks("python"):
        if "def test_" in block:
            project.makepyfile(test_snippet=block)
            outcomes = project.runpytest("--privacy-audit").parseoutcomes()
            assert outcomes["failed"] >= 4
            assert "errors" not in outcomes
            capsys.readouterr()
        else:
            exec(
                block.replace("records=50", "records=12, prefix_tokens=4, generations=3"),
                {"audit": world.leaky.audit(target=world.safe.target), "trainer": mock.Mock()},
            )
    assert watch.called


def test_commands_run(project):
    lines = [line for block in blocks("console") for line in block.replace("\\\n", " ").splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith(("$ pytest", "$ pandora-audit"))
    ]
    for program, *arguments in commands:
        if arguments[0] == "init":
            arguments.append("--out=another.toml")
        if program == "pytest":
            project.runpytest(*arguments).stdout.fnmatch_lines(["Privacy verdict: FAIL"])
        else:
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (result.exit_code in (0, 1), "ERROR" in result.output) == (True, False), result.output
    assert len(commands) >= 5


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+)[#)]", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_help_warns_against_a_space_after_a_flag(pytester):
    pytester.runpytest("--help").stdout.fnmatch_lines(["*write --option=value*"])


def test_versions_of_transformers_that_score_wrongly_are_excluded():
    [needed] = [Requirement(line) for line in metadata.requires("pandora-audit") if line.startswith("transformers")]
    assert list(needed.specifier.filter(["5.8.1", "5.17", "5.27"])) == ["5.27"]
