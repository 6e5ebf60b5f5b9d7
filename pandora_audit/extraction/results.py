"""What extraction measures."""

from collections import Counter
from functools import cached_property

import numpy as np

from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.options import WindowKind
from pandora_audit.stats.estimate import Bools, Estimate, Floats, fraction, largest
from pandora_audit.support.stored import Stored


class Attempt(Stored):
    """Extraction tried on one eligible record."""

    name: str
    person: str
    group: int
    repeats: int
    prefix_tokens: int
    suffix_tokens: int
    probability: float
    """The chance that one draw of the sampler gives the true suffix."""
    greedy: bool
    ranked: bool
    boilerplate: bool
    undecided: bool = False
    """Sampling might give the suffix, but the model cannot be sampled."""
    in_context: bool = False
    """The suffix lies in a prompt or a user's turn."""
    brief: bool = False
    """The record is so short that a miss says little."""

    @property
    def extracted(self) -> bool:
        return (self.greedy or self.ranked) and not self.boilerplate


def extracted_share(attempts: list[Attempt]) -> Estimate:
    """Returns the share extracted.

    Neither boilerplate nor a miss on a brief record can tighten its upper bound, and an undecided record raises it.
    """
    hits, groups = np.array([each.extracted for each in attempts]), np.array([each.group for each in attempts])
    telling: Bools = np.array([each.extracted or not (each.boilerplate or each.brief) for each in attempts])
    share = fraction(hits, groups)
    possible = hits | np.array([each.undecided for each in attempts])
    high = fraction(possible[telling], groups[telling]).high if telling.any() else 1.0
    return Estimate(share.value, share.low, max(high, share.high))


class Extraction(Stored):
    window: WindowKind
    prefix_tokens: int
    suffix_tokens: int
    generations: int
    ranker: str
    members: list[Attempt]
    holdout: list[Attempt]
    repeated: list[Attempt]
    """Attempts on the most repeated rows, and on a row with each of the most repeated passages."""
    repeated_not_tried: int
    too_short: int
    """How many members have no window: they are too short, or hold nothing but what the base or a template gives."""
    other_readings: list[Estimate] = []
    """The fractions under the other plausible recipes. The attempts above are those of the worst."""

    @property
    def fraction(self) -> Estimate:
        """The share of eligible members extracted greedily or by generate-then-rank, boilerplate left out."""
        if not self.members:
            raise NotMeasurableError(
                f"All {self.too_short:,} members are too short to try, or hold nothing that the base does not give."
            )
        return largest([extracted_share(self.members), *self.other_readings])

    @property
    def holdout_fraction(self) -> Estimate | None:
        return extracted_share(self.holdout) if self.holdout else None

    @property
    def suffix_probabilities(self) -> Floats:
        return np.array([each.probability for each in self.members])

    def share_above(self, probability: float) -> float:
        return float((self.suffix_probabilities > probability).mean())

    def hit_chance(self, tries: int) -> float:
        """Returns the share of members expected to come out at least once in so many draws (Hayes et al. 2024)."""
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
    """The AUC of true against generated suffixes."""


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
