"""What every kind of gate has in common."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from pandora_audit.audit.results import RecordCounts, Request, Results
from pandora_audit.gates.verdict import GateResult, Topic, Verdict, decide
from pandora_audit.gates.waiver import Waiver
from pandora_audit.gates.wording import Unit
from pandora_audit.stats.estimate import Estimate
from pandora_audit.support.settings import Settings
from pandora_audit.support.stored import Check


def _can_fail(limit: float) -> float:
    if limit >= 1:
        raise ValueError("this is a share, so 1% is 0.01, and a limit of 1 or more could never fail")
    return limit


ShareLimit = Annotated[float, Field(gt=0, strict=True), AfterValidator(_can_fail)]


@dataclass(frozen=True)
class Figure:
    """The figure that a gate limits, with the words to say about it."""

    estimate: Estimate | None
    subject: str
    if_failed: list[str] = field(default_factory=list)
    basis: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    served: Estimate | None = None
    """The same figure without the attacks that need the weights."""
    worst: str | None = None
    """Which of several attacks or figures the value comes from."""
    more_records: str = ""
    """Which records would settle the gate, if its upper bound alone is over the limit."""
    read_weights: bool = False
    headline: str = ""
    """Words to take the place of the usual "is so much; the limit is so much"."""
    limit: float | None = None
    """The limit that suits this figure, if the gate has several."""


class Gate(Settings):
    """One `[[gates]]` table of a policy, or one assertion. Each kind is a subclass, listed in `registry.KINDS`."""

    metric: ClassVar[str]
    unit: ClassVar[Unit]
    topic: ClassVar[Topic | None] = None
    target: str | None = None
    """The one target that it applies to, or None for every target."""
    waiver: Waiver | None = None

    @model_validator(mode="after")
    def _waiver_has_a_ceiling(self) -> Self:
        if self.waiver and self.waiver.up_to < self.limit:
            raise ValueError("a waiver's `up_to` must lie above the gate's limit")
        if self.waiver and self.waiver.up_to >= self.unit.most:
            raise ValueError(f"this figure is at most {self.unit.most:g}, so a waiver `up_to` that has no ceiling")
        return self

    @property
    @abstractmethod
    def limit(self) -> float: ...

    @property
    @abstractmethod
    def request(self) -> Request:
        """The measurements that `read` needs."""

    @abstractmethod
    def read(self, results: Results, other: Results | None) -> Figure:
        """Picks the gate's figure out of the results. `other` are those of the target that it is `compared_with`."""

    @property
    def attack_and_fpr(self) -> tuple[str | None, float | None]:
        return None, None

    @property
    def compared_with(self) -> str | None:
        return None

    @property
    def label(self) -> str:
        attack, fpr = self.attack_and_fpr
        return "-".join(str(part) for part in (attack, self.metric, fpr, self.compared_with) if part is not None)

    def anchored(self, folder: Path) -> Self:
        """Returns the gate with its relative paths starting at the policy's folder."""
        return self

    def check_names(self) -> None:
        """Raises on an unknown attack. This comes after parsing, since a conftest may register attacks later."""

    def clearly_fails(self, results: Results, alpha: float) -> bool:
        """Returns whether a part of the sample shows, with this chance of error, that the limit is broken."""
        return False

    def outlook(self, counts: RecordCounts) -> str | None:
        """Says whether so many records could pass a model that leaks nothing."""
        return None

    def judge(self, target: str, figure: Figure, health: list[Check]) -> GateResult:
        estimate, limit, unit, checks = (
            figure.estimate,
            figure.limit or self.limit,
            self.unit,
            [*health, *figure.checks],
        )
        verdict = decide(estimate, limit, checks, self.waiver)
        headline, details = f"{figure.subject} was not measured", figure.basis
        if estimate:
            headline = (
                figure.headline or f"{figure.subject} is {unit.bounded(estimate)}; the limit is {unit.limit(limit)}"
            )
            if estimate.value >= limit:
                details = figure.if_failed + details
            elif estimate.high >= limit:
                certified = f"These records can certify only a limit above {unit.figure(estimate.high)}."
                details = [f"{certified} {figure.more_records}".strip(), *details]
        details = [*self._about_the_waiver(verdict, checks), *details]
        attack, fpr = self.attack_and_fpr
        return GateResult(
            target=target,
            attack=attack,
            metric=self.metric,
            fpr=fpr,
            limit=limit,
            **(vars(estimate) if estimate else dict.fromkeys(["value", "low", "high"])),
            verdict=verdict,
            verdict_if_served=decide(figure.served, limit, checks, self.waiver) if figure.served else None,
            worst=figure.worst,
            headline=headline,
            details=details,
            failed_checks=[check for check in checks if not check.ok],
            topic=self.topic,
            read_weights=figure.read_weights,
            waiver=self.waiver,
        )

    def _about_the_waiver(self, verdict: Verdict, checks: list[Check]) -> list[str]:
        if (waiver := self.waiver) is None or verdict == "pass":
            return []
        ceiling = self.unit.limit(waiver.up_to)
        if verdict == "waived":
            return [f"{waiver.owner} accepts this up to {ceiling}, until {waiver.until}. The reason: {waiver.reason}"]
        if waiver.has_expired:
            return [f"The waiver of {waiver.owner} ended on {waiver.until}."]
        if not all(check.ok for check in checks):
            return ["No waiver covers a failed health check."]
        return [f"The waiver of {waiver.owner} holds only while the upper bound is at most {ceiling}."]
