"""`update_trace` and `mimic` on models that are not a plain stack of linear layers."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from pandora_audit import Audit, Model
from pandora_audit.attacks.trace_reach import Reach
from tests import tiny

MEMBERS, HOLDOUT = tiny.texts(60, 1), tiny.texts(60, 2)
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FAMILIES = {
    "qwen3_moe": {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": EXPERTS,
    "phimoe": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 128},
    "gemma3n_text": {
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "laurel_rank": 8,
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "full_attention"],
        "activation_sparsity_pattern": [0.0, 0.0],
    },
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
}
ON_EXPERTS = {"r": 4, "target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def audit_of(target, base, members=MEMBERS, holdout=HOLDOUT, **options):
    return Audit(target, base, members, holdout, tokenizer=tiny.tokenizer(), cache=False, **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_full_fine_tune_is_traced_and_imitated(family):
    base = tiny.model(family, **FAMILIES[family])
    audit = audit_of(tiny.train(copy.deepcopy(base), tiny.encode(MEMBERS), epochs=8, rate=1e-3), base)
    assert audit.membership("update_trace").auc.value > 0.7
    assert audit.membership("mimic").auc.value > 0.7


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_on_the_experts_alone_is_traced_live_and_from_its_folder(family, tmp_path):
    base = tiny.model(family, initializer_range=0.1, **FAMILIES[family])
    adapter = get_peft_model(copy.deepcopy(base), LoraConfig(**ON_EXPERTS))
    tiny.train(adapter, tiny.encode(MEMBERS), epochs=4, rate=1e-3)
    before = copy.deepcopy(adapter.state_dict())
    live = audit_of(adapter, base).membership("update_trace", depth=1)
    assert (live.auc.value > 0.85, live.weights_read) == (True, 1)
    assert all(torch.equal(weight, before[name]) for name, weight in adapter.state_dict().items())
    folders = tiny.save(adapter, tmp_path / "adapter"), tiny.save(base, tmp_path / "base")
    assert audit_of(*folders).membership("update_trace", depth=1).auc.value == pytest.approx(live.auc.value, abs=0.01)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_experts_gradient_is_what_autograd_gives(family):
    base = tiny.model(family, initializer_range=0.1, **FAMILIES[family])
    target = get_peft_model(copy.deepcopy(base), LoraConfig(**ON_EXPERTS, init_lora_weights=False)).merge_and_unload()
    model = Model(target, tiny.tokenizer())
    updates = Reach(depth=1).marked(model.find_updates(Model(base), rank=32).updates)
    assert [update.basis.shape[1] for update in updates] == [4] * 16
    halfway = copy.deepcopy(base)
    for ours, theirs in zip(halfway.parameters(), target.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.5)
    ids = torch.tensor(tiny.encode(MEMBERS[:1]))
    torch.nn.functional.cross_entropy(halfway(ids).logits[0, :-1], ids[0, 1:], reduction="sum").backward()
    [(_, gradients)] = model.update_gradients(updates, [(ids[0].numpy(), np.arange(1, ids.shape[1]))], strength=0.5)
    for update, (by_output, _) in zip(updates, gradients, strict=True):
        whole = halfway.get_parameter(update.layer.lstrip(".")).grad[update.expert]
        expected = ((whole.T if family == "gpt_oss" else whole) @ update.basis).T
        np.testing.assert_allclose(by_output[0], expected, atol=2e-3 * float(expected.abs().max()))


def test_an_activated_lora_is_traced(world):
    members, holdout = ([f"{text[:59]}\n{text[60:]}" for text in side] for side in (MEMBERS, HOLDOUT))
    invocation = tiny.tokenizer()("\n", add_special_tokens=False)["input_ids"]
    config = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM", alora_invocation_tokens=invocation)
    adapter = tiny.train(get_peft_model(world.fresh(), config), tiny.encode(members), epochs=4, rate=1e-3)
    assert audit_of(adapter, world.base, members, holdout).membership("update_trace").auc.value > 0.8
