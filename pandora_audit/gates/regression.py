"""The gate on whether a model leaks more than its baseline."""

from pathlib import Path
from typing import Self

from pydantic import Field

from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import Request, Results
from pandora_audit.gates import baseline as baselines
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate
from pandora_audit.stats.estimate import largest


class RegressionGate(Gate):
    metric = "regression"
    unit = wording.CHANGE
    baseline: str
    margin: float = Field(default=0.05, gt=0, lt=1)

    @property
    def limit(self) -> float:
        return self.margin

    @property
    def request(self) -> Request:
        return baselines.request_for(self.baseline)

    def anchored(self, folder: Path) -> Self:
        return self.model_copy(update={"baseline": str(folder / self.baseline)})

    def read(self, results: Results, other: Results | None) -> Figure:
        assert results.membership
        changes = baselines.changes_since(self.baseline, results)
        name = max(changes, key=lambda name: (changes[name].value, changes[name].high))
        attacks = results.membership.attacks
        lacking = [attack for attack in attacks if f"{attack} AUC" not in changes]
        left_out = f" The baseline lacks {', '.join(lacking)}: write it again to compare those too." * bool(lacking)
        return Figure(
            largest(changes.values()),
            f"the largest change from the baseline ({name})",
            [f"This model leaks more than the one recorded in {self.baseline}."],
            [f"Compared on the same records, over {len(changes)} figures.{left_out}"],
            list(attack_checks(results.membership)),
            worst=name,
        )
