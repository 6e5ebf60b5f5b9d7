"""The base is the model that the adapter was trained on, and a reference only adds to it."""

import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model

from benchmarks import plain
from pandora_audit import GateError, InputError, assert_auc_below
from pandora_audit.reports.coverage import coverage_lines
from pandora_audit.run.loop import findings_of
from tests import tiny


@pytest.mark.parametrize("live", ["", "target", "base"])
def test_a_base_with_other_weights_than_the_named_one_is_refused(world, live):
    target = plain.load(world.base, world.leaky_lora.target) if live == "target" else world.leaky_lora.target
    base = plain.load(world.safe.target) if live == "base" else world.safe.target
    with pytest.raises(InputError, match=r"was trained on .*base, but the base is .* other weights"):
        world.leaky_lora.audit(target=target, base=base).census()


def test_a_base_that_differs_in_one_norm_alone_is_refused(world, tmp_path):
    other = world.fresh()
    other.model.norm.weight.data[3] += 0.01
    with pytest.raises(InputError, match="other weights"):
        world.leaky_lora.audit(base=tiny.save(other, tmp_path)).census()


def test_the_same_weights_are_accepted_however_they_are_stored(world, tmp_path):
    copies = [
        shutil.copytree(world.base, tmp_path / "copy"),
        tiny.save(world.fresh(), tmp_path / "sharded", max_shard_size="100KB"),
        tiny.save(world.fresh().bfloat16(), tmp_path / "half"),
        world.fresh(),
    ]
    for base in copies:
        assert world.leaky_lora.audit(base=base).membership("flora").auc.value == 1


@pytest.mark.parametrize("named", ["/elsewhere/base", None])
def test_a_named_base_that_is_not_here_is_said_to_be_unchecked(world, tmp_path, named):
    config = shutil.copytree(world.leaky_lora.target, tmp_path / "adapter") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": named}))
    audit = world.leaky_lora.audit(target=config.parent)
    audit.membership("flora")
    assert "whether the base is the one that the adapter names" in coverage_lines(*findings_of([audit]))[1]


def test_a_reference_that_saw_the_members_cannot_hide_them_from_strongest(world):
    sides = {"members": world.many[:200], "holdout": world.unseen[:200], "access": "logprobs"}
    target = tiny.train(world.fresh(), tiny.encode(sides["members"]), epochs=2, rate=1e-3)
    twin = tiny.train(world.fresh(), tiny.encode(sides["members"]), epochs=2, rate=1.001e-3)
    alone, both = world.safe.audit(target=target, **sides), world.safe.audit(target=target, reference=twin, **sides)
    attacks = both.membership().attacks
    assert attacks["ez_mia"].auc == alone.membership("ez_mia").auc != attacks["ez_mia against the reference"].auc
    with pytest.raises(GateError, match=r"^FAIL"):
        assert_auc_below(both, 0.65)


@pytest.mark.parametrize(("saved", "depth", "share"), [(None, 1, 1), (None, 0.5, 0.6), (["embed_tokens"], 1, 0.667)])
def test_the_share_of_the_changed_weights_that_was_read(world, saved, depth, share):
    """The 14 linear layers have 81,920 weights, the last 8 of them 49,152, and the embeddings 40,960."""
    module = get_peft_model(world.fresh(), LoraConfig(target_modules="all-linear", modules_to_save=saved))
    tiny.train(module, tiny.encode(world.few), epochs=1, rate=1e-3)
    found = world.leaky.audit(target=module).membership("update_trace", depth=depth).weights_read
    assert found == pytest.approx(share, abs=0.001)
