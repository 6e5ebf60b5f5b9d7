import copy
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from pandora_audit import GateError, Model, assert_auc_below
from pandora_audit.models.local import student
from pandora_audit.models.local.gradients import forward_with_slope
from pandora_audit.stats.roc import Roc
from tests import tiny
from tests.models.ngram import Ngram


@pytest.fixture(scope="module")
def adapter(world):
    """Most of what it learned is how common each word is."""
    torch.manual_seed(0)
    module = get_peft_model(world.fresh(), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    tiny.train(module, tiny.encode(world.many[:400]), epochs=4, rate=1e-3)
    return world.subject("served_lora", module, world.many[:400], world.unseen[:400], with_tokenizer=False)


@pytest.fixture(scope="module")
def served(adapter):
    return adapter.audit(access="logprobs")


@pytest.fixture
def students(monkeypatch):
    """The sequences that each student was fitted on, and those that it scored."""
    calls, imitate = [], student.imitate

    def noting(network, lessons, sequences, fit):
        calls.append(({each.span[0].tobytes() for each in lessons}, {ids.tobytes() for ids in sequences}))
        return imitate(network, lessons, sequences, fit)

    monkeypatch.setattr(student, "imitate", noting)
    return calls


def test_it_finds_from_log_probabilities_what_the_other_attacks_miss(served):
    attacks = dict(served.membership().attacks)
    mimic, ensemble = attacks.pop("mimic"), attacks.pop("ensemble")
    assert (mimic.access, ensemble.access) == ("logprobs", "logprobs")
    assert mimic.auc.low > max(each.auc.high for each in attacks.values())
    assert ensemble.auc.value > mimic.auc.value - 0.01


def test_the_stack_follows_access_and_serving_keeps_a_figure_of_its_own(adapter):
    attacks = adapter.audit().membership().attacks
    assert (attacks["ensemble"].access, attacks["served_ensemble"].access) == ("weights", "logits")
    assert attacks["ensemble"].auc.value > max(each.auc.value for each in attacks.values()) - 0.01
    expected = adapter.audit(access="logits").membership().attacks
    assert "served_ensemble" not in expected
    np.testing.assert_array_equal(attacks["served_ensemble"].member_scores, expected["ensemble"].member_scores)


def test_halves_of_a_holdout_average_chance_although_records_share_a_student(world, adapter):
    audit = adapter.audit(members=world.unseen[:300], holdout=world.unseen[300:600])
    result = audit.membership("mimic")
    scores = np.concatenate([result.member_scores, result.holdout_scores])
    halves = (np.random.default_rng(seed).permutation(600) < 300 for seed in range(100))
    aucs = [Roc.of(scores[half], scores[~half]).auc for half in halves]
    assert result.auc.low < 0.5 < result.auc.high
    assert np.mean([each.value for each in aucs]) == pytest.approx(0.5, abs=0.01)
    assert sum(each.low > 0.5 for each in aucs) <= 10


def test_no_student_scores_a_record_or_a_group_that_it_saw(world, adapter, students):
    texts = [*world.many[:60], *world.unseen[:60]]
    rows = [{"text": text, "customer": index // 3} for index, text in enumerate(texts)]
    adapter.audit(members=rows[:60], holdout=rows[60:], data={"group": "customer"}).membership("mimic")
    customer = {np.array(ids).tobytes(): index // 3 for index, ids in enumerate(tiny.encode(texts))}
    assert sorted(customer[ids] for _, scored in students for ids in scored) == sorted(customer.values())
    for fitted, scored in students:
        assert {customer[ids] for ids in fitted} == set(range(40)) - {customer[ids] for ids in scored}


def test_the_figures_repeat_in_any_row_order_and_a_live_base_is_left_as_it_was(world, adapter):
    base = world.fresh()
    before, state = copy.deepcopy(base.state_dict()), torch.get_rng_state()
    first, second = (
        adapter.audit(base=base, members=world.many[:50][::step], holdout=world.unseen[:50]).membership("mimic")
        for step in (1, -1)
    )
    np.testing.assert_allclose(first.member_scores, second.member_scores[::-1], atol=2e-3)
    assert all(torch.equal(weight, before[name]) for name, weight in base.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in base.parameters())
    assert not any(layer._forward_hooks for layer in base.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_broken_run_keeps_the_student_that_had_finished(adapter, students, tmp_path):
    def audit():
        return adapter.audit(max_members=40, max_holdout=40, cache=tmp_path)

    expected = audit().membership("mimic").member_scores
    shutil.rmtree(tmp_path / "results")
    next(tmp_path.glob("students-*/*")).unlink()
    np.testing.assert_array_equal(audit().membership("mimic").member_scores, expected)
    assert len(students) == 3


def test_chats_share_their_students_between_masks_and_run_a_system_prompt_once(world, students):
    system = {"role": "system", "content": tiny.texts(1, 9, 80)[0]}
    rows = [{"messages": [system, *turns]} for turns in tiny.chats(160, 1)]
    sequences = tiny.tokenizer().apply_chat_template([row["messages"] for row in rows[:80]], return_dict=False)
    base, lengths = world.fresh(), []
    target = tiny.train(world.fresh(), sequences, epochs=8, rate=2e-3)
    audit = world.leaky.audit(target=target, base=base, members=rows[:80], holdout=rows[80:], data={"max_length": 256})
    audit.cohort()
    base.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    result = audit.membership("mimic")
    assert result.auc.value > 0.8
    assert (len(result.readings) > 1, len(students)) == (True, 2)
    assert sum(lengths) < 2 * 160 * (len(sequences[0]) - 60)


def test_it_works_on_a_quantised_base(adapter, served):
    quantised = adapter.audit(model={"quantization": "nf4"})
    assert quantised.membership("mimic").auc.value > quantised.membership("flora").auc.value + 0.04


def test_records_longer_than_the_context_are_scored_to_their_end(world):
    members, holdout = tiny.texts(20, 1, 300), tiny.texts(20, 2, 300)
    target = tiny.train(world.fresh(), [ids[-128:] for ids in tiny.encode(members)], epochs=15, rate=4e-3)
    assert world.leaky.audit(target=target, members=members, holdout=holdout).membership("mimic").auc.value > 0.8


@pytest.mark.parametrize("attack", ["strongest", "ensemble"])
def test_a_base_that_cannot_be_tuned_blocks_the_pass(world, attack):
    models = {"target": Ngram(world.many, order=1), "base": Ngram(world.few, order=1)}
    audit = world.safe.audit(**models, max_members=200, max_holdout=200, access="logprobs")
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*mimic could not run.*No student can be fitted"):
        assert_auc_below(audit, 0.9, attack=attack)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_pull_on_the_true_token_and_on_the_first_choice_has_autograds_gradient(family):
    """Gemma's logits are capped, so its head goes by autograd and not in tiles."""
    module, ids = tiny.model(family, vocab_size=2500, initializer_range=0.2), np.arange(5, 25) * 97
    wanted = -torch.rand(19, 2) * 10
    with Model(module).network.running(gradients=True) as network:
        spans = [(ids, np.arange(1, 20))]
        hidden, slope = forward_with_slope(network, spans, pull=lambda rows, found, _: wanted[rows] - found)
        log_probs = network.head.logits(hidden.requires_grad_()[0]).log_softmax(1)
        found = torch.stack([log_probs[range(19), ids[1:]], log_probs.amax(1)], 1)
        np.testing.assert_allclose(
            slope, torch.autograd.grad((found - wanted).square().sum() / 2, hidden)[0], atol=1e-3
        )
