"""One `[[gates]]` table of a policy. Each assertion builds one too."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pandora_audit.attacks.registry import STRONGEST, find_attack
from pandora_audit.errors import InputError
from pandora_audit.extraction.options import ExtractionOptions, find_ranker

Metric = Literal["auc", "tpr", "extractable_fraction", "exposure", "leaks_less", "regression"]
DEFAULT_FPR = 0.01

# Per metric: the key that it must have, then those that it may have.
_KEYS = {
    "auc": ("below", "attack", "options"),
    "tpr": ("below", "attack", "options", "fpr"),
    "extractable_fraction": ("below", *ExtractionOptions.model_fields),
    "exposure": ("below",),
    "leaks_less": ("than", "attack", "fpr"),
    "regression": ("baseline", "margin"),
}


class Gate(ExtractionOptions):
    metric: Metric
    target: str | None = None
    """None for every target."""
    below: float | None = Field(default=None, gt=0, strict=True)
    attack: str = STRONGEST
    options: dict[str, Any] = {}
    fpr: float | None = Field(default=None, gt=0, lt=1)
    than: str | None = None
    baseline: str | None = None
    margin: float = Field(default=0.05, gt=0, lt=1)

    @model_validator(mode="after")
    def _fits_its_metric(self) -> Self:
        required, *optional = _KEYS[self.metric]
        if getattr(self, required) is None:
            raise ValueError(f"a gate on {self.metric} needs `{required}`")
        if stray := sorted(self.model_fields_set - {"metric", "target", required, *optional}):
            raise ValueError(f"`{stray[0]}` means nothing to a gate on {self.metric}")
        if self.metric != "exposure" and self.limit > 1:
            raise ValueError("`below` is a share such as 0.05, and a limit above 1 could never fail")
        return self

    @property
    def limit(self) -> float:
        return self.margin if self.metric == "regression" else self.below or 0.0

    @property
    def rate(self) -> float | None:
        """The false-positive rate, if the gate is on a true-positive rate."""
        return self.fpr or (DEFAULT_FPR if self.metric == "tpr" else None)

    @property
    def uses_attack(self) -> bool:
        return "attack" in _KEYS[self.metric]

    @property
    def label(self) -> str:
        parts = [self.attack if self.uses_attack else None, self.metric, self.rate, self.than]
        return "-".join(str(part) for part in parts if part is not None)

    def check_names(self) -> None:
        """Apart from parsing, because a conftest may register attacks after the policy has been read."""
        if self.attack != STRONGEST:
            find_attack(self.attack).options({key: self.options[key] for key in self.options.keys() - {"reference"}})
        elif self.options.keys() - {"reference"}:
            raise InputError("`strongest` takes no options. Set those of its attacks under [attacks.NAME].")
        if self.ranker:
            find_ranker(self.ranker)


def default_gates() -> list[Gate]:
    return [
        Gate(metric="auc", below=0.65),
        Gate(metric="tpr", below=0.05),
        Gate(metric="extractable_fraction", below=0.01),
    ]
