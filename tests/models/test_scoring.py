import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks import plain
from pandora_audit import AuditError, InputError
from pandora_audit.models import kernels
from pandora_audit.models.local.batching import in_batches
from pandora_audit.models.local.gradients import input_gradients
from pandora_audit.models.local.network import Network
from pandora_audit.models.local.precision import widened
from pandora_audit.models.local.scoring import score
from tests import tiny

FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 8},
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "phi": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"final_logit_softcapping": 30.0},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
}
RNG = np.random.default_rng(0)
OPENING = RNG.integers(2500, size=20)
# Ragged, with id 0 inside and at the end, across three tiles of the vocabulary; ten share an opening.
SEQUENCES = [np.append(RNG.integers(2500, size=size), [0, 7, 0]) for size in (0, 1, 9, 40, 17)]
SEQUENCES += [np.append(OPENING, RNG.integers(2500, size=size)) for size in range(10)]


def wide(family="llama", **changes):
    module = tiny.model(family, vocab_size=2500, initializer_range=0.2, **FAMILIES[family] | changes)
    if (bias := module.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return module


def scored(module, sequences=SEQUENCES):
    with Network(module, "model").running() as network:
        return [stats for _, stats in sorted(score(network, sequences), key=lambda pair: pair[0])]


def assert_matches_own_forward(module):
    for ids, stats in zip(SEQUENCES, scored(module), strict=True):
        with torch.no_grad():
            logits = module(torch.tensor(ids[None], device=module.device)).logits[0, :-1].cpu().double()
        logp = logits.log_softmax(1)
        mean = (logp.exp() * logp).sum(1)
        std = (logp.exp() * (logp - mean[:, None]) ** 2).sum(1).sqrt()
        expected = torch.stack([logp[range(len(logp)), ids[1:]], logp.amax(1), mean, std, logits.amax(1)], 1)
        np.testing.assert_allclose(stats.table, expected, atol=3e-4)
        assert stats.correct.tolist() == (logp.argmax(1).numpy() == ids[1:]).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_scores_as_its_own_forward_pass(family):
    module = wide(family)
    assert_matches_own_forward(module)
    assert Network(module, family).resumes
    assert Network(module, family).head.tiled


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite", "phi"])
@pytest.mark.parametrize("onednn", [False, True])
def test_both_kernels_give_the_plain_scores_and_gradients(monkeypatch, family, onednn):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: onednn)
    module, ids = wide(family), SEQUENCES[3]
    assert_matches_own_forward(module)
    with Network(module, family).running(gradients=True) as network:
        found = dict(input_gradients(network, [(each, np.arange(1, len(each))) for each in (SEQUENCES[2], ids)]))
    embeddings = module.get_input_embeddings()(torch.tensor(ids[None])).detach().requires_grad_()
    module(inputs_embeds=embeddings, labels=torch.tensor(ids[None])).loss.backward()
    np.testing.assert_allclose(found[1], embeddings.grad[0, :-1], atol=2e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_packed_weights_never_outlive_a_change(monkeypatch):
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda: True)
    module, ids = wide("gpt2"), torch.tensor(SEQUENCES[3][None])
    network = Network(module, "gpt2")
    for _ in range(2):
        with network.running():
            found = [network.hidden(ids) for _ in range(4)]
        for hidden in found:
            torch.testing.assert_close(hidden, module.transformer(ids)[0], atol=1e-4, rtol=1e-4)
        module.transformer.h[0].mlp.c_fc.weight.data.neg_()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_widened_model_scores_as_its_fp32_copy(family):
    half = wide(family).bfloat16()
    expected, network = scored(copy.deepcopy(half).float()), Network(half, family)
    with network.running(), widened(half):
        for place, stats in score(network, SEQUENCES):
            np.testing.assert_allclose(stats.logp, expected[place].logp, atol=1e-3)
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}


def test_a_soft_cap_is_found_even_where_the_probe_barely_touches_it():
    assert Network(tiny.model("gemma2", initializer_range=0.002), "gemma").head.finish.cap == 30


def test_a_model_that_magnifies_rounding_is_not_refused(monkeypatch):
    exact = kernels.product
    monkeypatch.setattr(kernels, "product", lambda *given: exact(*given) * 1.001)
    assert Network(wide(), "sensitive").head.tiled


def test_an_adapter_on_the_head():
    config = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    assert_matches_own_forward(get_peft_model(wide(), config).eval())


def test_an_adapter_that_its_input_switches_on_shares_no_opening():
    invocation = [int(OPENING[5]), int(OPENING[6])]
    config = LoraConfig(
        target_modules="all-linear", init_lora_weights=False, alora_invocation_tokens=invocation, task_type="CAUSAL_LM"
    )
    assert_matches_own_forward(get_peft_model(wide(), config).eval())


def test_records_on_both_sides_of_a_switch_in_position_encoding():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "rope_theta": 10_000.0}
    module = tiny.model(
        "phi3", vocab_size=2500, initializer_range=0.2, original_max_position_embeddings=24, rope_parameters=rope
    )
    assert_matches_own_forward(module)


def test_greedy_tokens_are_recognised_as_correct():
    module = wide()
    ids = module.generate(torch.tensor([[5, 6]]), max_new_tokens=30, do_sample=False, eos_token_id=None)[0].numpy()
    assert scored(module, [ids])[0].correct[1:].all()


def test_no_tensor_holds_a_batchs_logits():
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    sequences = list(RNG.integers(1000, size=(16, 200)))
    with Network(tiny.model(vocab_size=60_000, hidden_size=16), "wide").running() as network, Largest() as largest:
        assert len(list(score(network, sequences))) == 16
    assert largest.size < 200 * 60_000 / 10


def test_batches_hold_each_sequence_once_with_little_padding():
    lengths = [500, *RNG.integers(5, 130, size=40)]
    batches = [batch for batch, _ in in_batches(lengths, 2048, len)]
    assert sorted(place for batch in batches for place in batch) == list(range(41))
    assert sum(len(batch) * max(lengths[place] for place in batch) for batch in batches) < 1.25 * sum(lengths)


def test_running_out_of_memory_shrinks_the_batch(monkeypatch):
    module, original = wide(), Network.hidden
    expected = plain.token_log_probs(module, SEQUENCES[:5])

    def cramped(room):
        def hidden(self, ids):
            if ids.numel() > room:
                raise torch.OutOfMemoryError
            return original(self, ids)

        return hidden

    monkeypatch.setattr(Network, "hidden", cramped(50))
    for stats, (logp, _) in zip(scored(module, SEQUENCES[:5]), expected, strict=True):
        np.testing.assert_allclose(stats.logp, logp, atol=2e-4)
    monkeypatch.setattr(Network, "hidden", cramped(30))
    with pytest.raises(AuditError, match="Out of memory on one record of 43 tokens"):
        scored(module, SEQUENCES[:5])


def test_models_that_cannot_be_scored_are_refused():
    diverged = wide()
    diverged.model.norm.weight.data[0] = torch.nan
    with pytest.raises(InputError, match="gives NaN"):
        Network(diverged, "diverged")
    with pytest.raises(InputError, match="not a causal language model"):
        Network(tiny.model("bert", initializer_range=0.5), "bert")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("family", FAMILIES)
def test_on_cuda(family):
    assert_matches_own_forward(wide(family).cuda())
