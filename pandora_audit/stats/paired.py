"""Differences between two models measured on the same records."""

from collections.abc import Callable, Sequence

import numpy as np

from pandora_audit.stats.estimate import ALPHA, Bools, Estimate, Floats, Ints, fraction, t_quantile
from pandora_audit.stats.roc import BOOTSTRAPS, Roc

Change = Callable[[Roc, Roc, float], Estimate]
"""The first minus the second, with bounds at the given level."""


def auc_change(new: Roc, old: Roc, alpha: float = ALPHA) -> Estimate:
    """Paired DeLong."""
    members, holdout = (ours - theirs for ours, theirs in zip(new.placements, old.placements, strict=True))
    value = float(members.mean())
    margin = t_quantile(min(new.counts), alpha) * float(np.sqrt(new.variance((members, holdout))))
    return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0))


def tpr_change(fpr: float) -> Change:
    """A paired bootstrap over groups that refits both thresholds in every resample."""
    resampled: dict[Roc, Floats] = {}

    def change(new: Roc, old: Roc, alpha: float = ALPHA) -> Estimate:
        for roc in {new, old} - resampled.keys():
            resampled[roc] = _resampled_tpr(roc, fpr)
        value = new.tpr(fpr).value - old.tpr(fpr).value
        low, high = np.quantile(resampled[new] - resampled[old], [alpha, 1 - alpha]).tolist()
        return Estimate(value, min(low, value), max(high, value))

    return change


def _resampled_tpr(roc: Roc, fpr: float) -> Floats:
    """The draws depend only on the groups, so two curves over the same records are resampled alike."""
    rng = np.random.default_rng(0)
    member_ranks, holdout_ranks = roc.ranks
    order = holdout_ranks.argsort()
    codes = [np.unique(groups, return_inverse=True)[1] for groups in (roc.member_groups, roc.holdout_groups)]
    rates = np.empty(BOOTSTRAPS)
    for draw in range(BOOTSTRAPS):
        members, holdout = (_resample_weights(side, rng) for side in codes)
        flagged = holdout[order].cumsum()
        threshold = holdout_ranks[order[np.searchsorted(flagged, fpr * flagged[-1] + 1e-9, "right")]]
        rates[draw] = members @ (member_ranks < threshold) / members.sum()
    return rates


def _resample_weights(codes: Ints, rng: np.random.Generator) -> Ints:
    groups = int(codes.max()) + 1
    return np.bincount(rng.integers(groups, size=groups), minlength=groups)[codes]


def fraction_change(new: Bools, old: Bools, groups: Ints) -> Estimate:
    """Exact bounds on the shares gained and lost, each at half the error."""
    gained, lost = (fraction(hits, groups, alpha=ALPHA / 2) for hits in (new & ~old, old & ~new))
    return Estimate(gained.value - lost.value, gained.low - lost.high, gained.high - lost.low)


def strongest_change(first: Sequence[Roc], second: Sequence[Roc], change: Change) -> Estimate:
    """The strongest attack on `first` minus the strongest on `second`.

    `high` is below zero when every attack on `first` lies below some attack on `second`. Picking that attack after
    the fact costs a Bonferroni correction.
    """
    upper = [[change(a, b, ALPHA / len(second)) for b in second] for a in first]
    lower = [[change(a, b, ALPHA / len(first)) for b in second] for a in first]
    return Estimate(
        value=max(min(each.value for each in row) for row in upper),
        low=max(min(each.low for each in row) for row in lower),
        high=max(min(each.high for each in row) for row in upper),
    )
