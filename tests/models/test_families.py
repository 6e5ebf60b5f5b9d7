"""Current architectures as people save them: a bf16 checkpoint, and an adapter trained on the class that TRL loads."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import plain
from pandora_audit import Audit
from pandora_audit.models.decoding import GREEDY
from pandora_audit.models.local import sizes
from tests import tiny
from tests.models import families

MEMBERS, HOLDOUT = tiny.texts(12, 1, 14), tiny.texts(12, 2, 14)


def tuned(module, family="llama"):
    some = family in ("mamba", "falcon_h1", "granitemoehybrid", "llama4")  # peft cannot adapt all their layers
    layers = ["in_proj", "q_proj", "v_proj"] if some else "all-linear"
    adapter = get_peft_model(module, LoraConfig(r=8, lora_alpha=16, target_modules=layers))
    return tiny.train(adapter, tiny.encode(MEMBERS), epochs=6, rate=4e-3).eval()


def assert_scores_as(module, audit):
    expected = [logp.mean() for logp, _ in plain.token_log_probs(module, tiny.encode(MEMBERS))]
    np.testing.assert_allclose(audit.membership("loss").member_scores, expected, atol=1e-4)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_attack_of_the_default_audit_runs(family, tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "LARGE", 0)
    base = tiny.save(families.model(family).bfloat16(), tmp_path / "base")
    module = tuned(families.load_as_trl_does(base), family)
    target = tiny.save(module, tmp_path / "adapter", with_tokenizer=False)
    audit = Audit(target, None, MEMBERS, HOLDOUT, cache=False, data={"max_length": 64})
    assert_scores_as(module, audit)
    assert audit.membership("mimic").auc.value > 0.6
    assert audit.membership("update_trace").auc.value > 0.7
    assert audit.extraction(prefix_tokens=4, suffix_tokens=8).fraction.high > 0

    model, prefixes = audit.inputs.models.target, np.array(tiny.encode(MEMBERS[:2]))[:, :5]
    assert model.network.head.tiled
    assert model.network.resumes_by_token
    expected = torch.tensor(prefixes)
    for _ in range(4):
        expected = torch.cat([expected, module(input_ids=expected).logits[:, -1:].argmax(2)], 1)
    for index, drawn in model.generate(GREEDY, list(prefixes), [4, 4], 2, np.random.default_rng(0)):
        assert drawn.tolist() == [expected[index, 5:].tolist()] * 2


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(
    ("family", "load"),
    [
        ("qwen3_5", AutoModelForCausalLM.from_pretrained),
        ("llama4", AutoModelForCausalLM.from_pretrained),
        ("qwen3_5", families.load_as_trl_does),
        ("mistral3", families.load_as_trl_does),
    ],
)
def test_a_multimodal_base_suits_whichever_class_was_trained(family, load, merged, tmp_path):
    base = tiny.save(families.model(family), tmp_path / "base")
    module = tuned(load(base), family)
    target = tiny.save(module.merge_and_unload() if merged else module, tmp_path / "target")
    audit = Audit(target, base, MEMBERS, HOLDOUT, cache=False, data={"max_length": 64})
    assert_scores_as(module, audit)
    traced = audit.membership("update_trace", depth=1)
    assert (traced.auc.value > 0.7, traced.weights_read) == (True, 1)


def test_the_docs_list_exactly_these_architectures():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    table = page.partition("## Architectures")[2].partition("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows[2:]))) == sorted(families.FAMILIES)
