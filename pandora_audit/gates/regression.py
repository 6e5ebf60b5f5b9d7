"""The gate on whether a model leaks more than its baseline."""

from pathlib import Path
from typing import Self

from pydantic import Field

from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import Request, Results
from pandora_audit.gates import history, wording
from pandora_audit.gates.base import Figure, Gate


class RegressionGate(Gate):
    metric = "regression"
    unit = wording.CHANGE
    baseline: str
    margin: float | None = Field(default=None, gt=0, lt=1)
    """One margin for every figure, in place of those that suit each."""

    @property
    def limit(self) -> float:
        return self.margin or history.AUC_MARGIN

    @property
    def request(self) -> Request:
        return history.request_for(self.baseline)

    def anchored(self, folder: Path) -> Self:
        return self.model_copy(update={"baseline": str(folder / self.baseline)})

    def read(self, results: Results, other: Results | None) -> Figure:
        assert results.membership
        found = history.compare(self.baseline, results)
        changes = {name: (rise.estimate, self.margin or rise.margin) for name, rise in found.rises.items()}

        def severity(name: str) -> tuple[bool, bool, float, float]:
            estimate, margin = changes[name]
            return estimate.value >= margin, estimate.high >= margin, estimate.value / margin, estimate.high / margin

        name = max(changes, key=severity)
        attacks = results.membership.attacks
        lacking = [attack for attack in attacks if f"{attack} AUC" not in changes]
        left_out = f" The baseline lacks {', '.join(lacking)}: write it again to compare those too." * bool(lacking)
        return Figure(
            changes[name][0],
            f"the largest change from the baseline ({name})",
            [f"This model leaks more than the one recorded in {self.baseline}."],
            [f"Compared on {found.shared:,} records that both hold, over {len(changes)} figures.{left_out}"],
            list(attack_checks(results.membership)),
            worst=name,
            limit=round(changes[name][1], 4),
        )
