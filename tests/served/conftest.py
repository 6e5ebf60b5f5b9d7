import pytest
from typer.testing import CliRunner

from pandora_audit.cli.app import app
from pandora_audit.models.served import client
from tests import tiny
from tests.people import chat, people, trained_on, words


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.002)


@pytest.fixture(scope="session")
def reciter(world):
    """A model, the chats that it recites with an account number in each reply, and chats that it never saw."""

    def rows(seed):
        parts = zip(people(16, seed), words(16, seed, 5), words(16, seed + 1, 12), strict=True)
        return [{"messages": chat(asked, f"{said} account {each['account']}")} for each, asked, said in parts]

    return trained_on(world, rows(1), epochs=150), rows(1), rows(3)


@pytest.fixture
def run(tmp_path, monkeypatch, world, reciter):
    """Runs the command line on the reciter's rows, with a URL as the target and more lines of policy."""
    monkeypatch.chdir(tmp_path)
    sides = [tiny.write_rows(tmp_path / f"{side}.jsonl", rows) for side, rows in zip("ab", reciter[1:], strict=True)]

    def invoke(url, policy="", base=world.base):
        head = f'target = "{url}"\nbase = "{base}"\nmembers = "{sides[0]}"\nholdout = "{sides[1]}"\n'
        (tmp_path / "pandora-audit.toml").write_text(head + policy)
        return CliRunner().invoke(app, ["run", "--report=out"], catch_exceptions=False)

    return invoke
