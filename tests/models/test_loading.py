import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks import plain
from pandora_audit import Audit, GateError, InputError, assert_auc_below
from tests import tiny

RECORDS = tiny.texts(24, 7, 12)
ADAPTERS = {
    "lora": LoraConfig(target_modules="all-linear"),
    "dora": LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True),
    "pissa": LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa"),
    "olora": LoraConfig(target_modules=["v_proj"], init_lora_weights="olora"),
    "biases": LoraConfig(target_modules=["q_proj"], bias="all"),
    "saved modules": LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm", "down_proj"]),
    "tied head": LoraConfig(target_modules=["lm_head", "q_proj"]),
    "replicated": LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)]),
    "ia3": IA3Config(),
    "prompt": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prefix": PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
}


def losses(module, records=RECORDS):
    return np.array([-logp.mean() for logp, _ in plain.token_log_probs(module, tiny.encode(records))])


def scores(attack, target, base=None, records=RECORDS, **options):
    result = Audit(target, base, records[:12], records[12:], cache=False, **options).membership(attack)
    return np.r_[result.member_scores, result.holdout_scores]


def shaken(module):
    torch.manual_seed(1)
    for weight in module.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return module.eval()


def copy_of(folder, tmp_path):
    return Path(shutil.copytree(folder, tmp_path / "copy"))


def rewrite(path, change):
    save_file(change(load_file(path)), path.with_suffix(".new"), metadata={"format": "pt"})
    path.with_suffix(".new").replace(path)


def assert_fails(audit):
    with pytest.raises(GateError, match=r"^FAIL"):
        assert_auc_below(audit, 0.65, attack="flora")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters_score_as_trained_against_an_untouched_base(tmp_path, kind):
    base = tiny.save(
        shaken(tiny.model(attention_bias=True, tie_word_embeddings=kind == "tied head")), tmp_path / "base"
    )
    module = shaken(get_peft_model(plain.load(base), ADAPTERS[kind]))
    saved = tiny.save(module, tmp_path / "adapter", with_tokenizer=False)
    expected = -losses(module) / losses(plain.load(base))
    assert np.abs(expected + 1).max() > 1e-3
    np.testing.assert_allclose(scores("flora", saved, base), expected, atol=2e-5)
    np.testing.assert_allclose(scores("flora", (module, tiny.tokenizer()), base), expected, atol=2e-5)


@pytest.mark.parametrize("kind", [*ADAPTERS, "mamba"])
def test_any_adapter_in_half_precision_can_be_scored_in_fp32(tmp_path, kind):
    base = tiny.save(tiny.model("mamba" if kind == "mamba" else "llama", initializer_range=0.1), tmp_path / "base")
    config = ADAPTERS.get(kind, LoraConfig(target_modules=["in_proj"]))
    half = shaken(get_peft_model(plain.load(base), copy.deepcopy(config))).bfloat16()
    audit = Audit((half, tiny.tokenizer()), base, RECORDS[:12], RECORDS[12:], cache=False)
    found = [stats.loss for stats in audit.readings[0].evidence.in_fp32().target]
    assert {weight.dtype for weight in half.parameters()} == {torch.bfloat16}
    assert list(audit.membership().not_run) == (["update_trace"] if kind in ("prompt", "prefix") else [])
    np.testing.assert_allclose(found, losses(half.float()), atol=2e-3)


def test_a_memorising_model_fails_however_it_is_stored(world, tmp_path):
    subject = world.leaky_lora
    live = plain.load(world.base, subject.target)
    merged = plain.load(world.base, subject.target).merge_and_unload()
    targets = [
        subject.target,
        live,
        (merged, tiny.tokenizer()),
        tiny.save(merged, tmp_path / "sharded", max_shard_size="100KB"),
        tiny.save(plain.load(str(tmp_path / "sharded")).bfloat16(), tmp_path / "checkpoint-5", with_tokenizer=False),
        plain.load(str(tmp_path / "sharded")).bfloat16(),
    ]
    for target in targets:
        assert_fails(subject.audit(target=target))
    assert_fails(subject.audit(base=None))
    assert_fails(subject.audit(base=world.fresh()))
    assert_fails(subject.audit(model={"dtype": "bfloat16"}))


def test_precision_is_chosen_and_the_same_for_both_models(world, tmp_path):
    half = world.fresh().bfloat16()
    assert (
        world.leaky.audit(target=tiny.save(half, tmp_path / "half")).inputs.models.target.module.dtype == torch.float32
    )
    assert world.leaky.audit(target=half).inputs.models.base.module.dtype == torch.bfloat16


def test_qlora_is_audited_as_it_ships_and_not_merged(world):
    def quantised():
        bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        module = AutoModelForCausalLM.from_pretrained(
            world.base, quantization_config=bits, dtype=torch.float32, device_map="cpu"
        )
        for layer in module.modules():
            layer.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
        return module

    live = PeftModel.from_pretrained(quantised(), world.leaky_lora.target).eval()
    expected = -losses(live) / losses(quantised())
    np.testing.assert_allclose(
        scores("flora", world.leaky_lora.target, model={"quantization": "nf4"}), expected, rtol=1e-4
    )
    np.testing.assert_allclose(scores("flora", live, world.base), expected, rtol=1e-4)
    audit = world.leaky_lora.audit(model={"quantization": "nf4"})
    assert_fails(audit)
    assert isinstance(audit.inputs.models.target.module, PeftModel)
    assert audit.membership("update_trace").auc.value > 0.9


def test_tokens_added_in_training_are_read_but_not_scored(world, tmp_path):
    tokenizer, module = tiny.tokenizer(), world.fresh()
    tokenizer.add_tokens([f"<new{place}>" for place in range(80)])
    module.resize_token_embeddings(len(tokenizer) + 8, mean_resizing=False)
    module = shaken(
        get_peft_model(module, LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]))
    )
    tokenizer.save_pretrained(tiny.save(module, tmp_path / "grown", with_tokenizer=False))
    records = [f"{text}<new79> badan" for text in RECORDS]
    expected = [
        np.delete(logp, -2).mean() for logp, _ in plain.token_log_probs(module, tokenizer(records)["input_ids"])
    ]
    np.testing.assert_allclose(scores("loss", tmp_path / "grown", world.base, records), expected, atol=1e-4)
    assert np.isfinite(scores("flora", tmp_path / "grown", world.base, records)).all()


@pytest.mark.parametrize(
    ("subject", "file", "change"),
    [
        ("leaky", "model", lambda weights: {f"_orig_mod.{key}": value for key, value in weights.items()}),
        ("leaky", "model", lambda weights: {key: value for key, value in weights.items() if "1.mlp.up" not in key}),
        ("leaky", "model", lambda weights: weights | {"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2, 2)}),
        (
            "leaky_lora",
            "adapter_model",
            lambda weights: {k.replace(".layers", ".blocks"): v for k, v in weights.items()},
        ),
        ("leaky_lora", "adapter_model", lambda weights: {k: v for k, v in weights.items() if "0.mlp.up" not in k}),
    ],
)
def test_weights_that_do_not_load_are_an_error(world, tmp_path, subject, file, change):
    subject = getattr(world, subject)
    folder = copy_of(subject.target, tmp_path)
    rewrite(folder / f"{file}.safetensors", change)
    with pytest.raises(InputError, match="do not fit the model"):
        subject.audit(target=folder).membership("loss")


def test_a_broken_base_is_not_hidden_by_its_adapter(world, tmp_path):
    folder = copy_of(world.base, tmp_path)
    rewrite(folder / "model.safetensors", lambda weights: {k: v for k, v in weights.items() if "1.mlp.up" not in k})
    with pytest.raises(InputError, match="1 are missing"):
        world.leaky_lora.audit(base=folder).membership("loss")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "both an adapter and full weights"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "config.json").unlink(), "neither config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged or incomplete"),
    ],
)
def test_unsound_folders_are_refused_before_any_weights_load(world, tmp_path, spoil, message):
    folder = copy_of(world.leaky.target, tmp_path)
    spoil(folder)
    with pytest.raises(InputError, match=message):
        world.leaky.audit(target=folder).census()


def test_remote_code_is_off(world, tmp_path):
    folder = copy_of(world.leaky.target, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code"):
        world.leaky.audit(target=folder).membership("loss")
    assert not (tmp_path / "ran").exists()


def test_tokenizer_trouble(world, tmp_path):
    bare = tiny.save(world.fresh(), tmp_path / "bare", with_tokenizer=False)
    with pytest.raises(InputError, match="has no tokenizer"):
        scores("loss", bare)
    other = tiny.tokenizer().train_new_from_iterator(["entirely other words"] * 9 + RECORDS[::-1], 600)
    other.save_pretrained(bare)
    with pytest.raises(InputError, match="different tokenizers"):
        scores("flora", bare, world.base)


def test_a_live_base_that_peft_changed_is_refused(world):
    base = world.fresh()
    target = PeftModel.from_pretrained(base, world.leaky_lora.target)
    for pair in ((target, base), (target, target), (world.leaky.target, base)):
        with pytest.raises(InputError, match="shares its weights"):
            Audit(*pair, RECORDS)


def test_a_live_model_and_the_process_are_left_as_they_were(world):
    module = plain.load(world.leaky.target).train()
    module.model.norm.weight.requires_grad_(False)
    gradient = module.lm_head.weight.grad = torch.ones_like(module.lm_head.weight)
    weights, states = (
        {k: v.clone() for k, v in module.state_dict().items()},
        (torch.get_rng_state(), np.random.get_state()[1]),
    )
    audit = world.leaky.audit(target=module, max_members=12, max_holdout=12)
    for attack in ("strongest", "logreg", "mope"):
        audit.membership(attack)
    audit.extraction_study(records=2)
    assert all(torch.equal(value, weights[key]) for key, value in module.state_dict().items())
    assert all(
        layer.training and "forward" not in vars(layer) and not layer._forward_hooks for layer in module.modules()
    )
    assert [name for name, weight in module.named_parameters() if not weight.requires_grad] == ["model.norm.weight"]
    assert module.lm_head.weight.grad is gradient
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()


@pytest.mark.hub
def test_a_pretrained_hub_model_with_no_base():
    name, records = "EleutherAI/pythia-14m", [f"Record {place} notes {place * 7919} visits." for place in range(24)]
    audit = Audit(name, members=records[:12], holdout=records[12:], pretrained=True, cache=False)
    sequences = audit.inputs.models.target.tokenizer(records[:12])["input_ids"]
    expected = [logp.mean() for logp, _ in plain.token_log_probs(plain.load(name), sequences)]
    np.testing.assert_allclose(audit.membership("loss").member_scores, expected, atol=2e-3)
    assert list(audit.membership().attacks) == ["loss", "zlib", "min_k", "min_k_plus_plus", "ensemble"]
    assert audit.membership().not_run == {}
