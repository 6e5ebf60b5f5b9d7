"""The engine asks a model only for what the protocols promise."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pandora_audit import GateError, Model, assert_auc_below
from pandora_audit.models import interface
from tests import tiny
from tests.models.ngram import Ngram

ROOT = Path(__file__).parents[2]
PROGRAM = """
import json, sys
import pandora_audit
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.run.loop import run_gate
from tests.models.ngram import Ngram

members, holdout, other = json.load(sys.stdin)
models = Ngram(other + members, order=int(sys.argv[1])), Ngram(other[:20], order=1)
audit = pandora_audit.Audit(*models, members, holdout, access="logprobs", cache=False)
print(*[run_gate(gate, audit).verdict for gate in DEFAULT_GATES], "torch" in sys.modules)
"""


@pytest.mark.parametrize(("order", "verdicts"), [(12, ["fail"] * 3), (1, ["inconclusive", "inconclusive", "pass"])])
def test_the_default_gates_run_on_a_model_that_only_scores_and_imports_no_torch(order, verdicts):
    """No student can be fitted on such a base, so membership can fail but cannot pass."""
    data = json.dumps(
        [tiny.texts(count, seed, 20) for seed, count in enumerate((1000, 1000, 3000 if order == 1 else 20))]
    )
    command = [sys.executable, "-c", PROGRAM, str(order)]
    result = subprocess.run(command, input=data, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout.split() == [*verdicts, "pass", "False"], result.stderr


def test_an_attack_that_needs_more_than_the_model_shows_blocks_the_pass(world):
    audit = world.safe.audit(
        target=Ngram(world.many, order=1), base=Ngram(world.few, order=1), max_members=200, max_holdout=200
    )
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*does not show its logits.*does not show its weights"):
        assert_auc_below(audit, 0.9)


def test_a_local_model_can_do_all_that_an_attack_may_need(world):
    protocols = [
        getattr(interface, name) for name in ("Scoring", "Generating", "ShowingLogits", "ShowingWeights", "Tunable")
    ]
    assert [isinstance(Model(world.base), each) for each in protocols] == [True] * 5


def test_fast_kernels_can_be_turned_off(world, monkeypatch):
    names = ("flora", "update_trace", "logreg", "model_stealing")
    fast = world.leaky.audit()
    expected = [fast.membership(name).auc.value for name in names]
    for name in ("kernels.product", "local.network.accelerated"):
        monkeypatch.delattr(f"pandora_audit.models.{name}")
    slow = world.leaky.audit(model={"fast_kernels": False})
    assert [slow.membership(name).auc.value for name in names] == pytest.approx(expected, abs=0.01)
