import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import NotMeasurableError
from pandora_audit.stats.blind import blind_auc, blind_limit
from pandora_audit.stats.folds import cross_fit
from pandora_audit.stats.paired import auc_change, fraction_change, strongest_change, tpr_change
from pandora_audit.stats.roc import Roc
from tests import tiny


def curve(rng, shift, size=300):
    return Roc.of(rng.normal(shift, 1, size), rng.normal(0, 1, size))


@pytest.mark.parametrize("change", [auc_change, tpr_change(0.01)])
def test_a_model_equals_itself_and_a_real_rise_shows(change):
    rng = np.random.default_rng(0)
    old = curve(rng, 0.5)
    assert change(old, old, 0.05).high == 0
    assert change(Roc.of(old.members + 1.5, old.holdout), old, 0.05).low > 0.05


def test_fraction_change_counts_gains_against_losses():
    old, new = np.arange(1000) < 100, (np.arange(1000) >= 50) & (np.arange(1000) < 300)
    change = fraction_change(new, old, np.arange(1000))
    assert 0.1 < change.low < change.value == pytest.approx(0.15)


def test_equal_models_are_rarely_called_different_however_many_attacks_there_are():
    rng = np.random.default_rng(0)
    claims = [
        strongest_change([curve(rng, 1, 150)], [curve(rng, 1, 150) for _ in range(8)], auc_change).high < 0
        for _ in range(300)
    ]
    assert np.mean(claims) <= 0.05
    assert strongest_change([curve(rng, 0), curve(rng, 0.2)], [curve(rng, 0), curve(rng, 1)], auc_change).high < 0


@given(st.integers(0, 100), st.integers(1, 4))
def test_each_record_is_scored_once_by_a_fit_without_its_group(seed, size):
    groups, labels = np.arange(120) // size, np.arange(120) < 48
    scored = []

    def learner(fit, known, test):
        assert not set(groups[fit]) & set(groups[test])
        assert list(known) == list(labels[fit])
        scored.extend(test)
        return test * 2.0

    assert list(cross_fit(learner, labels, groups, seed=seed)) == list(np.arange(120) * 2.0)
    assert sorted(scored) == list(range(120))


def test_too_few_groups_cannot_be_fitted():
    with pytest.raises(NotMeasurableError, match="one side has 3"):
        cross_fit(None, np.arange(60) < 30, np.arange(60) // 10, seed=0)


@pytest.mark.parametrize(
    ("others", "fires"),
    [
        (tiny.texts(200, 2), False),
        (tiny.texts(200, 2, 36), True),
        ([f"{text} 2024" for text in tiny.texts(200, 2, 29)], True),
    ],
)
def test_the_blind_check_sees_length_and_dates_but_not_a_random_split(others, fires):
    labels, groups = np.arange(400) < 200, np.arange(400)
    assert (blind_auc(tiny.texts(200, 1) + others, labels, groups, seed=0) > blind_limit(labels, groups)) == fires


def test_cross_fitted_scores_on_noise_claim_a_signal_no_more_than_one_time_in_twenty():
    rng, rows = np.random.default_rng(0), np.arange(200)
    labels, claims = rows % 2 == 0, np.zeros(2)
    for seed in range(600):
        table = rng.normal(size=(200, 20))
        scores = cross_fit(
            lambda fit, known, test, table=table: table[test] @ (table[fit].T @ (known - 0.5)), labels, rows, seed=seed
        )
        for cross_fitted in (False, True):
            claims[int(cross_fitted)] += (
                Roc(scores[labels], scores[~labels], rows[:100], rows[:100], 0, cross_fitted).auc.low > 0.5
            )
    assert claims[1] / 600 <= 0.06 < claims[0] / 600
