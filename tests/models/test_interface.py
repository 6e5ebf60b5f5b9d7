"""The engine asks a model only for what the protocols promise."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize(("order", "verdict"), [(12, "fail"), (1, "pass")])
def test_the_default_gates_run_on_a_model_that_only_scores_and_imports_no_torch(order, verdict):
    data = json.dumps(
        [tiny.texts(count, seed, 20) for seed, count in enumerate((1000, 1000, 3000 if order == 1 else 20))]
    )
    command = [sys.executable, "-c", PROGRAM, str(order)]
    result = subprocess.run(command, input=data, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout.split() == [verdict] * 3 + ["pass", "False"], result.stderr


def test_an_attack_that_needs_more_than_the_model_shows_blocks_the_pass(world):
    audit = world.safe.audit(
        target=Ngram(world.many, order=1), base=Ngram(world.few, order=1), max_members=200, max_holdout=200
    )
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*does not show its logits.*does not show its weights"):
        assert_auc_below(audit, 0.9)


def test_a_local_model_has_every_protocol(world):
    protocols = [each for each in vars(interface).values() if getattr(each, "_is_runtime_protocol", False)]
    assert [isinstance(Model(world.base), each) for each in protocols] == [True] * 5


def test_a_tuned_copy_comes_close_to_the_wanted_log_probabilities_and_the_original_stays(world):
    base, teacher = Model(world.base), Model(world.safe.target)
    sequences = [np.array(ids) for ids in tiny.encode(world.unseen[:200])]

    def log_probs(model):
        return [stats.logp for _, stats in sorted(model.score(sequences))]

    before, wanted, state = log_probs(base), log_probs(teacher), torch.get_rng_state()
    spans = [(ids, np.arange(1, len(ids))) for ids in sequences[:150]]
    student = base.tuned(spans, wanted[:150], epochs=3, seed=0)
    errors = [
        np.abs(np.concatenate(found[150:]) - np.concatenate(wanted[150:])).mean()
        for found in (log_probs(student), before)
    ]
    assert errors[0] < 0.7 * errors[1]
    assert np.array_equal(np.concatenate(log_probs(base)), np.concatenate(before))
    assert torch.equal(torch.get_rng_state(), state)


def test_fast_kernels_can_be_turned_off(world, monkeypatch):
    names = ("flora", "update_trace", "logreg", "model_stealing")
    fast = world.leaky.audit()
    expected = [fast.membership(name).auc.value for name in names]
    for name in ("kernels.product", "local.network.accelerated"):
        monkeypatch.delattr(f"pandora_audit.models.{name}")
    slow = world.leaky.audit(model={"fast_kernels": False})
    assert [slow.membership(name).auc.value for name in names] == pytest.approx(expected, abs=0.01)
