"""Each way of setting an audit up wrongly either fails or names its cause. None passes."""

import tempfile

import pytest
import torch
from peft import PeftModel

from benchmarks import plain
from pandora_audit import GateError, assert_auc_below, assert_extractable_fraction_below, assert_tpr_below
from tests import tiny


def result_of(assertion, *arguments, **options):
    try:
        return assertion(*arguments, **options)
    except GateError as error:
        return error.result


def failed(audit, attack="flora"):
    result = result_of(assert_auc_below, audit, 0.999, attack=attack)
    assert result.verdict != "pass"
    return {check.name for check in result.failed_checks}


@pytest.fixture
def small(world):
    return lambda **changes: world.safe.audit(**{"members": world.many[:200], "holdout": world.unseen[:200], **changes})


def test_a_sound_audit_passes_every_check(small):
    assert len(small().health()) == 6
    assert assert_auc_below(small(), 0.65).failed_checks == []


@pytest.mark.parametrize("form", ["adapter", "live", "merged"])
def test_half_precision_cannot_round_a_leak_away(world, tmp_path, form):
    def in_half(adapter):
        if form == "live":
            return world.leaky.audit(target=PeftModel.from_pretrained(world.fresh().bfloat16(), adapter))
        if form == "merged":
            adapter = tiny.save(plain.load(world.base, adapter).merge_and_unload(), tempfile.mkdtemp(dir=tmp_path))
        return world.leaky.audit(target=adapter, model={"dtype": "bfloat16"})

    faint = plain.load(world.base, world.leaky_lora.target)
    for name, weight in faint.named_parameters():
        weight.data *= 3e-4 if "lora_B" in name else 1
    folder = tiny.save(faint, tmp_path / "faint")
    exact, rounded = world.leaky.audit(target=folder), in_half(folder)
    assert exact.membership("ez_mia").auc.value > max(0.75, rounded.membership("ez_mia").auc.value + 0.1)
    assert "precision_hides_nothing" in failed(rounded)
    assert {weight.dtype for weight in rounded.inputs.models.base.module.parameters()} == {torch.bfloat16}
    assert [check.ok for check in in_half(world.leaky_lora.target).health() if "precision" in check.name] == [True]


def test_a_live_base_in_half_precision_is_checked_too(world):
    audit = world.leaky.audit(base=(world.fresh().bfloat16(), tiny.tokenizer()))
    assert [check.ok for check in audit.health() if check.name == "precision_hides_nothing"] == [True]


def test_target_equals_base(world):
    assert {"target_differs_from_base", "scores_vary"} <= failed(world.leaky.audit(target=world.base))


def test_the_members_are_not_what_was_trained(world):
    assert failed(world.leaky.audit(members=world.many[:60])) == {"members_were_learned"}


def test_swapped_files(world):
    swapped = world.leaky.audit(members=world.leaky.holdout, holdout=world.leaky.members)
    assert {"files_are_not_swapped", "attack_is_not_inverted"} <= failed(swapped)
    assert result_of(assert_extractable_fraction_below, swapped, 0.5).verdict == "inconclusive"


def test_overlap_is_left_out_and_is_inconclusive_when_there_is_much(world, small):
    few = small(members=world.many, max_members=200, holdout=world.unseen[:200] + world.many[-5:])
    assert assert_auc_below(few, 0.65, attack="flora").verdict == "pass"
    assert (few.cohort().holdout.counts.overlapping, len(few.membership("loss").holdout_scores)) == (5, 200)
    assert failed(small(holdout=world.unseen[:150] + world.many[:50])) == {"holdout_is_unseen"}
    assert "holdout_is_unseen" in failed(world.leaky.audit(holdout=world.leaky.members))


def test_groups_are_kept_apart_and_counted(world, small):
    def rows(texts, first):
        return [{"text": text, "patient": first + place // 10} for place, text in enumerate(texts[:200])]

    grouped = {"members": rows(world.many, 0), "data": {"group": "patient"}}
    assert failed(small(holdout=rows(world.unseen, 15), **grouped)) == {"groups_are_apart"}
    apart = small(holdout=rows(world.unseen, 100), **grouped)
    assert apart.cohort().members.counts.independent == 20
    assert apart.extraction().fraction.high > 0.13 > small().extraction().fraction.high


def test_the_blind_check(small):
    assert "blind" in failed(small(holdout=tiny.texts(200, 9, 36)))


def test_too_few_records_for_the_blind_check_block_the_pass(world, small):
    assert "blind" in failed(small(holdout=world.unseen[:9]))


def test_too_many_unusable_rows(world, small):
    assert failed(small(members=world.many[:200] + [""] * 100)) == {"usable_rows"}


def test_with_no_holdout_extraction_runs_and_membership_is_inconclusive(world):
    audit = world.leaky.audit(holdout=None)
    membership = result_of(assert_auc_below, audit, 0.65)
    assert (membership.verdict, membership.value) == ("inconclusive", None)
    assert "needs `holdout`" in membership.message
    assert result_of(assert_extractable_fraction_below, audit, 0.01).verdict == "fail"


def test_a_forgotten_base_drops_no_attack_silently(world, small):
    assert failed(small(base=None), "strongest") == {"every_attack_ran"}
    assert assert_auc_below(small(base=None, pretrained=True), 0.65).verdict == "pass"
    assert result_of(assert_auc_below, world.leaky.audit(base=None), 0.65).verdict == "fail"


def test_too_few_records_say_how_many_more(world):
    result = result_of(assert_tpr_below, world.safe.audit(max_holdout=60), 0.03, attack="flora")
    assert result.verdict == "inconclusive"
    assert "can certify only a limit above" in result.message
    assert "more holdout records (raise `max_holdout`)" in result.message
