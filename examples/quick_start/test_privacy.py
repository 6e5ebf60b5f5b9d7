"""Limits of your own, beside the default gates."""

from pandora_audit import assert_extractable_fraction_below, assert_ez_mia_auc_below, assert_flora_tpr_below


def test_flora(privacy_audit):
    assert_flora_tpr_below(privacy_audit, 0.05, fpr=0.01)


def test_ez_mia(privacy_audit):
    assert_ez_mia_auc_below(privacy_audit, 0.65)


def test_short_prompts_recover_nothing(privacy_audit):
    assert_extractable_fraction_below(privacy_audit, 0.01, window="start", prefix_tokens=8, suffix_tokens=25)
