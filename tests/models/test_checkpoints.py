"""Checkpoints as other tools write them, and weights that are held as they are stored."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedModel

from benchmarks import plain
from pandora_audit import Audit, InputError, Model
from pandora_audit.models.local import adapters, held, sizes
from pandora_audit.models.local.batching import in_batches
from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.hub_kernels import hub_kernels_refused
from tests import tiny
from tests.models import families
from tests.models.test_loading import ADAPTERS, RECORDS, losses, rewrite, scores, shaken


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(sizes, "LARGE", 0)


def edit_config(folder, name="config.json", **changes):
    path = Path(folder, name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_never_changes_the_base_that_it_shares(tmp_path, kind, stored):
    module = shaken(tiny.model(attention_bias=True, tie_word_embeddings=kind == "tied head"))
    base = tiny.save(module.to(stored), tmp_path / "base")
    module = shaken(get_peft_model(plain.load(base), ADAPTERS[kind]))
    saved = tiny.save(module, tmp_path / "adapter", with_tokenizer=False)
    np.testing.assert_allclose(scores("flora", saved, base), -losses(module) / losses(plain.load(base)), atol=2e-5)


@pytest.mark.usefixtures("all_are_large")
def test_an_unknown_kind_of_adapter_that_writes_to_a_shared_base_is_refused(world, monkeypatch):
    def rewriting(base, *arguments, adapted=adapters.adapted):
        base.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        return adapted(base, *arguments)

    monkeypatch.setattr(adapters, "adapted", rewriting)
    with pytest.raises(InputError, match="rewrites its base"):
        scores("flora", world.leaky_lora.target)


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_half_checkpoint_takes_its_own_size_once_for_adapter_and_base(tmp_path, stored):
    base = tiny.save(tiny.model().to(stored), tmp_path / "base")
    adapter = tiny.save(shaken(get_peft_model(plain.load(base), LoraConfig(r=1))), tmp_path / "adapter")
    models = Audit(adapter, None, RECORDS, cache=False).inputs.models
    weights = [
        getattr(each, "numbers", each) for model in (models.target, models.base) for each in model.module.parameters()
    ]
    taken = sum({each.data_ptr(): each.nbytes for each in weights}.values())
    assert taken < 1.03 * Path(base, "model.safetensors").stat().st_size


@pytest.mark.usefixtures("all_are_large")
def test_fp32_weights_in_a_bf16_checkpoint_are_not_rounded(tmp_path):
    module = shaken(tiny.model()).bfloat16()
    for layer in (module.lm_head, module.model.norm):
        shaken(layer.float())
    folder = tiny.save(module, tmp_path / "mixed")
    np.testing.assert_allclose(scores("loss", folder), -losses(plain.load(folder)), atol=1e-5)


@pytest.mark.usefixtures("all_are_large")
def test_a_held_model_in_half_precision_has_its_rounding_measured(world):
    audit = world.leaky_lora.audit(model={"dtype": "bfloat16"})
    [check] = [each for each in audit.health() if each.name == "precision_hides_nothing"]
    assert "scored again in fp32" in check.detail


def test_a_backward_pass_keeps_no_widened_weight():
    weight = HeldWeight(torch.randn(8, 4).bfloat16(), torch.float32, torch.device("cpu"))
    x, saved = torch.randn(2, 3, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.nn.functional.linear(x, weight).sum().backward()
    assert [type(each) for each in saved] == [HeldWeight]
    torch.testing.assert_close(x.grad[0, 0], weight.numbers.float().sum(0))
    with pytest.raises(RuntimeError, match="cannot be written to"):
        weight.add_(1)


def test_one_record_too_long_for_a_backward_pass_is_tried_with_its_activations_set_aside():
    x, tries = torch.ones(3, requires_grad=True), []

    def work(batch):
        tries.append(batch)
        if len(tries) == 1:
            raise torch.OutOfMemoryError
        return torch.autograd.grad((x * x).sum(), x)[0].tolist()

    assert list(in_batches([9], 100, work)) == [([0], [2.0] * 3)]


def as_mxfp4(weights):
    """Packs random 4-bit experts as gpt-oss does."""
    packed = {}
    for name, weight in weights.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            packed[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
        else:
            packed[name] = weight
    return packed


def as_fp8(weights):
    layers = [name for name in weights if name.endswith("proj.weight")]
    scales = {f"{name}_scale_inv": torch.full([size // 32 for size in weights[name].shape], 1 / 64) for name in layers}
    return weights | scales | {name: (weights[name] * 64).to(torch.float8_e4m3fn) for name in layers}


@pytest.mark.parametrize("large", [0, sizes.LARGE])
@pytest.mark.parametrize(
    ("family", "pack", "config"),
    [
        ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        ("llama", as_fp8, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    ],
)
def test_a_pre_quantised_base_is_counted_whole_and_unpacked(tmp_path, monkeypatch, large, family, pack, config):
    monkeypatch.setattr(sizes, "LARGE", large)
    original = families.model(family).bfloat16()
    base = tiny.save(original, tmp_path / "base")
    rewrite(tmp_path / "base/model.safetensors", pack)
    edit_config(base, quantization_config=config)
    assert Model(base).size().parameters == pytest.approx(original.num_parameters(), rel=0.01)
    module = shaken(get_peft_model(plain.load(base).float(), LoraConfig(target_modules=["q_proj"])))
    audit = Audit(tiny.save(module, tmp_path / "adapter"), base, RECORDS[:12], RECORDS[12:], cache=False)
    np.testing.assert_allclose(audit.membership("loss").member_scores, -losses(module)[:12], atol=1e-4)
    assert not audit.membership().not_run
    assert all(check.ok for check in audit.health() if check.name.startswith(("precision", "base_is")))


def test_torchtunes_shards_load(world, tmp_path):
    folder = Path(tiny.save(world.fresh(), tmp_path / "epoch_0", max_shard_size="300KB"))
    for path in folder.glob("model-*.safetensors"):
        path.rename(folder / f"ft-{path.name}")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"ft-model-'))
    np.testing.assert_allclose(scores("loss", folder), -losses(world.fresh()), atol=1e-5)
    index.unlink()
    with pytest.raises(InputError, match=r"no model\.safetensors\.index\.json"):
        Model(folder)


def test_what_mlx_wrote_gets_the_command_that_converts_it(world, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"model": world.base, "lora_parameters": {"rank": 8}}))
    save_file({"model.layers.0.self_attn.q_proj.lora_a": torch.ones(64, 8)}, tmp_path / "adapters.safetensors")
    quantised = tiny.save(world.fresh(), tmp_path / "4bit")
    edit_config(quantised, quantization={"group_size": 64, "bits": 4})
    for folder in (tmp_path, quantised):
        with pytest.raises(InputError, match=r"mlx_lm\.fuse --dequantize"):
            Model(folder)


def test_an_encoder_decoder_is_refused_by_its_kind(tmp_path):
    config = AutoConfig.for_model("t5", vocab_size=tiny.VOCABULARY, d_model=16, d_ff=16, num_layers=1)
    folder = tiny.save(AutoModelForSeq2SeqLM.from_config(config), tmp_path / "t5")
    with pytest.raises(InputError, match=r"encoder-decoder model \(t5\)"):
        Audit(folder, members=RECORDS, pretrained=True, cache=False).census()


def test_a_base_on_another_machine_says_to_set_base(world, tmp_path):
    folder = tiny.save(plain.load(world.base, world.leaky_lora.target), tmp_path / "adapter")
    edit_config(folder, "adapter_config.json", base_model_name_or_path="/mnt/training/llama")
    with pytest.raises(InputError, match=r"/mnt/training/llama.* Set `base`"):
        Audit(folder, members=RECORDS)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_folder_with_no_vocabulary_keeps_its_own_chat_template(world, tmp_path, file):
    folder = tiny.save(plain.load(world.base, world.leaky_lora.target), tmp_path / "adapter", with_tokenizer=False)
    before = Audit(folder, members=RECORDS).inputs.digests["target_tokenizer"]
    own = tiny.TEMPLATE.replace("<|", "[").replace("|>", "]")
    Path(folder, file).write_text(own if file.endswith("jinja") else json.dumps({"chat_template": own}))
    inputs = Audit(folder, members=RECORDS).inputs
    assert (inputs.models.target.tokenizer.chat_template, inputs.models.base.tokenizer.chat_template) == (
        own,
        tiny.TEMPLATE,
    )
    assert inputs.digests["target_tokenizer"] != before


def test_local_folders_need_no_network_even_if_they_name_a_kernel(world, tmp_path, monkeypatch):
    base = tiny.save(world.fresh(), tmp_path / "base")
    edit_config(base, attn_implementation="kernels-community/flash-attn2")
    folder = tiny.save(plain.load(world.base, world.leaky_lora.target), tmp_path / "adapter")
    reached = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: reached.append(address) or [])
    assert world.leaky_lora.audit(target=folder, base=base).membership("flora").auc.value > 0.9
    assert reached == []


def test_a_model_that_asks_for_a_kernel_from_the_hub_is_refused(world, monkeypatch):
    from transformers.integrations import hub_kernels

    monkeypatch.setattr(PreTrainedModel, "post_init", lambda _: hub_kernels.get_kernel("kernels-community/eetq"))
    with pytest.raises(InputError, match="download and run the kernel kernels-community/eetq"):
        scores("loss", world.base)
    with hub_kernels_refused(), pytest.raises(InputError, match="trust_remote_code"):
        pytest.importorskip("kernels").get_kernel("kernels-community/quantization-bitsandbytes")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.usefixtures("all_are_large")
def test_tensor_cores_give_the_scores_of_fp32(tmp_path):
    folder = tiny.save(shaken(tiny.model()).bfloat16(), tmp_path / "half")
    np.testing.assert_allclose(scores("loss", folder, model={"device": "cuda"}), -losses(plain.load(folder)), atol=2e-4)
    assert held._has_bf16_cores(torch.device("cuda:0")) == (torch.cuda.get_device_capability() >= (8, 0))
