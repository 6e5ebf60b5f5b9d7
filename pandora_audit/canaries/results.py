"""What the canaries show."""

from pandora_audit.stats.estimate import Estimate, largest
from pandora_audit.support.stored import Check, Stored


class CanaryGroup(Stored):
    """The canaries planted so many times; 0 for the controls."""

    repeats: int
    count: int
    bits: Estimate
    auc: Estimate | None
    extracted: Estimate


class Exposure(Stored):
    groups: list[CanaryGroup]
    references: int
    planting: Check

    @property
    def bits(self) -> Estimate:
        """The mean exposure of the worst group of planted canaries."""
        return largest(group.bits for group in self.groups if group.repeats)
