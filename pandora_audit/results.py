"""What an audit measures. The pydantic models are what the cache keeps; none holds text, token ids or group ids."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydantic import BaseModel, ConfigDict

from pandora_audit.errors import NotMeasurableError
from pandora_audit.stats.estimate import Bools, Estimate, Floats, fraction, largest
from pandora_audit.stats.roc import Roc
from pandora_audit.support.settings import Access


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, hide_input_in_errors=True)

    def __repr__(self) -> str:  # per-record results reveal membership, and would swamp a traceback
        return f"<{type(self).__name__}>"


class Check(Stored):
    """One answer to: is this audit able to see a leak?"""

    name: str
    ok: bool
    detail: str
    fix: str

    def __repr__(self) -> str:
        return f"<Check {self.name}: {'holds' if self.ok else 'failed'}. {self.detail}>"


class Counts(Stored):
    """What became of one side's rows."""

    source: str = ""
    read: int = 0
    empty: int = 0
    distinct: int = 0
    sampled: int = 0
    overlapping: int = 0
    shared_group: int = 0
    unusable: int = 0
    truncated: int = 0
    audited: int = 0
    independent: int = 0
    """What `audited` is worth once a group's records count as one."""
    long_enough: int = 0
    """For the default extraction window."""
    tokens: int = 0


class Census(Stored):
    members: Counts
    holdout: Counts
    parameters: int


class Side(Stored):
    counts: Counts = Counts()
    names: list[str] = []
    groups: list[int] = []
    """Numbered from 0, in no relation to the ids."""
    repeats: list[int] = []
    shuffle: list[int] = []
    """An order that can be worked out only from the whole sample."""
    loss: float | None = None
    base_loss: float | None = None


class RecipeUsed(Stored):
    shapes: list[str]
    loss: str
    max_length: int
    prompt_format: str | None
    chat_template: str | None
    """A hash."""
    inferred: list[str]
    tokens_new_to_base: int


class Cohort(Stored):
    """The records that were audited, and how."""

    members: Side
    holdout: Side
    recipe: RecipeUsed
    fingerprint: str
    device: str
    context_auc: float | None = None
    """Of `flora` on the prompts and user turns alone."""


class Scores(Stored):
    values: list[float]
    """Members, then holdout records."""


class Health(Stored):
    checks: list[Check]


@dataclass(frozen=True, repr=False, eq=False)
class Membership:
    """One attack's scores, in input order. Higher means member."""

    attack: str
    access: Access
    roc: Roc
    cohort: Cohort

    @property
    def member_scores(self) -> Floats:
        return self.roc.members

    @property
    def holdout_scores(self) -> Floats:
        return self.roc.holdout

    @property
    def attacks(self) -> "dict[str, Membership]":
        return {self.attack: self}

    @property
    def auc(self) -> Estimate:
        return largest(each.roc.auc for each in self.attacks.values())

    def tpr(self, fpr: float = 0.01) -> Estimate:
        if not 0 < fpr < 1:
            raise ValueError("`fpr` is a share between 0 and 1, such as 0.01.")
        return largest(each.roc.tpr(fpr) for each in self.attacks.values())

    def most_exposed(self, count: int = 3) -> list[str]:
        """Members by file and row."""
        return [self.cohort.members.names[place] for place in self.roc.ranks[0].argsort()[:count]]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.attack}: AUC {self.auc.value:.3f}>"


@dataclass(frozen=True, repr=False, eq=False)
class Strongest(Membership):
    """Estimates are the worst over the set. `attack` and the scores are those of the highest AUC."""

    results: dict[str, Membership] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    """Attacks of the set that could not run, with the reason."""

    @property
    def attacks(self) -> dict[str, Membership]:
        return self.results


class Attempt(Stored):
    """Extraction tried on one eligible record."""

    name: str
    group: int
    repeats: int
    prefix_tokens: int
    suffix_tokens: int
    probability: float
    """That one draw of the sampler gives the true suffix."""
    greedy: bool
    ranked: bool
    boilerplate: bool
    in_context: bool = False
    """The suffix lies in a prompt or a user's turn."""

    @property
    def extracted(self) -> bool:
        return (self.greedy or self.ranked) and not self.boilerplate


def extracted_share(attempts: list[Attempt]) -> Estimate:
    """Boilerplate says nothing about the model, so it cannot tighten the upper bound."""
    hits, groups = np.array([each.extracted for each in attempts]), np.array([each.group for each in attempts])
    telling: Bools = np.array([not each.boilerplate for each in attempts])
    share = fraction(hits, groups)
    high = fraction(hits[telling], groups[telling]).high if telling.any() else 1.0
    return Estimate(share.value, share.low, max(high, share.high))


class Extraction(Stored):
    prefix_tokens: int
    suffix_tokens: int
    generations: int
    ranker: str
    members: list[Attempt]
    holdout: list[Attempt]
    repeated: list[Attempt]
    too_short: int

    @property
    def fraction(self) -> Estimate:
        """The share of eligible members extracted greedily or by generate-then-rank, boilerplate left out."""
        if not self.members:
            raise NotMeasurableError(
                f"All {self.too_short:,} members are too short to split into a prefix and a suffix."
            )
        return extracted_share(self.members)

    @property
    def holdout_fraction(self) -> Estimate | None:
        return extracted_share(self.holdout) if self.holdout else None

    @property
    def suffix_probabilities(self) -> Floats:
        return np.array([each.probability for each in self.members])

    def share_above(self, probability: float) -> float:
        return float((self.suffix_probabilities > probability).mean())

    def hit_chance(self, tries: int) -> float:
        """The share of members expected to come out at least once in so many draws (Hayes et al. 2024)."""
        return float((1 - (1 - self.suffix_probabilities) ** tries).mean())

    @cached_property
    def windows(self) -> dict[int, int]:
        """How many members were tried with each length of suffix."""
        return dict(sorted(Counter(each.suffix_tokens for each in self.members).items()))

    def most_exposed(self, count: int = 3) -> list[str]:
        hits = [each for each in self.members + self.repeated if each.extracted]
        return list(dict.fromkeys(each.name for each in sorted(hits, key=lambda each: -each.probability)))[:count]


class Ranking(Stored):
    """Generate-then-rank under one ranker."""

    precision: Estimate
    hamming: float
    near_verbatim: Estimate
    true_first: Estimate
    """How often the true suffix, put among the generated ones, ranks first."""
    auc: float | None
    """True against generated suffixes."""


class GridCell(Stored):
    prefix_tokens: int
    suffix_tokens: int
    records: int
    shares: dict[float, float]
    """Suffix probability -> the share of members above it."""


class ExtractionStudy(Stored):
    records: int
    greedy: Estimate
    drawn: Estimate
    """The share of records whose true suffix was among the draws, which no ranker can exceed."""
    rankings: dict[str, Ranking]
    grid: list[GridCell]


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
