"""A new attack, gate, row shape or kind of model needs its own code and one registration, as the docs say."""

from pathlib import Path

from typer.testing import CliRunner

from pandora_audit import Audit, Records, attack
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.audit.results import Request
from pandora_audit.cli.app import app
from pandora_audit.gates import registry as gates
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate
from pandora_audit.models import registry as models
from pandora_audit.records import layouts
from pandora_audit.stats.estimate import Estimate
from tests.models.ngram import Ngram


def test_an_attack(world, request):
    request.addfinalizer(lambda: ATTACKS.pop("first_token"))
    attack("first_token", in_strongest=True)(lambda target: target.logp[0])
    assert "first_token" in world.leaky.audit(access="logprobs").membership().attacks


def test_a_gate(pytester, world, monkeypatch):
    class LossGap(Gate):
        metric, unit = "loss_gap", wording.CHANGE
        below: float
        limit = property(lambda self: self.below)
        request = property(lambda self: Request())

        def read(self, results, other):
            gap = results.records.holdout.loss - results.records.members.loss
            return Figure(Estimate(gap, gap, gap), "the gap in loss")

    monkeypatch.setitem(gates.KINDS, "loss_gap", LossGap)
    Path("pandora-audit.toml").write_text('[[gates]]\nmetric = "loss_gap"\nbelow = 0.5')
    result = CliRunner().invoke(app, ["run", *world.leaky.flags("--"), "--report=out"])
    assert (result.exit_code, "FAIL  leaky: the gap in loss is +" in result.output) == (1, True)


def test_a_row_shape(monkeypatch):
    def read_lines(values, context):
        return "text", {"text": "\n".join(values["lines"])}

    monkeypatch.setitem(layouts.SHAPES, ("lines",), (read_lines, ()))
    assert [record.text for record in Records([{"id": 1, "lines": ["one", "two"]}])] == ["one\ntwo"]


def test_a_kind_of_model(world, monkeypatch):
    def open_ngram(source, workspace, **_):
        return Ngram(world.few, order=source) if isinstance(source, int) else None

    monkeypatch.setattr(models, "KINDS", (*models.KINDS, open_ngram))
    assert Audit(12, 1, world.few, world.unseen_few, cache=False).membership("flora").auc.value == 1
