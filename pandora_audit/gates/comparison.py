"""The gate on whether one target leaks less than another."""

import numpy as np
from pydantic import Field

from pandora_audit.attacks.registry import STRONGEST, find_attack
from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import Membership, Request, Results
from pandora_audit.errors import NotMeasurableError
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate
from pandora_audit.stats import paired
from pandora_audit.stats.roc import Roc


class ComparisonGate(Gate):
    metric = "leaks_less"
    unit = wording.CHANGE
    than: str
    attack: str = STRONGEST
    fpr: float | None = Field(default=None, gt=0, lt=1)
    """The false-positive rate at which to compare true-positive rates. Without it, AUCs are compared."""

    @property
    def limit(self) -> float:
        return 0.0

    @property
    def request(self) -> Request:
        return Request(self.attack)

    @property
    def attack_and_fpr(self) -> tuple[str, float | None]:
        return self.attack, self.fpr

    @property
    def compared_with(self) -> str:
        return self.than

    def check_names(self) -> None:
        if self.attack != STRONGEST:
            find_attack(self.attack)

    def read(self, results: Results, other: Results | None) -> Figure:
        assert other
        ours, theirs = results.membership, other.membership
        assert ours
        assert theirs
        same_files = all(results.hashes[side] == other.hashes[side] for side in ("members", "holdout"))
        if ours.records.fingerprint != theirs.records.fingerprint and not same_files:
            raise NotMeasurableError(
                f"{results.name} and {other.name} were audited on different records, so they are not comparable."
            )
        first, second = _on_shared_records(ours, theirs)
        return Figure(
            paired.strongest_change(first, second, paired.tpr_change(self.fpr) if self.fpr else paired.auc_change),
            f"its {self.attack} {wording.tpr_name(self.fpr) if self.fpr else 'AUC'} minus that of {other.name}",
            [f"{results.name} does not leak less than {other.name}."],
            [f"Compared on the same {len(first[0].members):,} members and {len(first[0].holdout):,} holdout records."],
            [*attack_checks(ours), *attack_checks(theirs), *(check for check in other.health if not check.ok)],
        )


def _on_shared_records(ours: Membership, theirs: Membership) -> list[list[Roc]]:
    """Returns both sets of curves on the records that both scored. Two tokenizers may disagree on which those are."""
    picks = []
    for first, second in (
        (ours.records.members, theirs.records.members),
        (ours.records.holdout, theirs.records.holdout),
    ):
        if ours.records.fingerprint == theirs.records.fingerprint:
            picks.append([np.array(first.shuffle), np.array(second.shuffle)])
            continue
        shared, *places = np.intersect1d(first.names, second.names, return_indices=True)
        if len(shared) < 0.9 * max(len(first.names), len(second.names)):
            raise NotMeasurableError(
                "The two audits drew different samples, so they are not comparable. Use one `seed`."
            )
        picks.append(places)
    members, holdout = picks
    groups = ours.roc.member_groups[members[0]], ours.roc.holdout_groups[holdout[0]]
    return [
        [
            Roc(each.member_scores[members[side]], each.holdout_scores[holdout[side]], *groups)
            for each in result.comparable
        ]
        for side, result in enumerate((ours, theirs))
    ]
