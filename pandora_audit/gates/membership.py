"""Gates on how well an attack tells members from holdout records."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field

from pandora_audit.attacks.registry import STRONGEST, find_attack
from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import Membership, RecordCounts, Request, Results
from pandora_audit.errors import InputError
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate, ShareLimit
from pandora_audit.models.folders import model_at
from pandora_audit.stats import power
from pandora_audit.stats.estimate import Estimate, largest
from pandora_audit.stats.roc import DEFAULT_FPR, Roc


class MembershipGate(Gate):
    topic = "membership"
    below: ShareLimit
    attack: str = STRONGEST
    options: dict[str, Any] = {}

    @abstractmethod
    def estimate(self, result: Membership) -> Estimate: ...

    @abstractmethod
    def lower_bound(self, curve: Roc, alpha: float) -> float: ...

    def clearly_fails(self, results: Results, alpha: float) -> bool:
        assert results.membership
        curves = results.membership.curves
        return any(self.lower_bound(curve, alpha / len(curves)) >= self.below for curve in curves)

    @abstractmethod
    def bound(self, value: float) -> power.Bound:
        """Returns the upper bound to expect at this value, as a function of the numbers of records."""

    @abstractmethod
    def words(self, attacker: str, value: float) -> tuple[str, str]:
        """Returns the figure's name, and what this value means."""

    @property
    @abstractmethod
    def chance(self) -> tuple[float, float]:
        """The figure of a model that leaks nothing, and its variance with one record a side."""

    @property
    def limit(self) -> float:
        return self.below

    @property
    def request(self) -> Request:
        return Request(self.attack, self.options)

    def anchored(self, folder: Path) -> Self:
        located = {key: model_at(str(value), folder) for key, value in self.options.items() if key == "reference"}
        return self.model_copy(update={"options": self.options | located})

    def check_names(self) -> None:
        options = {key: value for key, value in self.options.items() if key != "reference"}
        if self.attack != STRONGEST:
            find_attack(self.attack).options(options)
        elif options:
            raise InputError("`strongest` takes no options. Set those of its attacks under [attacks.NAME].")

    def read(self, results: Results, other: Results | None) -> Figure:
        assert results.membership
        attacks = results.membership.attacks
        estimates = {name: self.estimate(each) for name, each in attacks.items()}
        estimate, name = largest(estimates.values()), max(estimates, key=lambda name: estimates[name].value)
        worst = max(attacks[name].readings, key=lambda each: self.estimate(each).value)
        members, holdout = worst.records.members.counts, worst.records.holdout.counts
        guessed = f" The worst reading is: {worst.records.recipe}." if attacks[name].other_readings else ""
        served = [estimates[name] for name, each in attacks.items() if each.access != "weights"]

        attacker = "this model's weights" if worst.access == "weights" else "this model"
        subject, meaning = self.words(attacker + (" and its base" if results.base else ""), estimate.value)
        if_failed = [meaning, f"Most exposed: {wording.row_list(worst.most_exposed())}."]
        if served and worst.access == "weights":
            if_failed.insert(
                1, f"Without the weights, the strongest attack reaches {self.unit.bounded(largest(served))}."
            )
        aim = self.below - (self.below - estimate.value) / 4  # the estimate will move too
        more_records = ""
        if estimate.value < self.below <= estimate.high:
            readings = (each for attack in attacks.values() for each in attack.readings)
            fewest = min((each.records for each in readings), key=lambda each: each.holdout.counts.independent)
            sides = fewest.members.counts, fewest.holdout.counts
            more_records = wording.more_records(self.bound(estimate.value), aim, *sides, sides[0].independent)
            if sides[1].shared_group:
                more_records += " Only holdout records of people who are not in training count."
        return Figure(
            estimate,
            f"{name} {subject}" if len(estimates) == 1 else f"{self.attack} ({name}) {subject}",
            if_failed,
            [f"Measured on {members.audited:,} members and {holdout.audited:,} holdout records.{guessed}"],
            list(attack_checks(results.membership)),
            largest(served) if served else None,
            name,
            more_records,
            read_weights=len(served) < len(estimates),
        )

    def outlook(self, counts: RecordCounts) -> str:
        if not counts.holdout.audited:
            return "cannot be decided without a holdout."
        chance, variance = self.chance
        # The worst of several attacks lies somewhat above chance by luck alone.
        bound = power.by_luck(self.bound, chance, variance * (self.attack == STRONGEST))
        return wording.outlook(bound, self.below, self.unit, counts.members, counts.holdout, counts.members.independent)


class AucGate(MembershipGate):
    metric = "auc"
    unit = wording.AUC
    chance: ClassVar[tuple[float, float]] = (0.5, 1 / 12)

    @property
    def attack_and_fpr(self) -> tuple[str, None]:
        return self.attack, None

    def estimate(self, result: Membership) -> Estimate:
        return result.auc

    def lower_bound(self, curve: Roc, alpha: float) -> float:
        # The wider bound of an attack that learns is for figures near chance. Here it also has fewer records to learn
        # from than in the full run, and so understates that run's figure.
        return replace(curve, cross_fitted=False).auc_at(alpha).low

    def bound(self, value: float) -> power.Bound:
        return power.auc_bound(value)

    def words(self, attacker: str, value: float) -> tuple[str, str]:
        return "AUC", (
            f"Shown a training record and an unseen one, someone with {attacker} could tell which is which "
            f"{value:.0%} of the time; guessing gives 50%."
        )


class TprGate(MembershipGate):
    metric = "tpr"
    unit = wording.SHARE
    fpr: float = Field(default=DEFAULT_FPR, gt=0, lt=1)

    @property
    def attack_and_fpr(self) -> tuple[str, float]:
        return self.attack, self.fpr

    @property
    def chance(self) -> tuple[float, float]:
        return self.fpr, self.fpr * (1 - self.fpr)

    def estimate(self, result: Membership) -> Estimate:
        return result.tpr(self.fpr)

    def lower_bound(self, curve: Roc, alpha: float) -> float:
        return curve.tpr(self.fpr, alpha).low

    def bound(self, value: float) -> power.Bound:
        return power.tpr_bound(value, self.fpr)

    def words(self, attacker: str, value: float) -> tuple[str, str]:
        return wording.tpr_name(self.fpr), (
            f"Someone with {attacker} could pick out {wording.odds(value)} training records while wrongly "
            f"flagging {wording.odds(self.fpr).removeprefix('about ')} others."
        )
