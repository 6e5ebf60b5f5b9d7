"""The gate on how well the model knows the planted canaries."""

import math

from pydantic import Field, field_validator

from pandora_audit.audit.results import Request, Results
from pandora_audit.canaries.exposure import REFERENCES
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate
from pandora_audit.stats.exposure import CHANCE_BITS


class ExposureGate(Gate):
    metric = "exposure"
    unit = wording.BITS
    topic = "canaries"
    below: float = Field(gt=0, strict=True)

    @field_validator("below")
    @classmethod
    def _can_fail(cls, bits: float) -> float:
        if bits > math.log2(REFERENCES):
            raise ValueError(
                f"exposure is at most {math.log2(REFERENCES):g} bits, so a limit above that could never fail"
            )
        return bits

    @property
    def limit(self) -> float:
        return self.below

    @property
    def request(self) -> Request:
        return Request(exposure=True)

    def read(self, results: Results, other: Results | None) -> Figure:
        found = results.exposure
        assert found
        worst = max((group for group in found.groups if group.repeats), key=lambda group: group.bits.value)
        return Figure(
            found.bits,
            f"the exposure of canaries planted {worst.repeats}x",
            [f"It makes such a secret about {2 ** (worst.bits.value - CHANCE_BITS):,.0f} times easier to guess."],
            [f"Measured on {worst.count} canaries; those never planted average {found.groups[0].bits.value:.1f} bits."],
            [found.planting],
            served=found.bits,
        )
