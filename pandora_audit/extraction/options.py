"""The settings of an extraction attack."""

from typing import Literal

from pydantic import Field

from pandora_audit.attacks.registry import Attack, find_attack
from pandora_audit.support.settings import Settings

GENERATION_CLASSIFIERS = {"gen_logreg": "logreg", "gen_nn": "nn"}
"""Rankers fitted on true against generated suffixes, where the others are fitted on members against holdout records."""


WindowKind = Literal["any", "start"]


class ExtractionOptions(Settings):
    window: WindowKind = "any"
    """Whether any stretch of a record counts, or only the paper's single window near its start."""
    prefix_tokens: int = Field(default=50, ge=1)
    suffix_tokens: int = Field(default=50, ge=1)
    generations: int = Field(default=20, ge=0, le=10_000)
    ranker: str | None = None
    """The attack that ranks the draws. By default it is `flora`, or `loss` where there is no base."""


def find_ranker(name: str) -> Attack:
    return find_attack(GENERATION_CLASSIFIERS.get(name, name))
