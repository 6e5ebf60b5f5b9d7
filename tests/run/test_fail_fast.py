import json

import numpy as np
import pytest
from typer.testing import CliRunner

from pandora_audit.audit.part import Part
from pandora_audit.cli.app import app
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.models.local import update_gradients
from pandora_audit.run.fail_fast import ROUNDS
from pandora_audit.stats.estimate import fraction
from pandora_audit.stats.roc import Roc
from tests import tiny
from tests.conftest import records_scored
from tests.people import words


def test_a_reciter_stops_in_the_first_round_and_the_full_run_reuses_it(pytester, world, own_cache):
    result = pytester.runpytest("--privacy-audit", "-x", "--privacy-report=out", *world.leaky.flags())
    result.assert_outcomes(failed=1, skipped=2)
    result.stdout.fnmatch_lines(["This report is partial*after 16 of up to 60 members*", "Privacy verdict: FAIL"])
    assert (result.ret, records_scored(own_cache)) == (1, [32, 32])
    assert json.loads((pytester.path / "out/report.json").read_text())["targets"][0]["members"]["audited"] == 16
    world.leaky.audit(cache=True).membership("loss")
    assert records_scored(own_cache) == [120, 120]


def test_a_pass_takes_the_whole_sample(world, tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
    gate = '[[gates]]\nattack = "ez_mia"\nmetric = "auc"\nbelow = 0.65\n'
    gate += '[[gates]]\nmetric = "extractable_fraction"\nbelow = 0.01'
    (tmp_path / "pandora-audit.toml").write_text(f"max_members = 400\nmax_holdout = 400\n{gate}")
    passed, failed = (
        CliRunner().invoke(app, ["run", "--fail-fast", *each.flags("--")]) for each in (world.safe, world.leaky)
    )
    assert (passed.exit_code, "(400 of 1,200)" in passed.output, "partial" in passed.output) == (0, True, False)
    assert (failed.exit_code, "partial" in failed.output) == (1, True)


@pytest.fixture
def traced(monkeypatch):
    """How many records each call took gradients of."""
    counts, take = [], update_gradients.update_gradients

    def counting(network, updates, spans, **options):
        counts.append(len(spans))
        return take(network, updates, spans, **options)

    monkeypatch.setattr(update_gradients, "update_gradients", counting)
    return counts


def test_an_adapter_stops_on_its_weights_with_few_records_scored(pytester, world, own_cache, traced):
    result = pytester.runpytest("--privacy-audit", "-x", "--privacy-report=out", *world.light_lora.flags())
    result.stdout.fnmatch_lines(["FAIL*update_trace AUC*", "This report is partial*health checks are of 16 members*"])
    [target] = json.loads((pytester.path / "out/report.json").read_text())["targets"]
    assert (result.ret, records_scored(own_cache), sum(traced)) == (1, [32, 32], 2 * target["members"]["audited"])
    assert 0 < target["member_loss"] < 10
    result.stdout.no_fnmatch_line("*Serve the model*")  # `mimic` has not run


def test_rounds_that_stop_nothing_take_no_gradient_twice_and_change_no_figure(world, tmp_path, monkeypatch, traced):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pandora-audit.toml").write_text('[[gates]]\nattack = "update_trace"\nmetric = "auc"\nbelow = 0.999')
    figures = []
    for flags in (["--fail-fast"], []):
        CliRunner().invoke(app, ["run", *flags, "--no-cache", "--report=out", *world.light_lora.flags("--")])
        figures.append(json.loads((tmp_path / "out/report.json").read_text())["gates"][0]["value"])
    assert traced == [128, 64, 408, 600]
    assert figures[0] == pytest.approx(figures[1], abs=1e-3)


def test_a_template_of_some_rows_is_no_recital_in_a_small_round(world):
    """A third of the rows end alike, which is a template in the sample but not in 16 of its records."""
    [ending] = words(1, 5, 40)
    rows = [f"{text} {ending}" if row % 3 == 0 else text for row, text in enumerate(tiny.texts(300, 6, 20))]
    target = tiny.train(world.fresh(), tiny.encode(rows), epochs=8, rate=4e-3)
    audit = world.leaky.audit(target=target, members=rows)
    alone = world.leaky.audit(target=target, members=rows[:16], probe_repeated=0)
    found = [each.extraction().fraction.value for each in (audit, Part(audit, 16), alone)]
    assert found[1] == 0 <= found[0] < 0.01 < found[2]


@pytest.mark.parametrize(("shift", "recited", "least", "most"), [(0.544, 0.0099, 0, 0.009), (1.5, 0, 0.99, 1)])
def test_a_model_just_below_the_limits_is_hardly_ever_stopped(shift, recited, least, most):
    """A shift of 0.544 is AUC 0.6498 and TPR 3.7%. Every attack is that strong in every round, and independent."""
    rng, runs = np.random.default_rng(0), 300 if most < 1 else 20

    def stops(this, scores, hits):
        attacks = scores[:1] if this.traces else scores[1:]
        curves = (Roc.of(each[0, : this.records] + shift, each[1, : this.records]) for each in attacks)
        return (not this.traces and fraction(hits[: this.records], alpha=this.alpha).low >= 0.01) or any(
            gate.lower_bound(curve, this.alpha) >= gate.below for curve in curves for gate in DEFAULT_GATES[:2]
        )

    models = ((rng.normal(size=(9, 2, 320)), rng.random(320) < recited) for _ in range(runs))
    assert least <= np.mean([any(stops(this, *model) for this in ROUNDS) for model in models]) <= most
