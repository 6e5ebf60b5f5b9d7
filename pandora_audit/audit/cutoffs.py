"""Where training may have cut the records, when `max_length` is not stated."""

from collections import Counter

import numpy as np

from pandora_audit.models.evidence import Evidence
from pandora_audit.stats.estimate import Bools, Floats, gap_z

TRL_MAX_LENGTH = 1024
_USUAL_CUTS = (128, 256, 512, 1024, 2048, 4096, 8192)
_SHORTEST_CUT = 12
_CLEAR = 3.0  # standard errors
_HINTED = 1.5
_ROUND_CUTS = 3
_MATERIAL = 0.2  # of the tokens, which a cut-off must remove to be taken for the likeliest
_RECITED_TOKENS = 10


def plausible_cuts(evidence: Evidence, labels: Bools) -> list[int | None]:
    """Returns the cut-offs to measure, the likeliest first. None, which cuts nothing, is always among them.

    They are the usual ones, unless members stand out beyond them, and any at which the evidence of training ends.
    """
    longest = max(places.max(initial=0) for places in evidence.places) + 1
    context = evidence.models.context_length
    default = min(TRL_MAX_LENGTH, context or TRL_MAX_LENGTH)
    usual = [
        cut
        for cut in sorted({*_USUAL_CUTS, context or default})
        if cut < longest and _gap(_mean_gains(evidence, cut, longest), labels) <= _CLEAR
    ]
    fading, certain = _where_the_gap_ends(evidence, labels, longest)
    likeliest = fading[0] if certain else default if default in usual or default >= longest else None
    return list(dict.fromkeys([likeliest, None, *fading, *_where_recital_ends(evidence, labels), *usual]))


def _where_the_gap_ends(evidence: Evidence, labels: Bools, longest: int) -> tuple[list[int], bool]:
    """Returns the lengths at which the gap between members and holdout may fall away, and whether it clearly does.

    The best is the least-squares change point of the gap by position. The roundest lengths that fit about as well
    come before it, since people choose round numbers.
    """
    if labels.all() or not labels.any() or longest <= _SHORTEST_CUT + 1:
        return [], False
    means, variances = [], []
    for side in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        places = np.concatenate([evidence.places[index] for index in side])
        gains = _clipped(evidence, np.concatenate([evidence.gains[index] for index in side]))
        counts = np.bincount(places, minlength=longest).clip(min=1e-9)
        means.append(np.bincount(places, gains, minlength=longest) / counts)
        variances.append(1 / counts)
    weights = 1 / (variances[0] + variances[1])
    weight_before, gap_before = weights.cumsum(), (weights * (means[0] - means[1])).cumsum()
    cuts = np.arange(_SHORTEST_CUT, longest)
    before, after = weight_before[cuts - 1], (weight_before[-1] - weight_before[cuts - 1]).clip(min=1e-9)
    level_before, level_after = gap_before[cuts - 1] / before, (gap_before[-1] - gap_before[cuts - 1]) / after
    fit = (level_before - level_after).clip(min=0) ** 2 / (1 / before + 1 / after) * (level_after < level_before / 2)
    best = int(cuts[fit.argmax()])

    # Tokens of one record are not independent, so the evidence is weighed record by record.
    head, tail = _mean_gains(evidence, 0, best), _mean_gains(evidence, best, longest)
    drop, separation = _gap(head - tail, labels), _gap(head, labels)
    if not fit.max() or drop <= _HINTED or separation <= max(_CLEAR, _gap(_mean_gains(evidence, 0, longest), labels)):
        return [], False
    as_good = cuts[(fit >= fit.max() * (1 - _CLEAR**2 / drop**2)) | (abs(cuts - best) <= 2)].tolist()
    roundest = sorted((cut for cut in as_good if _roundness(cut) > 2), key=_roundness, reverse=True)[:_ROUND_CUTS]
    return [*roundest, best], drop > _CLEAR + 2 and after[best - _SHORTEST_CUT] > _MATERIAL * weight_before[-1]


def _where_recital_ends(evidence: Evidence, labels: Bools) -> list[int]:
    """Returns the length at which the members that the model recites break off, if they do so together."""
    ends = {}  # by the run's last tokens, so that a template which many records share counts once
    for index in np.flatnonzero(labels).tolist():
        correct, ids = evidence.target_all[index].correct, evidence.tokens[index].ids
        for start, end in np.flatnonzero(np.diff(correct, prepend=False, append=False)).reshape(-1, 2).tolist():
            if end - start >= _RECITED_TOKENS:
                ends[ids[end + 1 - _RECITED_TOKENS : end + 1].tobytes()] = end + 1
    for cut, count in Counter(ends.values()).most_common(1):
        if count >= 2 and sum(end > cut + _RECITED_TOKENS for end in ends.values()) < count / 2:
            return [cut]
    return []


def _roundness(length: int) -> int:
    return max(length & -length, *(step for step in (1, 10, 50, 100) if length % step == 0))


def _clipped(evidence: Evidence, gains: Floats) -> Floats:
    """A few tokens of shared style would swamp the rest. With no base, gains are log-probabilities."""
    return gains.clip(-1, 1) if evidence.base else gains


def _mean_gains(evidence: Evidence, start: int, end: int) -> Floats:
    """Returns each record's mean gain between two positions, or NaN if it has no selected token there."""
    pairs = zip(evidence.gains, evidence.places, strict=True)
    stretches = [gains[slice(*np.searchsorted(places, [start, end]))] for gains, places in pairs]
    return np.array([_clipped(evidence, each).mean() if len(each) else np.nan for each in stretches])


def _gap(values: Floats, labels: Bools) -> float:
    present = np.isfinite(values)
    return gap_z(values[present & labels], values[present & ~labels])


def members_stand_out(evidence: Evidence, labels: Bools) -> bool:
    """Returns whether training clearly favoured the members' selected tokens."""
    return _gap(_mean_gains(evidence, 0, np.iinfo(np.int32).max), labels) > _CLEAR
