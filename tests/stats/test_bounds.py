import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import roc_auc_score, roc_curve

from pandora_audit.stats import power
from pandora_audit.stats.estimate import fraction
from pandora_audit.stats.exposure import exposure_bits, mean_exposure
from pandora_audit.stats.roc import Roc

scores = st.lists(st.integers(-8, 8), min_size=2, max_size=40).map(lambda values: np.array(values, float))


def at_most_one_in_twenty(passes):
    """Whether the simulation is consistent with a true rate of at most 5%."""
    return stats.binomtest(sum(passes), len(passes), 0.05, alternative="greater").pvalue > 0.01


def test_tpr_bound_matches_the_worked_example():
    holdout = np.arange(300.0)
    assert Roc.of(holdout + 0.5, holdout).tpr(0.01).high == pytest.approx(0.037402, abs=1e-6)


@given(scores, scores)
def test_auc_is_scikit_learns_and_mirrors(members, holdout):
    ours = Roc.of(members, holdout).auc
    labels = [1] * len(members) + [0] * len(holdout)
    assert ours.value == pytest.approx(roc_auc_score(labels, np.r_[members, holdout]))
    assert ours.low == pytest.approx(1 - Roc.of(holdout, members).auc.high)
    assert ours == Roc.of(members * 3 + 1, holdout * 3 + 1).auc


@given(scores, scores, st.sampled_from([0.001, 0.01, 0.29, 0.9]))
def test_bounds_bracket_the_value(members, holdout, fpr):
    roc = Roc.of(members, holdout)
    for estimate in (roc.auc, roc.tpr(fpr), fraction(members > 0)):
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


@pytest.mark.parametrize("fpr", [0.001, 0.01, 0.29])
def test_tpr_is_the_step_value_in_any_row_order(fpr):
    rng = np.random.default_rng(0)
    members, holdout = rng.normal(1, 1, 250), rng.normal(0, 1, 100)
    fprs, tprs, _ = roc_curve([1] * 250 + [0] * 100, np.r_[members, holdout], drop_intermediate=False)
    assert Roc.of(members, holdout).tpr(fpr).value == tprs[fprs <= fpr].max()
    assert Roc.of(rng.permutation(members), rng.permutation(holdout)).tpr(fpr) == Roc.of(members, holdout).tpr(fpr)


def test_a_block_of_ties_at_the_top_does_not_read_as_zero():
    members, holdout = np.r_[np.ones(600), np.zeros(400)], np.r_[np.ones(30), np.zeros(970)]
    assert np.mean([Roc.of(members, holdout, seed=seed).tpr(0.01).value for seed in range(50)]) == pytest.approx(
        0.21, abs=0.03
    )


def test_edges():
    assert Roc.of(np.ones(20), np.zeros(50)).auc.low == pytest.approx(0.05 ** (1 / 20))
    assert fraction(np.zeros(299, bool)).high < 0.01 < fraction(np.zeros(298, bool)).high
    assert Roc.of(np.zeros(1), np.arange(9.0) - 4).auc.high == 1


@pytest.mark.parametrize(("m", "n"), [(100, 100), (2000, 300), (1000, 1000)])
def test_a_model_at_the_limit_rarely_passes(m, n):
    rng = np.random.default_rng(m + n)

    def draws(shift):
        return (Roc.of(rng.normal(shift, 1, m), rng.normal(0, 1, n)) for _ in range(1000))

    assert at_most_one_in_twenty([roc.auc.high < 0.65 for roc in draws(np.sqrt(2) * special.ndtri(0.65))])
    tprs = [roc.tpr(0.01) for roc in draws(special.ndtri(0.99) - special.ndtri(0.7))]
    assert at_most_one_in_twenty([tpr.high < 0.3 for tpr in tprs])
    assert at_most_one_in_twenty([tpr.low > 0.3 for tpr in tprs])
    assert at_most_one_in_twenty(
        [roc.tpr(0.01).high < 0.05 for roc in draws(special.ndtri(0.99) - special.ndtri(0.95))]
    )
    assert at_most_one_in_twenty([fraction(rng.random(m) < 0.01).high < 0.01 for _ in range(2000)])


def test_a_model_that_leaks_nothing_passes_given_enough_records():
    rng = np.random.default_rng(0)
    assert np.mean([Roc.of(*rng.normal(size=(2, 1000))).tpr(0.01).high < 0.05 for _ in range(200)]) > 0.97


def test_copies_within_a_group_tighten_no_bound():
    rng = np.random.default_rng(0)
    members, holdout, groups = rng.normal(0.3, 1, 400), rng.normal(0, 1, 400), np.repeat(np.arange(400), 5)
    single, copied = Roc.of(members, holdout), Roc(members[groups], holdout[groups], groups, groups)
    assert copied.auc.high == pytest.approx(single.auc.high)
    assert copied.tpr(0.01).high == pytest.approx(single.tpr(0.01).high)
    assert fraction(members[groups] > 2, groups) == fraction(members > 2)


def test_the_band_matches_a_plain_bootstrap():
    rng = np.random.default_rng(0)
    members, holdout = rng.normal(1, 1, 400), rng.normal(0, 1, 400)
    plain = [Roc.of(rng.choice(members, 400), rng.choice(holdout, 400)).steps[20] for _ in range(1000)]
    _, low, high = Roc.of(members, holdout).band(np.array([0.05]))
    assert [low[0], high[0]] == pytest.approx(np.quantile(plain, [0.025, 0.975]), abs=0.02)


def test_records_needed_grows_the_side_that_is_short():
    members, holdout = power.records_needed(power.tpr_bound(0.01, 0.01), 0.04, 2000, 50)
    assert members == 2000
    assert 100 < holdout < 400
    assert power.records_needed(power.fraction_bound(0), 0.01, 100, power.MOST_RECORDS)[0] in range(299, 340)
    assert power.records_needed(power.auc_bound(0.65), 0.65, 100, 100) is None


def test_exposure_averages_1_44_bits_by_chance_and_its_bound_holds():
    rng = np.random.default_rng(0)
    assert exposure_bits(rng.random(50_000), rng.random(50_000)).mean() == pytest.approx(1.44, abs=0.03)
    assert exposure_bits(np.array([-1.0]), rng.random(1024)) == 10
    assert at_most_one_in_twenty([mean_exposure(rng.random(20), rng.random(256)).high < 1.43 for _ in range(150)])
