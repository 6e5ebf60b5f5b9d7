"""An estimate, and the simplest two: a share and a mean."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Estimate:
    """A measured value. The truth is above `low` with 95% confidence, and likewise below `high`."""

    value: float
    low: float
    high: float


def largest(estimates: Iterable[Estimate]) -> Estimate:
    """The worst of several. It is below a limit only if each one is, which needs no multiplicity correction."""
    value, low, high = np.max([(each.value, each.low, each.high) for each in estimates], axis=0).tolist()
    return Estimate(value, low, high)


def effective_count(groups: Ints) -> float:
    """How many independent records these are worth if a group's records move as one (Kish 1965)."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def share_above(hits: float, count: float, alpha: float = ALPHA) -> float:
    """The Clopper-Pearson lower bound."""
    return float(special.betaincinv(hits, count - hits + 1, alpha)) if hits > 0 else 0.0


def share_below(hits: float, count: float, alpha: float = ALPHA) -> float:
    """The Clopper-Pearson upper bound."""
    return 1 - share_above(count - hits, count, alpha)


def fraction(hits: Bools, groups: Ints | None = None, *, alpha: float = ALPHA) -> Estimate:
    count = len(hits) if groups is None else effective_count(groups)
    value = float(hits.mean())
    return Estimate(value, share_above(value * count, count, alpha), share_below(value * count, count, alpha))


def variance_of_mean(values: Floats, groups: Ints) -> float:
    """The variance of `values.mean()`, counting groups rather than rows. Infinite for one group."""
    codes = np.unique(groups, return_inverse=True)[1]
    sums = np.bincount(codes, weights=values - values.mean())
    return float((sums**2).sum() / len(values) ** 2 * len(sums) / (len(sums) - 1)) if len(sums) > 1 else np.inf


def t_quantile(count: float, alpha: float = ALPHA) -> float:
    return float(special.stdtrit(max(count - 1, 1), 1 - alpha))


def gap_z(first: Floats, second: Floats) -> float:
    """By how many standard errors the mean of `first` exceeds that of `second`. Zero for too few values."""
    if min(len(first), len(second)) < 8:
        return 0.0
    error = np.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
    return float((first.mean() - second.mean()) / max(float(error), 1e-12))
