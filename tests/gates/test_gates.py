import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import (
    Estimate,
    GateError,
    InputError,
    NotMeasurableError,
    assert_auc_below,
    assert_extractable_fraction_below,
    assert_ez_mia_auc_below,
    assert_flora_tpr_below,
    assert_leaks_less,
    assert_no_regression,
)
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.gates.baseline import REQUEST, Baseline, changes_since, entry_of, write_baseline
from pandora_audit.gates.regression import RegressionGate
from pandora_audit.gates.verdict import decide
from pandora_audit.records.recipe import Training
from pandora_audit.reports.schema import Report
from pandora_audit.support.stored import Check
from tests import tiny
from tests.people import words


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


@pytest.fixture(scope="module")
def steady(world):
    return lambda **changes: world.safe.audit(**{"members": world.many[:200], "holdout": world.unseen[:200], **changes})


@pytest.fixture(scope="module")
def baseline(steady, tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "baseline.json"
    write_baseline(path, {"safe": entry_of(steady().results(REQUEST))})
    return path


def test_no_change_passes_in_any_row_order_and_a_rise_fails(world, steady, baseline):
    assert assert_no_regression(steady(), baseline).value == 0
    shuffled = steady(members=random.Random(0).sample(world.many[:200], 200))
    assert assert_no_regression(shuffled, baseline).value == pytest.approx(0, abs=0.011)
    worse = tiny.train(world.fresh(), tiny.encode(world.many[:200]), epochs=4, rate=2e-3)
    with pytest.raises(GateError, match=r"^FAIL.*largest change from the baseline"):
        assert_no_regression(steady(target=worse, name="safe"), baseline)


def test_a_missing_or_incomparable_baseline_never_passes(world, steady, baseline, tmp_path):
    content = json.loads(baseline.read_text())
    (tmp_path / "newer.json").write_text(json.dumps(content | {"format": 99}))
    content["targets"]["safe"]["extracted"] = "AAAA"
    (tmp_path / "damaged.json").write_text(json.dumps(content))
    audit = steady()
    for subject, path, reason in [
        (audit, tmp_path / "absent.json", "There is no baseline"),
        (audit, tmp_path / "newer.json", "`format`"),
        (audit, tmp_path / "damaged.json", "is damaged"),
        (steady(members=world.many[1:201]), baseline, "other records"),
        (steady(name="other"), baseline, "no target named other"),
        (steady(reference=world.leaky.target), baseline, "another `reference`"),
        (steady(attacks={"min_k": {"k": 0.5}}), baseline, "another `attacks`"),
        (steady(data={"loss": "all"}), baseline, "another `loss`"),
        (steady(access="logits"), baseline, r"other attacks \(served_ensemble, update_trace\)"),
    ]:
        with pytest.raises(GateError, match=f"(?s)^INCONCLUSIVE.*{reason}"):
            assert_no_regression(subject, path)


def test_a_baseline_that_records_no_settings_still_compares(steady, baseline, tmp_path):
    content = json.loads(baseline.read_text())
    del content["targets"]["safe"]["settings"]
    (tmp_path / "first.json").write_text(json.dumps(content))
    assert assert_no_regression(steady(), tmp_path / "first.json").value == 0


def test_a_baseline_from_before_mimic_compares_on_the_attacks_that_it_has(steady, tmp_path):
    audit, path = steady(), tmp_path / "first.json"
    results = audit.results(replace(REQUEST, variants={"ensemble": {}}))
    attacks = {**results.membership.attacks, **results.variants}
    assert attacks["ensemble"].access == "logprobs"
    del attacks["mimic"], attacks["served_ensemble"]
    entry = entry_of(replace(results, membership=replace(results.membership, results=attacks)))
    path.write_text(json.dumps({"format": 1, "targets": {"safe": entry.model_dump(exclude={"stacked"})}}))
    gate = RegressionGate(baseline=str(path))
    figure = gate.read(audit.results(gate.request), None)
    assert assert_no_regression(audit, path).value == 0
    assert all(word in figure.basis[0] for word in ("The baseline lacks", "mimic", "served_ensemble"))


def test_a_baseline_of_the_papers_window_is_compared_on_that_window(world, tmp_path):
    """The model recites nine records in ten from their start, and some stretch of every one."""
    changed = zip(world.few[54:], words(6, 9, 110), strict=True)
    rows = [*world.few[:54], *(f"{start} {rest}" for start, rest in changed)]
    audit = world.leaky.audit(members=rows, access="logprobs", data={"max_length": 256})
    start = audit.results(replace(REQUEST, extraction=ExtractionOptions(window="start")))
    content = {"format": 1, "targets": {"leaky": entry_of(start).model_dump(exclude={"window"})}}
    (tmp_path / "first.json").write_text(json.dumps(content))
    assert audit.extraction().fraction.value > start.extraction.fraction.value + 0.05
    results = audit.results(RegressionGate(baseline=str(tmp_path / "first.json")).request)
    assert changes_since(str(tmp_path / "first.json"), results)["extractable fraction"].value == 0


def test_a_baseline_is_small_and_its_order_needs_the_whole_sample(world, steady, baseline):
    assert baseline.stat().st_size < 8000
    assert "row" not in baseline.read_text()
    ours, theirs = (steady(holdout=world.unseen[:count]).cohort().members.shuffle for count in (200, 199))
    assert sum(a == b for a, b in zip(ours, theirs, strict=True)) < 10


def test_an_unhealthy_audit_gives_no_baseline(world):
    with pytest.raises(NotMeasurableError, match="target_differs_from_base"):
        entry_of(world.leaky.audit(target=world.base).results(REQUEST))


def test_stored_files_of_format_1_still_open():
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    for name, kind in [("baseline.json", Baseline), ("report.json", Report), ("pandora-recipe.json", Training)]:
        content = json.loads((stored / name).read_text())
        assert kind.model_validate(content).model_dump(mode="json", exclude_unset=True) == content
    assert len(Canaries(stored / "canaries.json")) == 4
