import datetime
import json

import pytest

from pandora_audit import InputError
from pandora_audit.run.policy import Policy

TODAY = datetime.datetime.now(datetime.UTC).date()
DAY = datetime.timedelta(days=1)
POLICY = """
[[gates]]
attack = "flora"
metric = "auc"
below = 0.505
[gates.waiver]
up_to = {up_to}
until = {until}
owner = "Privacy office"
reason = "Internal <b>pilot</b>"
"""


@pytest.fixture
def audit(pytester, world):
    def run(subject=world.light_lora, up_to=0.9, until=TODAY + DAY, **changes):
        (pytester.path / "pandora-audit.toml").write_text(POLICY.format(up_to=up_to, until=until))
        result = pytester.runpytest("--privacy-audit", "--privacy-report=out", *subject.flags(**changes))
        return result, json.loads((pytester.path / "out/report.json").read_text())["verdict"]

    return run


def test_a_waiver_exits_0_and_never_reads_as_a_pass(audit, pytester):
    result, verdict = audit()
    result.assert_outcomes(xfailed=1)
    assert (result.ret, verdict, "PASS" in result.stdout.str()) == (0, "waived", False)
    result.stdout.fnmatch_lines(["*Privacy office accepts this up to 0.9*", "Privacy verdict: WAIVED"])
    header = (pytester.path / "out/report.html").read_text().partition("</header>")[0]
    assert all(words in header for words in ("under a waiver", "Privacy office", "Internal &lt;b&gt;pilot"))


@pytest.mark.parametrize(
    ("changes", "words"), [({"until": TODAY - DAY}, "ended on"), ({"up_to": 0.51}, "holds only while")]
)
def test_an_expired_waiver_or_a_figure_above_its_ceiling_exits_1(audit, changes, words):
    result, verdict = audit(**changes)
    assert (result.ret, verdict, words in result.stdout.str()) == (1, "fail", True)


def test_no_waiver_covers_a_failed_health_check(audit, world):
    result, _ = audit(target=world.base)
    assert (result.ret, "No waiver covers a failed health check" in result.stdout.str()) == (1, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"up_to": 0.6}, "above the gate's limit"),
        ({"up_to": 1}, "no ceiling"),
        ({"owner": " "}, "owner"),
        ({"until": None}, "until"),
    ],
)
def test_a_waiver_needs_a_ceiling_an_owner_and_an_end(change, words):
    waiver = {"up_to": 0.7, "until": TODAY, "owner": "Privacy office", "reason": "Pilot"} | change
    with pytest.raises(InputError, match=words):
        Policy.parse({"gates": [{"metric": "auc", "below": 0.65, "waiver": waiver}]}, "policy")
