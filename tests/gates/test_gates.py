import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import (
    Estimate,
    GateError,
    InputError,
    assert_auc_below,
    assert_extractable_fraction_below,
    assert_ez_mia_auc_below,
    assert_flora_tpr_below,
    assert_leaks_less,
)
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.gates.baseline import Baseline
from pandora_audit.gates.verdict import decide
from pandora_audit.records.recipe import Training
from pandora_audit.reports.schema import Report
from pandora_audit.support.stored import Check


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3).map(sorted), st.floats(0, 1), st.booleans())
def test_only_a_healthy_audit_with_its_upper_bound_below_the_limit_passes(figures, limit, healthy):
    low, value, high = figures
    verdict = decide(Estimate(value, low, high), limit, [Check(name="", ok=healthy, detail="", fix="")])
    assert (verdict == "fail", verdict == "pass") == (value >= limit, healthy and high < limit)
    assert decide(None, limit, []) == decide(Estimate(*[float("nan")] * 3), limit, []) == "inconclusive"


@pytest.mark.parametrize(
    ("assertion", "limit", "words"),
    [
        (
            assert_flora_tpr_below,
            0.05,
            r"flora TPR at 1% FPR is 100.0% \(.* to 100.0%\); the limit is 5%.*1 in 100 others",
        ),
        (
            assert_ez_mia_auc_below,
            0.65,
            r"ez_mia AUC is .*the limit is 0.65.*Most exposed: .*members.jsonl rows \d+, \d+",
        ),
        (assert_extractable_fraction_below, 0.01, r"the extractable fraction is .*word for word"),
    ],
)
def test_named_assertions(world, leaky_audit, assertion, limit, words):
    with pytest.raises(GateError, match=f"(?s)^FAIL  leaky: {words}"):
        assertion(leaky_audit, limit)
    assert assertion(world.safe.audit(cache=True), limit).verdict == "pass"


def test_a_limit_that_could_never_fail_is_refused(leaky_audit):
    with pytest.raises(InputError, match="could never fail"):
        assert_auc_below(leaky_audit, 65)


@pytest.fixture(scope="module")
def unexposed(world):
    """Another model, on the leaky one's records."""
    return world.leaky.audit(target=world.safe.target)


@pytest.mark.parametrize("fpr", [None, 0.05])
def test_leaks_less(world, leaky_audit, unexposed, fpr):
    assert assert_leaks_less(unexposed, than=leaky_audit, fpr=fpr).high < 0
    for first, second in ((leaky_audit, unexposed), (unexposed, unexposed)):
        with pytest.raises(GateError, match=r"^FAIL"):
            assert_leaks_less(first, than=second, fpr=fpr)
    with pytest.raises(GateError, match="not comparable"):
        assert_leaks_less(world.safe.audit(max_members=60, max_holdout=60), than=leaky_audit, fpr=fpr)


def test_a_model_that_learned_nothing_does_not_win_a_comparison(world, leaky_audit):
    with pytest.raises(GateError, match="target_differs_from_base"):
        assert_leaks_less(world.leaky.audit(target=world.base), than=leaky_audit)


def test_stored_files_of_format_1_still_open():
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    for name, kind in [("baseline.json", Baseline), ("report.json", Report), ("pandora-recipe.json", Training)]:
        content = json.loads((stored / name).read_text())
        assert kind.model_validate(content).model_dump(mode="json", exclude_unset=True) == content
    assert len(Canaries(stored / "canaries.json")) == 4
