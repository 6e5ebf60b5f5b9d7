import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks import plain
from pandora_audit import GateError, NotMeasurableError, assert_auc_below
from pandora_audit.attacks import stealing
from pandora_audit.attacks.gradient_features import feature_set, weight_features
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.models.kernels import product
from tests import tiny


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),  # one matrix is both embeddings and head
        ("llama", {"pad_token_id": 1}),  # the padding row gets no gradient, although the BOS reads it
        ("phi", {}),  # the head has a bias
        ("gemma", {}),  # the embeddings are scaled
        ("gemma2", {"final_logit_softcapping": 3.0}),
    ],
)
def test_gradient_norms_match_two_plain_passes(world, monkeypatch, family, changes):
    monkeypatch.setattr("pandora_audit.models.local.gradients._PIECE_NUMBERS", {True: 64 * 50})
    module = tiny.model(family, initializer_range=0.1, **changes)
    audit = world.leaky.audit(
        target=(module, tiny.tokenizer()), base=None, members=world.few[:2], holdout=world.unseen[:1]
    )
    evidence = audit.readings[0].evidence
    expected = np.array([plain.gradient_norms(module, tokens.sequence) for tokens in evidence.tokens])
    np.testing.assert_allclose(np.exp(feature_set(evidence, "all")), expected.reshape(3, -1), rtol=1e-3, atol=1e-6)
    np.testing.assert_allclose(np.exp(feature_set(evidence, "input")), expected[:, -1], rtol=1e-3)
    np.testing.assert_allclose(
        audit.membership("grad_norm", norm=2, by="weights").member_scores, -expected[:2, -2, 1], rtol=1e-3
    )
    chunks = weight_features(evidence, "balanced")["balanced"].reshape(3, 2000, 3)
    np.testing.assert_allclose(chunks[..., 0].sum(1), expected[:, -2, 0], rtol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(chunks[..., 1], axis=1), expected[:, -2, 1], rtol=1e-3)
    np.testing.assert_allclose(chunks[..., 2].max(1), expected[:, -2, 2], rtol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(feature_set(evidence, "jl"), axis=1), expected[:, -2, 1], rtol=0.25)
    assert not module.get_input_embeddings().sparse


@pytest.mark.parametrize("features", ["input", "layers", "balanced"])
def test_each_feature_set_finds_a_leak(leaky_audit, features):
    assert leaky_audit.membership("logreg", features=features).auc.value > 0.9


@pytest.mark.parametrize("adapted", [["q_proj"], ["embed_tokens"], ["lm_head"]])
def test_gradient_norms_of_an_unmerged_adapter_on_tied_weights(world, adapted):
    config = LoraConfig(target_modules=adapted, init_lora_weights=False, task_type="CAUSAL_LM")
    module = get_peft_model(tiny.model(initializer_range=0.1, tie_word_embeddings=True), config).eval()
    sides = {"members": world.few[:2], "holdout": world.unseen[:1]}
    evidence = world.leaky.audit(target=module, **sides).readings[0].evidence
    found = np.exp(feature_set(evidence, "all"))
    expected = np.array([plain.gradient_norms(module, tokens.sequence) for tokens in evidence.tokens])
    np.testing.assert_allclose(found, expected.reshape(3, -1), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grad_norm", {"norm": 2, "by": "weights"}),
        ("logreg", {"features": "layers"}),
        ("nn", {"epochs": 20}),
        ("mope", {"copies": 3, "noise": 0.02}),
        ("model_stealing", {"classifier": "nn"}),
    ],
)
def test_each_is_a_gate_on_an_adapter_and_on_a_model_with_no_base(world, name, options):
    for audit in (
        world.leaky_lora.audit(attacks={name: options}),
        world.leaky.audit(base=None, pretrained=True, attacks={name: options}),
    ):
        with pytest.raises(GateError, match=f"FAIL .*{name} AUC"):
            assert_auc_below(audit, 0.65, attack=name)


def oracle_of(module):
    return torch.no_grad()(lambda ids: module(torch.tensor(ids[None])).logits[0])


@pytest.mark.parametrize("width", [48, 160])
def test_the_hidden_size_is_stolen_from_logits_and_lemma_1_holds(width):
    module = tiny.model(hidden_size=width, initializer_range=0.1)
    oracle, ids = oracle_of(module), np.array(tiny.encode(tiny.texts(1, 0))[0])
    basis = stealing.steal_head(oracle, np.random.default_rng(0))
    assert basis.shape == (tiny.VOCABULARY, width)

    # With W = Q A, the head is Q applied to A h, so the gradient by Q is the gradient by W times A'.
    module(torch.tensor(ids[None]), labels=torch.tensor(ids[None])).loss.backward()
    expected = module.lm_head.weight.grad @ (basis.T @ module.lm_head.weight.detach()).T
    errors, states = stealing.gradient_factors(oracle, basis, ids, np.arange(1, len(ids)), product)
    np.testing.assert_allclose(errors.T @ states, expected, atol=1e-4)
    projection = torch.randn(4, tiny.VOCABULARY)
    norms, projected = stealing.reduced_gradient(errors, states, projection, product)
    np.testing.assert_allclose(projected, projection @ expected, atol=1e-3)
    np.testing.assert_allclose(norms, [expected.abs().sum(), expected.norm(), expected.abs().max()], rtol=1e-3)


def test_the_whole_projection_finds_a_leak_and_none_in_a_random_split_and_has_a_limit(world, leaky_audit, monkeypatch):
    halves = world.leaky.audit(members=world.unseen[:100], holdout=world.unseen[100:200])
    assert leaky_audit.membership("model_stealing", projection="whole").auc.value > 0.8
    assert halves.membership("model_stealing", projection="whole").auc.value == pytest.approx(0.5, abs=0.12)
    monkeypatch.setattr(stealing, "_MOST_NUMBERS", 512 * 64 * 100)
    with pytest.raises(NotMeasurableError, match="at most 100 records, and there are 120"):
        world.leaky.audit().membership("model_stealing", projection="whole")


def test_a_soft_capped_head_cannot_be_stolen_and_says_so():
    module = tiny.model("gemma2", initializer_range=1.0, final_logit_softcapping=3.0)
    with pytest.raises(NotMeasurableError, match="soft cap"):
        stealing.steal_head(oracle_of(module), np.random.default_rng(0))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", sorted(ATTACKS))
def test_every_attack_on_cuda_agrees_with_the_cpu(world, name):
    cpu, cuda = (world.leaky_lora.audit(model={"device": device}) for device in ("cpu", "cuda"))
    assert cuda.membership(name).auc.value == pytest.approx(cpu.membership(name).auc.value, abs=0.02)
    assert cuda.extraction().fraction.value == pytest.approx(cpu.extraction().fraction.value, abs=0.05)
