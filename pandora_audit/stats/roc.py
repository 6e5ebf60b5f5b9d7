"""AUC and true-positive rate, with bounds that hold at a few hundred records."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

from pandora_audit.stats.estimate import (
    ALPHA,
    Estimate,
    Floats,
    Ints,
    effective_count,
    share_above,
    share_below,
    t_quantile,
    variance_of_mean,
)

BOOTSTRAPS = 1000
DEFAULT_FPR = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Roc:
    """Scores of members and holdout records; higher means member. Records of one group are not independent."""

    members: Floats
    holdout: Floats
    member_groups: Ints
    holdout_groups: Ints
    seed: int = 0
    cross_fitted: bool = False
    """Whether each fold was scored by a fit on the others' labels."""

    @classmethod
    def of(cls, members: Floats, holdout: Floats, *, seed: int = 0) -> Roc:
        """For records that are all independent."""
        return cls(members, holdout, np.arange(len(members)), np.arange(len(holdout)), seed)

    @cached_property
    def counts(self) -> tuple[float, float]:
        return effective_count(self.member_groups), effective_count(self.holdout_groups)

    @cached_property
    def placements(self) -> tuple[Floats, Floats]:
        """Per record, the share of the other side that it is rightly ordered against. A tie counts half."""
        return share_outranked(self.members, self.holdout), 1 - share_outranked(self.holdout, self.members)

    def variance(self, placements: tuple[Floats, Floats]) -> float:
        """DeLong's variance of an AUC, or of a difference of AUCs given the difference of their placements."""
        members, holdout = placements
        return variance_of_mean(members, self.member_groups) + variance_of_mean(holdout, self.holdout_groups)

    @cached_property
    def auc(self) -> Estimate:
        return self.auc_at(ALPHA)

    def auc_at(self, alpha: float) -> Estimate:
        value, variance, count = float(self.placements[0].mean()), self.variance(self.placements), min(self.counts)
        # Where two folds agree by luck, each teaches the other, so the luck counts twice. That can double the variance
        # when there is nothing else to learn, which is the case that the lower bound has to rule out.
        low = auc_bounds(value, variance * (1 + self.cross_fitted), count, alpha).low
        return replace(auc_bounds(value, variance, count, alpha), low=low)

    @cached_property
    def ranks(self) -> tuple[Ints, Ints]:
        """Places in one strict order, 0 for the highest score. A seeded random key breaks ties."""
        scores = np.concatenate([self.members, self.holdout])
        places = np.lexsort((np.random.default_rng(self.seed).random(len(scores)), -scores)).argsort()
        return places[: len(self.members)], places[len(self.members) :]

    @cached_property
    def steps(self) -> Floats:
        """At index j: the share of members above the (j + 1)-th highest holdout score. The last is 1."""
        members, holdout = self.ranks
        return np.append(np.searchsorted(np.sort(members), np.sort(holdout)) / len(members), 1.0)

    def tpr(self, fpr: float, alpha: float = ALPHA) -> Estimate:
        """The step value at `fpr`, never interpolated."""
        value = float(self.steps[false_positives_allowed(fpr, len(self.holdout))])
        low, high = tpr_bounds(self.steps, *self.counts, fpr, alpha)
        return Estimate(value, min(low, value), max(high, value))

    def band(self, fprs: Floats) -> tuple[Floats, Floats, Floats]:
        """The curve at `fprs` and its central 95% band from 1,000 bootstraps. For plots, not for gates."""
        rng = np.random.default_rng(self.seed)
        rows = len(self.holdout)
        members, holdout = (round(count) for count in self.counts)
        # An order statistic of a resample is a Beta-distributed quantile of the sample, so nothing need be resampled.
        order = np.array([false_positives_allowed(fpr, holdout) + 1 for fpr in fprs]).clip(max=holdout)
        places = (rng.beta(order, holdout - order + 1, (BOOTSTRAPS, len(fprs))) * rows).astype(int)
        low, high = np.quantile(rng.binomial(members, self.steps[places]) / members, [0.025, 0.975], axis=0)
        curve = self.steps[[false_positives_allowed(fpr, rows) for fpr in fprs]]
        return curve, np.minimum(low, curve), np.maximum(high, curve)


def share_outranked(scores: Floats, others: Floats) -> Floats:
    ordered = np.sort(others)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (2 * len(others))


def false_positives_allowed(fpr: float, holdout: int) -> int:
    return int(fpr * holdout + 1e-9)  # 0.29 * 100 is just under 29


def auc_bounds(value: float, variance: float, count: float, alpha: float = ALPHA) -> Estimate:
    """Bounds on the logit scale. `count` is the size of the smaller side."""
    if not np.isfinite(variance):
        return Estimate(value, 0.0, 1.0)
    if value == 1:
        return Estimate(1.0, alpha ** (1 / count), 1.0)
    if value == 0:
        return Estimate(0.0, 0.0, 1 - alpha ** (1 / count))
    margin = t_quantile(count, alpha) * np.sqrt(variance) / (value * (1 - value))
    low, high = special.expit(special.logit(value) + np.array([-margin, margin])).tolist()
    return Estimate(value, min(low, value), max(high, value))


def tpr_bounds(steps: Floats, members: float, holdout: float, fpr: float, alpha: float = ALPHA) -> tuple[float, float]:
    """Bounds that allow for the threshold being unknown.

    The number j of holdout records above the true threshold is binomial. Each plausible j gives a Clopper-Pearson
    bound, at a level that shrinks as j grows likelier, and the widest wins. Plain Clopper-Pearson at the empirical
    threshold would pass up to half of the models that sit at the limit.
    """
    independent = max(1, round(holdout))
    rows = len(steps) - 1
    rows_each = rows / independent
    high = max(
        share_below(members * steps[min(int(np.ceil((j + 1) * rows_each)) - 1, rows)], members, level)
        for j, level in _levels(independent, fpr, alpha, upper=True)
    )
    low = min(
        share_above(members * steps[int(j * rows_each) - 1], members, level) if j else 0.0
        for j, level in _levels(independent, fpr, alpha, upper=False)
    )
    return low, high


@lru_cache(maxsize=256)
def _levels(holdout: int, fpr: float, alpha: float, *, upper: bool) -> list[tuple[int, float]]:
    """The plausible j, each with c / (its tail probability), where c makes the total error `alpha`."""
    at_most = special.bdtr(np.arange(holdout + 1), holdout, fpr)
    mass = np.diff(at_most, prepend=0.0)
    tail = np.maximum(1 - at_most + mass if upper else at_most, 1e-300)
    below, above = 0.0, alpha
    for _ in range(40):
        c = (below + above) / 2
        below, above = (c, above) if (mass * np.minimum(1, c / tail)).sum() < alpha else (below, c)
    return [(int(j), float(below / tail[j])) for j in np.flatnonzero(tail > below)]
