"""What a number of records can certify, and how many more a limit needs."""

from collections.abc import Callable

import numpy as np

from pandora_audit.stats.estimate import share_below
from pandora_audit.stats.roc import auc_bounds, tpr_bounds

Bound = Callable[[int, int], float]
"""The upper bound to expect from so many members and holdout records, if the estimate stays where it is."""

MOST_RECORDS = 100_000


def auc_bound(value: float) -> Bound:
    """By the variance of Hanley and McNeil (1982)."""
    auc = min(max(value, 0.5), 0.999)
    by_member, by_holdout = auc / (2 - auc) - auc**2, 2 * auc**2 / (1 + auc) - auc**2
    return lambda m, n: auc_bounds(auc, by_member / n + by_holdout / m, min(m, n)).high


def tpr_bound(value: float, fpr: float) -> Bound:
    """For a curve that is straight on log-log axes and no lower than chance."""
    slope = np.log(max(value, fpr)) / np.log(fpr)
    return lambda m, n: tpr_bounds((np.arange(1, n + 2) / (n + 1)) ** slope, m, n, fpr)[1]


def fraction_bound(value: float) -> Bound:
    return lambda m, n: share_below(value * m, m)


def by_luck(bound_at: Callable[[float], Bound], chance: float, variance: float) -> Bound:
    """For an estimate one standard error above `chance`, where one record a side would have this `variance`."""
    return lambda m, n: bound_at(min(chance + float(np.sqrt(variance * (1 / m + 1 / n))), 0.999))(m, n)


def records_needed(bound: Bound, limit: float, members: int, holdout: int) -> tuple[int, int] | None:
    """The smallest sizes found, growing one side or both, at which the bound is below `limit`."""
    ladder = np.unique(np.geomspace(10, MOST_RECORDS, 97).round(-1).astype(int)).tolist()
    ways: list[Callable[[int], tuple[int, int]]] = [
        lambda size: (max(members, size), holdout),
        lambda size: (members, max(holdout, size)),
        lambda size: (max(members, size), max(holdout, size)),
    ]
    found = []
    for grow in ways:
        sizes = [grow(size) for size in ladder if grow(size) != (members, holdout)]
        if sizes and bound(*sizes[-1]) < limit:
            found.append(next(size for size in sizes if bound(*size) < limit))
    return min(found, key=sum, default=None)
