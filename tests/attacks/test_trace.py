from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from benchmarks import plain
from pandora_audit import GateError, assert_auc_below
from pandora_audit.attacks.gradient_store import GradientStore
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.attacks.trace import compare
from pandora_audit.attacks.trace_reach import Reach
from pandora_audit.models.interface import Size
from pandora_audit.models.kernels import product
from pandora_audit.models.update import Update
from pandora_audit.stats.folds import cross_fit
from pandora_audit.stats.roc import Roc
from tests import tiny
from tests.attacks.notes import notes


@pytest.fixture(scope="module")
def light(world):
    return world.light_lora.audit()


def test_the_weights_tell_what_the_outputs_do_not(light):
    attacks = light.membership().attacks
    assert attacks["update_trace"].auc.low > max(each.auc.high for each in attacks.values() if each.access != "weights")


def test_members_that_nearly_repeat_each_other_do_not_hide_each_other(world):
    members = [f"{text} {word}" for text in world.many[:50] for word in tiny.WORDS[:4]]
    module = get_peft_model(world.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tiny.train(module, tiny.encode(members), epochs=1, rate=2e-4)
    audit = world.leaky.audit(target=module, members=members, holdout=[f"{text} badan" for text in world.unseen[:200]])
    assert audit.membership("update_trace").auc.value > 0.9


def test_a_long_shared_opening_is_run_once_at_no_cost_to_the_trace(world, monkeypatch):
    [opening] = tiny.texts(1, 9, 80)
    members, holdout = ([f"{opening} {text}" for text in side[:100]] for side in (world.many, world.unseen))
    module = get_peft_model(world.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tiny.train(module, tiny.encode(members), epochs=3, rate=2e-4, loss_from=[82] * 100)
    audit = world.leaky.audit(target=module, members=members, holdout=holdout)
    audit.cohort()
    lengths = []
    module.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    shared = audit.membership("update_trace").auc.value
    assert sum(lengths) < 200 * 50
    monkeypatch.setattr("pandora_audit.models.local.update_gradients._SHARED_TOKENS", 1000)
    unshared = world.leaky.audit(target=module, members=members, holdout=holdout).membership("update_trace").auc.value
    assert shared > max(0.62, unshared - 0.03)


def test_merging_hides_nothing(world, light, tmp_path):
    merged = plain.load(world.base, world.light_lora.target).merge_and_unload()
    expected = light.membership("update_trace").auc.value
    for target, within in [
        (plain.load(world.base, world.light_lora.target), 0.002),
        (tiny.save(merged, tmp_path / "fp32"), 0.002),
        # This update is so slight that rounding to bf16 really does erase part of it.
        (tiny.save(merged.bfloat16(), tmp_path / "bf16"), 0.15),
    ]:
        assert world.light_lora.audit(target=target).membership("update_trace").auc.value == pytest.approx(
            expected, abs=within
        )


def test_half_precision_does_not_round_an_adapter_into_its_base(world, light):
    half = world.light_lora.audit(model={"dtype": "bfloat16"})
    assert half.membership("update_trace").auc.value == pytest.approx(
        light.membership("update_trace").auc.value, abs=0.02
    )


def test_the_update_and_its_gradients_are_what_autograd_gives(world, light):
    updates = light.inputs.models.target.find_updates(light.inputs.models.base, rank=32).updates
    assert [update.basis.shape[1] for update in updates] == [16] * 14
    halfway, merged = world.fresh(), plain.load(world.base, world.light_lora.target).merge_and_unload()
    for ours, theirs in zip(halfway.parameters(), merged.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.5)
    ids = torch.tensor(tiny.encode(world.few[:1]))
    (halfway(ids, labels=ids).loss * (ids.shape[1] - 1)).backward()
    spans = [(ids[0].numpy(), np.arange(1, ids.shape[1])), (ids[0].numpy(), np.arange(1, 9))]
    updates = Reach(depth=1).marked(updates)
    [(places, gradients)] = light.inputs.models.target.update_gradients(updates, spans, strength=0.5)
    for update, gradient in zip(updates, gradients, strict=True):
        expected = halfway.get_submodule(update.layer.lstrip(".")).weight.grad
        for ours, side in zip(gradient, [(expected @ update.basis).T, update.outputs.T @ expected], strict=True):
            np.testing.assert_allclose(ours[places.index(0)], side, atol=2e-3 * float(side.abs().max()))


def test_only_the_first_block_adapted_and_a_second_one_untouched(world):
    module = get_peft_model(world.fresh(), LoraConfig(r=16, target_modules=["up_proj", "down_proj"]))
    for name, weight in module.named_parameters():
        weight.requires_grad &= "layers.0" in name
    tiny.train(module, tiny.encode(world.few), epochs=10, rate=2e-3)
    assert world.leaky.audit(target=module).membership("update_trace").auc.value > 0.8


def test_an_update_that_cannot_be_traced_is_never_dropped_silently(world):
    module = get_peft_model(plain.load(world.base), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(GateError, match=r"(?s)INCONCLUSIVE.*update_trace could not run.*No linear layer"):
        assert_auc_below(world.safe.audit(target=module, max_members=200, max_holdout=200), 0.9)


@pytest.mark.parametrize("name", ["update_trace", "ensemble"])
def test_two_halves_of_a_holdout_average_chance(world, name):
    evidence = world.light_lora.audit(members=world.unseen[:150], holdout=world.unseen[150:300]).readings[0].evidence
    learner, aucs = ATTACKS[name].outcome(evidence, np.arange(300), ATTACKS[name].options({})), []
    for seed in range(20):
        labels = np.random.default_rng(seed).permutation(300) < 150
        scores = cross_fit(learner, labels, np.arange(300), seed=seed)
        aucs.append(Roc.of(scores[labels], scores[~labels]).auc.value)
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.02)


def test_a_wide_layer_is_read_a_slab_at_a_time_and_zeros_give_no_nan():
    torch.manual_seed(0)
    gradients = torch.randn(80, 32, 2500) * 1e8
    slabs = GradientStore([-gradients[:20].sum(0), torch.zeros(2, 9)])
    slabs.add([gradients, torch.zeros(80, 2, 9)])
    found = compare(slabs, np.arange(80)[::-1].copy(), 40, 40, product)
    scores = found.scores(np.arange(40), np.zeros(40, bool), np.arange(40, 80))[::-1]
    assert max(slab.shape[-1] for slab, _ in slabs.read(np.arange(2))) <= 1024
    assert Roc.of(scores[:20], scores[20:]).auc.value > 0.95


def test_a_learning_curve_limits_what_is_known(light):
    curve = light.learning_curve("update_trace", [10, 480])
    assert curve[10].auc.value < curve[480].auc.value == pytest.approx(light.membership("update_trace").auc.value)


def llama_updates(width, middle, blocks, rank=16):
    """The shapes of an adapter on every linear layer of a Llama with grouped keys and values."""
    shapes = [(width, width), (width, width // 4), (width, width // 4), (width, width)]
    shapes += [(width, middle), (width, middle), (middle, width)]
    factors = {size: torch.randn(size, rank) for size in (width, width // 4, middle)}
    return [Update(str(n), None, factors[i], factors[o]) for n, (i, o) in enumerate(shapes * blocks)]


@pytest.mark.parametrize(
    ("shape", "parameters", "layers"), [((4096, 14_336, 32), 8 * 10**9, 75), ((8192, 28_672, 80), 70 * 10**9, 162)]
)
def test_the_reach_follows_a_large_model_within_the_disks_bound(shape, parameters, layers):
    models = SimpleNamespace(target=SimpleNamespace(size=lambda: Size(parameters=parameters)))
    reach = Reach.suiting(SimpleNamespace(models=models, shift=1.0, tokens=range(3000)))
    read = [update for update in reach.marked(llama_updates(*shape)) if update.is_read]
    numbers = sum(side.numel() for update in read for side in update.sides)
    assert len(read) >= layers
    assert 15e9 < 2 * 3000 * numbers <= 16e9


def test_a_part_of_each_layer_still_shows_the_trace_and_the_share_read_says_so(light):
    whole, part = (light.membership("update_trace", depth=1, coordinates=count) for count in (10**6, 12_000))
    assert 0 < part.weights_read < whole.weights_read == 1
    assert part.auc.low > 0.7


def test_a_large_update_of_templated_notes_is_traced(world):
    """The base knows none of these words, so the update is large and mostly the template."""
    members, holdout = notes(300)[::2], notes(300)[1::2]
    target = tiny.train(world.fresh(), tiny.encode(members), epochs=12, rate=3e-3)
    audit = world.leaky.audit(target=target, members=members, holdout=holdout)
    adaptive, fixed = (audit.membership("update_trace", adaptive=each).auc.value for each in (True, False))
    assert adaptive > max(0.65, fixed + 0.05)


def test_an_attacker_who_knows_no_members_learns_from_the_holdout_alone(light, monkeypatch):
    known = []

    def noting(store, rows, count, *rest):
        known.append(set(rows[:count].tolist()))
        return compare(store, rows, count, *rest)

    monkeypatch.setattr("pandora_audit.attacks.trace.compare", noting)
    result = light.membership("update_trace", strength=0.3)
    assert list(map(len, known)) == [600] * 2 + [240] * 10
    assert len(set().union(*known[2:])) == 300
    assert 0.65 < result.without_members.auc.value < result.auc.value + 0.02


def test_the_store_gives_back_each_row_however_the_batches_fall():
    gradients = torch.randn(300, 3, 1500) * torch.logspace(-8, 8, 300)[:, None, None]
    store, wanted = GradientStore([torch.zeros(3, 1500)]), np.random.default_rng(0).permutation(300)[:200]
    for batch in gradients.split([1, 127, 5, 167]):
        store.add([batch])
    found = torch.cat([slab.clone() for slab, _ in store.read(wanted)], 2)
    assert ((found - gradients[wanted]).norm(dim=(1, 2)) / gradients[wanted].norm(dim=(1, 2))).max() < 1e-3
