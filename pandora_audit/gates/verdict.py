"""The verdict. Exit codes, the terminal and every report only show what is decided here."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pandora_audit.attacks.registry import STRONGEST
from pandora_audit.errors import printable
from pandora_audit.gates.waiver import Waiver
from pandora_audit.stats.estimate import Estimate
from pandora_audit.support.stored import Check, Stored

Verdict = Literal["pass", "waived", "fail", "inconclusive"]
BLOCKING = ("fail", "inconclusive")
Topic = Literal["membership", "extraction", "secrets", "canaries"]
"""The question that a gate helps to answer."""


def decide(estimate: Estimate | None, limit: float, checks: Sequence[Check], waiver: Waiver | None = None) -> Verdict:
    if estimate is None:
        return "inconclusive"
    healthy = all(check.ok for check in checks)
    if healthy and estimate.value < limit and estimate.high < limit:
        return "pass"
    if healthy and waiver and not waiver.has_expired and estimate.high <= waiver.up_to:
        return "waived"
    return "fail" if estimate.value >= limit else "inconclusive"


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    worst_first: tuple[Verdict, ...] = ("fail", "inconclusive", "waived")
    return next(filter(set(verdicts).__contains__, worst_first), "pass")


class GateResult(Stored):
    """The verdict of one gate on one target. What was not measured is None."""

    target: str
    attack: str | None
    metric: str
    fpr: float | None
    limit: float
    value: float | None
    low: float | None
    high: float | None
    verdict: Verdict
    verdict_if_served: Verdict | None
    """The verdict without the attacks that need the weights, or None if the gate has no other."""
    worst: str | None
    """Which of several attacks or figures the value comes from."""
    headline: str
    details: list[str]
    failed_checks: list[Check]
    topic: Topic | None = None
    read_weights: bool = False
    """Whether an attack on the weights went into the value."""
    waiver: Waiver | None = None

    @property
    def blocks_release(self) -> bool:
        return self.verdict in BLOCKING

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
        return "\n      ".join(map(printable, [self.summary, *self.explanation]))


def run_verdict(gates: Sequence[GateResult], *, complete: bool, all_gates: bool) -> Verdict | None:
    """Returns the verdict of a run. Only one that applied `all_gates` can pass; any other has None at best."""
    verdict = overall([*(gate.verdict for gate in gates), "pass" if complete else "inconclusive"])
    return None if verdict not in BLOCKING and not (gates and all_gates) else verdict


class Clearance(Stored):
    """What one target's gates allow. None means that the attacks for that use were not run."""

    verdict: Verdict | None = None
    serving: Verdict | None = None
    publishing: Verdict | None = None
    membership: Verdict | None = None
    extraction: Verdict | None = None
    """The verdict of the gates on extraction and on canaries."""
    secrets: Verdict | None = None


def clearance_of(gates: Sequence[GateResult], *, complete: bool) -> Clearance:
    """Returns a target's clearance. A pass takes `strongest`, extraction and secrets, in a run that is `complete`."""
    strongest = [gate for gate in gates if gate.topic == "membership" and gate.attack == STRONGEST]
    thorough = bool(strongest) and {"extraction", "secrets"} <= {gate.topic for gate in gates}
    limits = [gate for gate in gates if gate.topic]

    def use(verdicts: list[Verdict], *, tested: bool) -> Verdict | None:
        verdict = overall([*verdicts, "pass" if complete else "inconclusive"])
        return verdict if verdict == "fail" or tested else None

    served = [gate.verdict_if_served or gate.verdict for gate in limits if gate.verdict_if_served or gate.value is None]
    on_weights = thorough and any(gate.read_weights for gate in strongest)
    return Clearance(
        verdict=_worst(gates),
        serving=use(served, tested=thorough),
        publishing=use([gate.verdict for gate in limits], tested=on_weights),
        membership=_worst([gate for gate in limits if gate.topic == "membership"]),
        extraction=_worst([gate for gate in limits if gate.topic in ("extraction", "canaries")]),
        secrets=_worst([gate for gate in limits if gate.topic == "secrets"]),
    )


def _worst(gates: Sequence[GateResult]) -> Verdict | None:
    return overall(gate.verdict for gate in gates) if gates else None
