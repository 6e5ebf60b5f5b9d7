import json

import numpy as np
import pytest
from typer.testing import CliRunner

from pandora_audit.cli.app import app
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.run.fail_fast import ALPHA, ROUNDS
from pandora_audit.stats.estimate import fraction
from pandora_audit.stats.roc import Roc
from tests.conftest import records_scored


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


@pytest.mark.parametrize(("shift", "recited", "least", "most"), [(0.53, 0.0099, 0, 0.005), (1.5, 0, 0.99, 1)])
def test_a_model_just_below_the_limits_is_hardly_ever_stopped(shift, recited, least, most):
    """A shift of 0.53 is AUC 0.646 and TPR 3.6%. All twelve attacks are that strong, and independent."""
    rng, runs, stops = np.random.default_rng(0), 200 if most < 1 else 20, 0
    for _ in range(runs):
        scores, hits = rng.normal(size=(12, 2, ROUNDS[-1])), rng.random(ROUNDS[-1]) < recited
        curves = (Roc.of(each[0, :count] + shift, each[1, :count]) for count in ROUNDS for each in scores)
        stops += any(fraction(hits[:count], alpha=ALPHA).low >= 0.01 for count in ROUNDS) or any(
            gate.lower_bound(curve, ALPHA) >= gate.below for curve in curves for gate in DEFAULT_GATES[:2]
        )
    assert least <= stops / runs <= most
