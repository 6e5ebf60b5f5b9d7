"""The paths for CUDA and MPS, on simulated devices."""

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from benchmarks import plain
from pandora_audit import Audit, AuditError, InputError, Model
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.models.decoding import GREEDY
from pandora_audit.models.local import placement, sizes
from pandora_audit.models.options import ModelOptions
from pandora_audit.run import forecast
from tests import tiny
from tests.models.simulated_gpu import place_of, simulated

MEMBERS, HOLDOUT = tiny.texts(10, 1, 10), tiny.texts(10, 2, 10)
CHECKPOINT_BYTES = 330_000
MACHINES = {
    "one GPU": ("cuda", 10**10),
    "two GPUs": ("cuda", CHECKPOINT_BYTES * 3 // 4, CHECKPOINT_BYTES * 9 // 8),
    "offload": ("cuda", CHECKPOINT_BYTES * 3 // 4),
    "a Mac": ("mps", 10**10),
}
ATTACKS = {
    "loss": {},
    "mimic": {},
    "update_trace": {"depth": 1},
    "grad_norm": {},
    "logreg": {},
    "mope": {"copies": 1},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A bf16 base with an untied head, an adapter on it, and a full fine-tune."""
    folder = tmp_path_factory.mktemp("devices")
    base = tiny.save(tiny.model(initializer_range=0.1).bfloat16(), folder / "base")
    adapter = get_peft_model(plain.load(base), LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    tiny.train(adapter, tiny.encode(MEMBERS), epochs=6, rate=4e-3)
    found = {"base": base, "adapter": tiny.save(adapter, folder / "adapter")}
    return found | {"full": tiny.save(adapter.merge_and_unload().bfloat16(), folder / "full")}


def audit_of(target, base=None, **options):
    return Audit(target, base, MEMBERS, HOLDOUT, cache=False, data={"max_length": 64}, **options)


def figures(audit, attacks=ATTACKS):
    found = {name: audit.membership(name, **ATTACKS[name]).member_scores for name in attacks}
    prefixes = list(np.array(tiny.encode(MEMBERS[:2]))[:, :4])
    model, rng = audit.inputs.models.target, np.random.default_rng(0)
    found["draws"] = np.stack([drawn for _, drawn in model.generate(GREEDY, prefixes, [3, 3], 2, rng)])
    found["chances"] = [chance for _, chance in model.suffix_probabilities(GREEDY, prefixes, [2, 2])]
    return found


def assert_alike(found, expected):
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=0.02 * np.std(expected[name]) + 1e-6, err_msg=name)


@pytest.fixture(scope="module")
def on_the_cpu(saved):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "LARGE", 0)
        return figures(audit_of(saved["adapter"]))


@pytest.fixture
def loads(monkeypatch):
    """The keywords of each `from_pretrained`."""
    calls, original = [], PreTrainedModel.from_pretrained.__func__

    def counted(cls, *args, **options):
        calls.append(options)
        return original(cls, *args, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(counted))
    return calls


def test_the_simulation_catches_what_a_device_would():
    with simulated("cuda", 10**6, 10**6) as simulation:
        first, second = torch.ones(2, device="cuda:0"), torch.ones(2).to("cuda:1")
        for other in (second, torch.ones(2)):
            with pytest.raises(RuntimeError, match="was given tensors on"):
                first + other
        with pytest.raises(TypeError, match="cannot become an array"):
            first.numpy()
        assert (float(first.sum()), first.cpu().numpy().sum(), simulation.waits) == (2, 2, 2)
    with simulated("mps", 10**6), pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device="mps").double()


@pytest.mark.parametrize("machine", MACHINES)
def test_every_attack_gives_the_figures_of_the_cpu(saved, on_the_cpu, machine, loads, monkeypatch):
    monkeypatch.setattr(sizes, "LARGE", 0)
    with simulated(*MACHINES[machine]) as simulation:
        audit = audit_of(saved["adapter"])
        found = figures(audit)
        weights = audit.inputs.models.target.module.parameters()
        used = {place_of(weight.numbers) for weight in weights if hasattr(weight, "numbers")}
    assert_alike(found, on_the_cpu)
    assert used == {*simulation.capacity, *[torch.device("cpu")] * (machine == "offload")}
    assert any("were offloaded" in notice for notice in audit.notices()) == (machine == "offload")
    assert [(each["device_map"], each["use_kernels"]) for each in loads] == [({"": "cpu"}, False)]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_small_model_is_widened_on_the_cpu_and_then_moved(saved, on_the_cpu, kind, loads):
    with simulated(kind, 10**10):
        audit = audit_of(saved["adapter"])
        found = figures(audit, ["loss", "grad_norm"])
        assert audit.inputs.models.target.module.device.type == kind
    assert_alike(found, on_the_cpu)
    assert [each["device_map"] for each in loads] == [{"": "cpu"}]


def test_two_models_take_turns_on_a_device_and_load_once_each(saved, loads):
    expected = figures(audit_of(saved["full"], saved["base"]), ["mimic", "update_trace"])
    loads.clear()
    with simulated("cuda", 2 * CHECKPOINT_BYTES):
        audit = audit_of(saved["full"], saved["base"])
        assert_alike(figures(audit, ["mimic", "update_trace"]), expected)
    assert (len(loads), audit.notices()) == (2, [])


def test_a_live_model_that_accelerate_spread_over_two_gpus(saved):
    expected = figures(audit_of(saved["full"], saved["base"]), ["loss", "update_trace", "grad_norm"])
    with simulated("cuda", 10**10, 10**10):
        first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
        spread = dispatch_model(plain.load(saved["full"]), first | {"model.layers.1": 1, "model.norm": 1, "lm_head": 1})
        assert_alike(figures(audit_of(spread, saved["base"]), ["loss", "update_trace", "grad_norm"]), expected)


@pytest.mark.parametrize("attack", ["loss", "update_trace", "grad_norm"])
def test_the_host_does_not_wait_for_each_record(saved, attack, monkeypatch):
    monkeypatch.setattr(sizes, "LARGE", 0)
    waits = []
    for count in (10, 40):
        with simulated("cuda", 10**10) as simulation:
            rows = [{"input_ids": ids[:12], "labels": ids[:12]} for ids in tiny.encode(tiny.texts(2 * count, 3))]
            Audit(saved["adapter"], None, rows[:count], rows[count:], cache=False).membership(attack)
        waits.append(simulation.waits)
    assert waits[1] - waits[0] < 10


@pytest.mark.parametrize(
    ("device", "rank", "ranks", "expected"),
    [
        ("auto", 0, 1, [0, 1, 2, 3]),
        ("cuda:1", 0, 1, [1]),
        ("cuda", 1, 2, [1, 3]),
        ("auto", 3, 4, [3]),
        ("auto", 5, 8, [1]),
    ],
)
def test_a_process_keeps_to_its_own_gpus(saved, monkeypatch, device, rank, ranks, expected):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with simulated("cuda", *[CHECKPOINT_BYTES * 3] * 4):
        spec = Model(saved["base"], options=ModelOptions(device=device)).spec
        assert [each.index for each in placement.devices_for(spec)] == expected


def test_weights_that_cannot_be_held_are_spread_by_accelerate_but_never_offloaded(saved):
    spec = Model(saved["base"], options=ModelOptions(fast_kernels=False)).spec
    with simulated("cuda", *[CHECKPOINT_BYTES * 2] * 2):
        assert list(placement.device_map(spec)["max_memory"]) == [0, 1]
    with simulated("cuda", CHECKPOINT_BYTES * 2), pytest.raises(InputError, match="there is room for"):
        placement.device_map(spec)


def test_running_out_of_memory_while_loading_is_said(saved, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", full)
    with pytest.raises(AuditError, match="Out of memory while loading"):
        audit_of(saved["adapter"]).membership("loss")


@pytest.mark.parametrize(("machine", "words"), [("one GPU", "so it fits."), ("offload", "will be offloaded")])
def test_plan_says_beforehand_whether_it_fits(saved, machine, words, loads, monkeypatch):
    monkeypatch.setattr(forecast, "product_rate", lambda *_, **__: 1e12)
    with simulated(*MACHINES[machine]):
        *_, memory = forecast.forecast(audit_of(saved["adapter"]), DEFAULT_GATES)
    assert (words in memory, "cuda:0" in memory, loads) == (True, True, [])
