"""Quantisation, offloading and reduced precision either hide nothing or block the pass."""

import pytest
import torch
from accelerate import cpu_offload
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks import plain
from pandora_audit import GateError, NotMeasurableError, assert_auc_below
from pandora_audit.models.local import loading
from tests import tiny


def quantised(folder, dtype=torch.float32, **options):
    bits = BitsAndBytesConfig(**options or {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=bits, dtype=dtype, device_map="cpu")


DOUBLE = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def checks_of(audit):
    return {check.name: check for check in audit.health()}


@pytest.fixture(scope="module")
def light(world):
    return lambda **changes: world.light_lora.audit(max_members=150, max_holdout=150, **changes)


@pytest.fixture(scope="module")
def as_folder(light):
    return light(model={"quantization": "nf4"}).membership("update_trace").auc.value


@pytest.mark.parametrize("has_run", [False, True])
def test_a_live_qlora_with_double_quantisation_is_traced_as_its_folder_is(world, light, as_folder, has_run):
    live = PeftModel.from_pretrained(quantised(world.base, **DOUBLE), world.light_lora.target).eval()
    ids = torch.tensor(tiny.encode(world.few[:1]))
    before = live(ids).logits if has_run else None  # on some CPUs this repacks the weights
    audit = light(target=live)
    assert audit.membership("update_trace").auc.value == pytest.approx(as_folder, abs=0.02)
    assert as_folder > 0.65
    assert all(check.ok for check in audit.health())
    assert before is None or torch.equal(live(ids).logits, before)


def test_an_untrained_live_qlora_does_not_differ_from_its_base(world, light):
    live = PeftModel.from_pretrained(quantised(world.base, **DOUBLE), world.light_lora.target)
    for name, weight in live.named_parameters():
        if "lora_B" in name:
            weight.data.zero_()
    assert not checks_of(light(target=live))["target_differs_from_base"].ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pre_quantised_bf16_base_does_not_round_the_adapter_away(world, light, as_folder, tmp_path, dtype):
    base = tiny.save(quantised(world.base, torch.bfloat16, bnb_4bit_compute_dtype=torch.bfloat16, **DOUBLE), tmp_path)
    audit = light(base=base, model={"dtype": dtype})
    assert audit.membership("update_trace").auc.value == pytest.approx(as_folder, abs=0.03)
    assert audit.inputs.models.target.module.dtype == getattr(torch, dtype)
    assert ("precision_hides_nothing" in checks_of(audit)) == (dtype == "bfloat16")


def test_a_base_that_is_quantised_otherwise_blocks_the_pass(world, tmp_path):
    target = tiny.save(quantised(world.safe.target, **DOUBLE), tmp_path)
    for base, alike in [(world.base, True), (quantised(world.base), False), (world.fresh(), False)]:
        audit = world.safe.audit(target=target, base=base, max_members=20, max_holdout=20)
        assert checks_of(audit)["base_is_quantised_alike"].ok == alike


def test_another_quantiser_blocks_the_pass(world):
    live = plain.load(world.safe.target)
    live.config.quantization_config = {"quant_method": "fp8"}
    checks = checks_of(world.safe.audit(target=live, max_members=20, max_holdout=20))
    assert (checks["base_is_quantised_alike"].ok, checks["precision_hides_nothing"].ok) == (False, False)


@pytest.mark.parametrize("model", [{"quantization": "int8"}, {"quantization": "nf4", "dtype": "bfloat16"}])
def test_the_rounding_of_a_quantised_model_is_measured(world, tmp_path, model):
    faint = plain.load(world.base, world.leaky_lora.target)
    for name, weight in faint.named_parameters():
        weight.data *= 3e-4 if "lora_B" in name else 1
    for target, ok in ((world.leaky_lora.target, True), (tiny.save(faint, tmp_path), False)):
        check = checks_of(world.leaky.audit(target=target, model=model))["precision_hides_nothing"]
        assert (check.ok, "scored again in fp32" in check.detail) == (ok, True)


def test_precision_is_checked_with_no_base(world):
    audit = world.leaky.audit(base=None, pretrained=True, model={"dtype": "bfloat16"})
    assert "the variance of loss" in checks_of(audit)["precision_hides_nothing"].detail


@pytest.fixture
def offloaded(monkeypatch):
    load = loading.load
    monkeypatch.setattr(loading, "load", lambda spec: cpu_offload(load(spec), "cpu"))


@pytest.mark.usefixtures("offloaded")
def test_an_offloaded_model_in_half_precision_cannot_pass(world, tmp_path):
    target = tiny.save(plain.load(world.safe.target).bfloat16(), tmp_path / "target")
    base = tiny.save(world.fresh().bfloat16(), tmp_path / "base")
    audit = world.safe.audit(target=target, base=base, model={"dtype": "bfloat16"}, max_members=200, max_holdout=200)
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*precision_hides_nothing.*offloaded"):
        assert_auc_below(audit, 0.9, attack="flora")


@pytest.mark.usefixtures("offloaded")
@pytest.mark.parametrize("attack", ["logreg", "mope"])
def test_offloaded_weights_give_no_gradient_of_zeros(world, attack):
    with pytest.raises(NotMeasurableError, match="partly offloaded"):
        world.leaky.audit().membership(attack)


def test_reduced_matrix_products_left_on_by_a_training_script_block_the_pass(world, tmp_path):
    def audit():
        return world.safe.audit(max_members=200, max_holdout=200, cache=tmp_path, model={"device": "cpu"})

    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*set_float32_matmul_precision"):
            assert_auc_below(audit(), 0.9, attack="flora")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert assert_auc_below(audit(), 0.9, attack="flora").verdict == "pass"


def test_the_mixed_precision_that_a_trainer_leaves_on_a_live_model_is_measured(world):
    live = plain.load(world.leaky.target)
    for weight, before in zip(live.parameters(), world.fresh().parameters(), strict=True):
        weight.data.lerp_(before.data, 1 - 3e-4)
    live._original_forward, live.forward = live.forward, torch.autocast("cpu", torch.bfloat16)(live.forward)
    check = checks_of(world.leaky.audit(target=live))["precision_hides_nothing"]
    assert (check.ok, "scored again in fp32" in check.detail) == (False, True)
