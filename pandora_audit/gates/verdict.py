"""The verdict. Exit codes, the terminal and every report only show what is decided here."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pandora_audit.gates.gate import Metric
from pandora_audit.results import Check, Stored
from pandora_audit.stats.estimate import Estimate

Verdict = Literal["pass", "fail", "inconclusive"]


def decide(estimate: Estimate | None, limit: float, checks: Sequence[Check]) -> Verdict:
    if estimate is not None and estimate.value >= limit:
        return "fail"
    return "pass" if estimate is not None and estimate.high < limit and all(c.ok for c in checks) else "inconclusive"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    found = set(verdicts)
    return "fail" if "fail" in found else "inconclusive" if "inconclusive" in found else "pass"


class GateResult(Stored):
    """What was not measured is None."""

    target: str
    attack: str | None
    metric: Metric
    fpr: float | None
    limit: float
    value: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    verdict_if_served: Verdict | None
    """Without the attacks that need the weights. None if the gate has no other."""
    worst: str | None
    """Which of several attacks or figures the value comes from."""
    headline: str
    details: list[str]
    failed_checks: list[Check]

    @property
    def explanation(self) -> list[str]:
        return self.details + [
            f"Health check {each.name} failed. {each.detail} {each.fix}" for each in self.failed_checks
        ]

    @property
    def summary(self) -> str:
        return f"{self.verdict.upper()}  {self.target}: {self.headline}"

    @property
    def message(self) -> str:
        return "\n      ".join([self.summary, *self.explanation])
