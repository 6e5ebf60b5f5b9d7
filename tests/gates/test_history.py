"""A release against its baseline."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pandora_audit import GateError, NotMeasurableError, assert_no_regression
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.gates import baseline_format_1, pairing
from pandora_audit.gates.baseline import REQUEST, Baseline, entry_of, pack, write_baseline
from pandora_audit.gates.history import compare, curve_rises
from pandora_audit.gates.regression import RegressionGate
from pandora_audit.stats.roc import Roc
from tests import tiny
from tests.people import words


def as_format_1(results, name, path, *left_out):
    """Writes a baseline as the releases before format 2 did."""
    entry = entry_of(results).model_dump(exclude={"locks", "tags", *left_out}) | {"sample": results.records.fingerprint}
    for attack, result in results.membership.attacks.items():
        entry["attacks"][attack]["places"] = pack(baseline_format_1.places_of(result))
    entry["extracted"] = pack(baseline_format_1.extracted_members(results.extraction, results.records))
    path.write_text(json.dumps({"format": 1, "targets": {name: entry}}))


@pytest.fixture(scope="module")
def steady(world, shared_cache):
    usual = {"members": world.many[:200], "holdout": world.unseen[:200], "cache": shared_cache}
    return lambda **changes: world.safe.audit(**usual | changes)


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
        (steady(members=world.many[200:400], holdout=world.unseen[180:380]), baseline, "other records"),
        (steady(name="other"), baseline, "no target named other"),
        (steady(reference=world.leaky.target), baseline, "another `reference`"),
        (steady(attacks={"min_k": {"k": 0.5}}), baseline, "another `attacks`"),
        (steady(data={"loss": "all"}), baseline, "another `loss`"),
        (steady(access="logits"), baseline, r"other attacks \(served_ensemble, update_trace\)"),
    ]:
        with pytest.raises(GateError, match=f"(?s)^INCONCLUSIVE.*{reason}"):
            assert_no_regression(subject, path)


def test_a_baseline_that_records_no_settings_still_compares(world, steady, tmp_path):
    as_format_1(steady().results(REQUEST), "safe", tmp_path / "first.json", "settings")
    with pytest.raises(GateError, match="other records"):
        assert_no_regression(steady(members=world.many[1:201]), tmp_path / "first.json")
    assert assert_no_regression(steady(), tmp_path / "first.json").value == 0


def test_a_baseline_from_before_mimic_compares_on_the_attacks_that_it_has(steady, tmp_path):
    audit, path = steady(), tmp_path / "first.json"
    results = audit.results(replace(REQUEST, variants={"ensemble": {}}))
    attacks = {**results.membership.attacks, **results.variants}
    assert attacks["ensemble"].access == "logprobs"
    del attacks["mimic"], attacks["served_ensemble"]
    as_format_1(replace(results, membership=replace(results.membership, results=attacks)), "safe", path, "stacked")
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
    as_format_1(start, "leaky", tmp_path / "first.json", "window")
    assert audit.extraction().fraction.value > start.extraction.fraction.value + 0.05
    results = audit.results(RegressionGate(baseline=str(tmp_path / "first.json")).request)
    assert compare(str(tmp_path / "first.json"), results).rises["extractable fraction"].estimate.value == 0


def test_a_baseline_is_small_and_names_no_record(steady, baseline):
    content = baseline.read_text()
    assert (len(content) < 20_000, " row " in content) == (True, False)
    assert not any(each[:10] in content for each in steady().cohort().members.hashes)


def test_an_unhealthy_audit_gives_no_baseline(world):
    with pytest.raises(NotMeasurableError, match="target_differs_from_base"):
        entry_of(world.leaky.audit(target=world.base).results(REQUEST))


def test_the_same_model_passes_after_rows_are_added_and_removed(world, tmp_path):
    def audit(start, end, **changes):
        return world.safe.audit(
            members=world.many[start:end], holdout=world.unseen[start:end], access="logprobs", **changes
        )

    write_baseline(path := tmp_path / "baseline.json", {"safe": entry_of(audit(0, 1000).results(REQUEST))})
    assert "Compared on 1,900 records" in assert_no_regression(audit(50, 1100), path).details[0]
    worse = tiny.train(world.fresh(), tiny.encode(world.many[:1100]), epochs=4, rate=3e-3)
    with pytest.raises(GateError, match=r"^FAIL"):
        assert_no_regression(audit(0, 1100, target=worse, name="safe"), path)


def test_records_that_changed_sides_are_not_compared(world, tmp_path):
    write_baseline(tmp_path / "baseline.json", {"leaky": entry_of(world.leaky.audit().results(REQUEST))})
    mixed = world.leaky.audit(
        members=world.few[:30] + world.unseen_few[:30], holdout=world.few[30:] + world.unseen_few[30:]
    )
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*changed sides"):
        assert_no_regression(mixed, tmp_path / "baseline.json")


def test_only_most_of_the_sample_opens_the_tags():
    records = [random.Random(seed).randbytes(16) for seed in range(2400)]
    key, locks = pairing.lock(records[:2000])
    assert pairing.unlock(records[200:2200], locks) == key
    assert pairing.unlock(records[:500], locks) is None
    assert pairing.tags(records[:1], key) != pairing.tags(records[:1], pairing.lock(records[:2000])[0])


def test_writing_keeps_another_targets_entry_of_format_1(steady, tmp_path):
    as_format_1(results := steady().results(REQUEST), "safe", path := tmp_path / "baseline.json")
    write_baseline(path, {"other": entry_of(results)})
    assert (Baseline.read(str(path)).format, assert_no_regression(steady(), path).value) == (2, 0)


@pytest.mark.parametrize(
    ("shift", "rise", "least", "most"), [(2.33, 0, 18, 20), (0.3, 0, 18, 20), (2.33, 1, 0, 0), (0.3, 0.4, 0, 0)]
)
def test_equally_leaky_models_pass_and_a_leakier_one_does_not(shift, rise, least, most):
    """A shift of 2.33 is a TPR of 50%. Half of a score's variance is the record's own, and three attacks must pass."""
    rng, passed = np.random.default_rng(0), 0
    for _ in range(20):
        own = rng.normal(size=(3, 1, 2, 1000))
        scores = (own + rng.normal(size=(3, 2, 2, 1000))) / 2**0.5
        pairs = [(Roc.of(new[0] + shift + rise, new[1]), Roc.of(old[0] + shift, old[1])) for new, old in scores]
        passed += all(each.estimate.high < each.margin for pair in pairs for each in curve_rises(*pair).values())
    assert least <= passed <= most


def test_a_small_rise_in_extraction_is_held_to_a_small_margin(world, steady, baseline):
    rise = compare(str(baseline), steady().results(REQUEST)).rises["extractable fraction"]
    assert rise.estimate.high < rise.margin <= 0.025


def test_a_stored_baseline_of_format_2_still_finds_its_records(steady):
    stored = Path(__file__).parents[1] / "stored" / "format-2" / "baseline.json"
    gate = RegressionGate(baseline=str(stored))
    assert "Compared on 400 records" in gate.read(steady().results(gate.request), None).basis[0]
