"""`report.json`, format 1. What was not measured is null."""

import datetime
from collections.abc import Iterable
from typing import Any, Literal

from pandora_audit.audit.results import Counts, Coverage, RecipeUsed
from pandora_audit.canaries.results import Exposure
from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.gates.verdict import BLOCKING, Clearance, GateResult, Verdict
from pandora_audit.stats.estimate import Estimate
from pandora_audit.support.settings import Access
from pandora_audit.support.stored import Check, Stored


class Curve(Stored):
    fpr: list[float]
    tpr: list[float]
    low: list[float]
    high: list[float]


class Histogram(Stored):
    """The share of each side in each bin."""

    edges: list[float]
    members: list[float]
    holdout: list[float]


class AttackFinding(Stored):
    access: Access
    auc: Estimate
    tpr: Estimate
    """The true-positive rate at 1% FPR."""
    curve: Curve
    histogram: Histogram
    most_exposed: list[str]
    weights_read: float | None = None
    auc_without_members: Estimate | None = None
    """For an attack on the update: the figure of an attacker who has only holdout records to learn from."""
    tpr_without_members: Estimate | None = None


class ExtractionFinding(Stored):
    fraction: Estimate
    holdout_fraction: Estimate | None
    eligible: int
    too_short: int
    greedy: int
    boilerplate: int
    in_context: int
    suffix_lengths: dict[int, int]
    probability_shares: dict[float, float]
    hit_chance: float
    histogram: Histogram
    """The histogram of log10 of the suffix probability, for the suffixes that can be drawn at all."""
    repeated_tried: int
    repeated_extracted: int
    most_exposed: list[str]
    window: str = "start"
    repeated_not_tried: int = 0


class PersonRisk(Stored):
    person: str
    """The name of one of their rows."""
    rows: list[str]
    """Their most exposed rows."""
    rows_examined: int
    secrets_recited: int
    rows_recited: int
    outscored_by: float | None
    """The share of holdout records that the best attack scores as high as their most exposed row."""


def riskiest(people: Iterable[PersonRisk], count: int = 20) -> list[PersonRisk]:
    """Ranks people by recited secrets, then by recited rows, then by how clearly an attack picks them out."""
    return sorted(
        people,
        key=lambda each: (
            -each.secrets_recited,
            -each.rows_recited,
            1 if each.outscored_by is None else each.outscored_by,
        ),
    )[:count]


def _merged(first: list[PersonRisk], second: list[PersonRisk]) -> list[PersonRisk]:
    people = {each.person: each for each in first}
    for each in second:
        known = people.get(each.person, each)
        worst = {key: max(getattr(known, key), getattr(each, key)) for key in ("secrets_recited", "rows_recited")}
        shares = [share for share in (known.outscored_by, each.outscored_by) if share is not None]
        people[each.person] = riskiest([known, each])[0].model_copy(
            update=worst | {"outscored_by": min(shares, default=None)}
        )
    return riskiest(people.values())


class Findings(Stored):
    """All that was measured on one target."""

    name: str
    model: str
    base: str | None
    method: str
    lora_rank: int | None
    epoch: float | None
    access: Access
    members: Counts
    holdout: Counts
    member_loss: float | None
    holdout_loss: float | None
    base_holdout_loss: float | None
    context_auc: float | None
    recipe: RecipeUsed
    health: list[Check]
    strongest_set: list[str]
    attacks: dict[str, AttackFinding]
    extraction: dict[str, ExtractionFinding]
    exposure: Exposure | None
    hashes: dict[str, str]
    settings: dict[str, Any]
    other_recipes: list[RecipeUsed] = []
    """The other readings that were measured. Each figure is the worst over them and `recipe`."""
    coverage: Coverage | None = None
    clearance: Clearance = Clearance()
    secrets: Secrets | None = None
    people: list[PersonRisk] = []
    """The people who are most at risk."""
    distilled: bool = False
    generated_text: bool = False
    """Whether it was distilled on text that its teacher wrote."""
    cleaned: bool = False
    """Whether `clean` wrote the members."""

    def with_more(self, other: Findings) -> Findings:
        """Returns these findings with those of a later test, or of another process that measured other figures."""
        superseded = self._measured <= other._measured
        return self.model_copy(
            update={
                "attacks": self.attacks | other.attacks,
                "extraction": self.extraction | other.extraction,
                "secrets": other.secrets or self.secrets,
                "people": other.people if superseded else _merged(self.people, other.people),
                "exposure": other.exposure or self.exposure,
                "strongest_set": other.strongest_set or self.strongest_set,
            }
        )

    @property
    def _measured(self) -> set[str]:
        return {*self.attacks, *self.extraction, *["secrets"] * bool(self.secrets)}

    def worst(self, metric: Literal["auc", "tpr"], *, weights: bool) -> tuple[str, Estimate] | None:
        """Returns the strongest attack at an access level. With `weights`, that is None unless an attack read them."""
        if weights and all(each.access != "weights" for each in self.attacks.values()):
            return None
        found = {
            name: getattr(each, metric) for name, each in self.attacks.items() if weights or each.access != "weights"
        }
        return max(found.items(), key=lambda pair: pair[1].value, default=None)

    @property
    def worst_extraction(self) -> ExtractionFinding | None:
        return max(self.extraction.values(), key=lambda each: each.fraction.value, default=None)


class Report(Stored):
    format: Literal[1] = 1
    verdict: Verdict | None
    """None if nothing went wrong, but the run did not put the release through its gates."""
    gates: list[GateResult]
    problems: list[str]
    """Why the run is incomplete."""
    next_steps: list[str]
    targets: list[Findings]
    created: datetime.datetime
    versions: dict[str, str]
    notes: list[str] = []

    @property
    def blocks_release(self) -> bool:
        """Whether the run exits with 1."""
        return self.verdict in BLOCKING

    def gates_of(self, target: Findings) -> list[GateResult]:
        return [gate for gate in self.gates if gate.target == target.name]
