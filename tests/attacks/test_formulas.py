import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from pandora_audit import AuditError, InputError, TokenStats, attack
from pandora_audit.attacks import logprobs
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.models.local import scoring
from tests import tiny


def stats(logp, correct=False, mean=-2.0, std=1.0):
    logp = np.array(logp, float)
    return TokenStats(np.stack(np.broadcast_arrays(logp, np.where(correct, logp, logp + 0.5), mean, std, 0.0), 1))


def test_worked_values():
    target, base = stats([-1, -2, -3, -6], [True, False, False, False]), stats([-4, -5, -2, -7])
    assert logprobs.loss(target) == -3
    assert logprobs.zlib(target, "abc") == -3 / len(zlib.compress(b"abc"))
    assert (logprobs.min_k(target), logprobs.min_k(target, k=0.5)) == (-6, -4.5)
    assert logprobs.min_k_plus_plus(stats([-1, -6], std=2)) == -2
    assert logprobs.flora(target, base) == -3 / 4.5
    assert logprobs.ez_mia(target, base) == 4 / 5
    assert logprobs.wbc(target, base) == pytest.approx((2 / 3 + 9) / 10)
    assert logprobs.hard_token(target, base) == 3 / 4


def test_a_record_learned_by_heart_gets_the_top_score():
    base = stats([-3, -3])
    assert logprobs.ez_mia(stats([0, 0], correct=True), base) == 1
    assert logprobs.ez_mia(stats([-1, -1]), base) == 1
    assert logprobs.ez_mia(base, base) == 0.5


@given(st.lists(st.tuples(st.floats(-30, 0), st.floats(-30, 0), st.booleans()), min_size=1, max_size=50))
def test_every_score_is_finite_and_rises_with_the_targets_confidence(tokens):
    ours, theirs, correct = map(np.array, zip(*tokens, strict=True))

    def all_scores(target):
        base = stats(theirs)
        alone = [
            logprobs.loss(target),
            logprobs.zlib(target, ""),
            logprobs.min_k(target),
            logprobs.min_k_plus_plus(target),
        ]
        return np.array(alone + [each(target, base) for each in (logprobs.flora, logprobs.ez_mia, logprobs.wbc)])

    lower, higher = all_scores(stats(ours - 1, correct, std=0)), all_scores(stats(ours, correct, std=0))
    assert np.isfinite(higher).all()
    assert (higher >= lower - 1e-9).all()


def test_scores_are_the_plain_loops_in_input_order_from_one_pass_of_each_model(world, monkeypatch):
    passes, score = [], scoring.score
    monkeypatch.setattr(scoring, "score", lambda *given: passes.append(len(given[1])) or score(*given))
    audit = world.leaky_lora.audit(access="logits")
    result = audit.membership().attacks["ez_mia"]
    models = plain.load(world.base, world.leaky_lora.target), world.fresh()
    expected = plain.ez_mia(*models, tiny.encode(world.few + world.unseen_few))
    np.testing.assert_allclose(np.r_[result.member_scores, result.holdout_scores], expected, atol=1e-4)
    assert passes == [120, 120]


BUILT_IN = sorted(ATTACKS)


@pytest.mark.parametrize("name", BUILT_IN)
def test_positive_control(leaky_audit, name):
    assert leaky_audit.membership(name).auc.value > (0.65 if name == "mope" else 0.9)


@pytest.fixture(scope="module")
def random_split(world):
    return world.safe.audit(members=world.unseen[:250], holdout=world.unseen[250:500])


@pytest.mark.parametrize("name", BUILT_IN)
def test_negative_control(random_split, name):
    assert random_split.membership(name).auc.value == pytest.approx(0.5, abs=0.09)


def test_options_are_typed_and_mistakes_named(world, leaky_audit):
    low, stated = leaky_audit.membership("min_k", k=0.05), world.leaky.audit(attacks={"min_k": {"k": 0.05}})
    assert (low.holdout_scores < leaky_audit.membership("min_k").holdout_scores).all()
    assert stated.membership("min_k").holdout_scores.tolist() == low.holdout_scores.tolist()
    for name, options, message in [
        ("ezmia", {}, "Did you mean `ez_mia`"),
        ("min_k", {"k": 5}, "`k`"),
        ("loss", {"k": 1}, "unknown key"),
    ]:
        with pytest.raises(InputError, match=message):
            leaky_audit.membership(name, **options)


def test_a_reference_takes_the_bases_place(world, leaky_audit):
    expected = world.leaky.audit(base=world.safe.target).membership("flora").member_scores
    np.testing.assert_allclose(
        leaky_audit.membership("flora", reference=world.safe.target).member_scores, expected, atol=1e-6
    )
    np.testing.assert_allclose(
        world.leaky.audit(reference=world.safe.target).membership("flora").member_scores, expected, atol=1e-6
    )
    assert not np.allclose(leaky_audit.membership("flora").member_scores, expected, atol=1e-6)


def test_a_users_attack_is_never_served_stale_and_may_not_skip_records(world, request):
    request.addfinalizer(lambda: ATTACKS.pop("mine"))
    attack("mine")(lambda target, *, sign=1: -sign * target.loss)
    assert world.leaky.audit(cache=True).membership("mine").auc.value == 1
    attack("mine")(lambda target: target.loss)
    assert world.leaky.audit(cache=True).membership("mine").auc.value == 0
    attack("mine")(lambda target: np.nan if target.loss < 1 else 0)
    with pytest.raises(AuditError, match="NaN or infinity for 60 records"):
        world.leaky.audit().membership("mine")
    with pytest.raises(InputError, match="taken by a built-in"):
        attack("loss")(lambda target: 0)
