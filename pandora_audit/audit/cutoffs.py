"""Where training may have cut the records, when `max_length` is not stated."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pandora_audit.models.evidence import Evidence
from pandora_audit.stats.estimate import Bools, Floats, Ints, gap_z

_TRL_MAX_LENGTH = 1024
_USUAL_CUTS = (128, 256, 512, 1024, 2048, 4096, 8192)
_SHORTEST_CUT = 12
_FINE_UP_TO = 256  # every length up to here is considered, and only round ones beyond
_CLEAR = 3.0  # standard errors
_HINTED = 2.0
_MOST_CUTS = 8
_MATERIAL_SHARE = 0.2
_RECITED_TOKENS = 10


@dataclass(frozen=True)
class Cut:
    length: int | None
    minor: bool = False
    """Nothing points to this length, though nothing rules it out."""


def plausible_cuts(evidence: Evidence, labels: Bools) -> list[Cut]:
    """Returns the cut-offs to measure, the likeliest first. The length None, which cuts nothing, is always there.

    Past the true cut-off, members gain no more than holdout records do. So a length is plausible if members stand out
    before it and not after it, or if the gap falls off a cliff there. A usual length needs no sign in its favour.
    """
    longest = max(places.max(initial=0) for places in evidence.places) + 1
    context = evidence.models.context_length
    default, usual = min(_TRL_MAX_LENGTH, context or _TRL_MAX_LENGTH), {*_USUAL_CUTS, context}
    lengths = np.array(
        [n for n in range(_SHORTEST_CUT, longest) if n <= _FINE_UP_TO or _is_round(n) or n in usual], int
    )
    head, cliff, beyond, whole = np.max(
        [_profile(each, evidence, labels, lengths) for each in _signals(evidence)], axis=0
    )
    goes_on = beyond > _CLEAR + 0.5
    fits = (head > _CLEAR) & (head >= whole) & (~goes_on | (cliff > _CLEAR))

    # People choose round numbers, so only the very best of the others is taken.
    ranked = [index for index in np.argsort(-cliff).tolist() if fits[index]]
    chosen = [index for index in ranked if _is_round(lengths[index])][:_MOST_CUTS] + ranked[:1]
    signs = [index for index in chosen if cliff[index] > _HINTED]
    # A record's last words are often a template, with no gap either. So a cut-off that removes little is doubted.
    everywhere = np.concatenate(evidence.places)
    material = bool(signs) and (everywhere >= lengths[signs[0]]).mean() > _MATERIAL_SHARE
    signs = chosen if material else signs[:1]
    open_usual = [length for length in lengths[~goes_on].tolist() if length in usual]
    if material and cliff[signs[0]] > _CLEAR + 1 and not goes_on[signs[0]]:
        likeliest: int | None = int(lengths[signs[0]])
    else:
        likeliest = default if default in open_usual or default >= longest else None
    major = [likeliest, None, *lengths[signs].tolist(), *_where_recital_ends(evidence, labels), *open_usual]
    return [Cut(length, length not in major) for length in dict.fromkeys([*major, *lengths[chosen].tolist()])]


def members_stand_out(evidence: Evidence, labels: Bools) -> bool:
    """Returns whether training clearly favoured the members' selected tokens."""
    means = np.array([[each.mean() for each in signal] for signal in _signals(evidence)])
    return bool(_gaps(means.T, labels).max() > _CLEAR)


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


def _is_round(length: int) -> bool:
    steps = (8, 10) if length <= 128 else (16, 25) if length <= 512 else (128, 100) if length <= 2048 else (512, 500)
    return any(length % step == 0 for step in steps)


def _clipped(evidence: Evidence, gains: Floats) -> Floats:
    """A few tokens of shared style would swamp the rest. With no base, gains are log-probabilities."""
    return gains.clip(-1, 1) if evidence.base else gains


def _signals(evidence: Evidence) -> list[list[Floats]]:
    """Returns the values of each token in which training shows: its gain, its log-probability, and a very low one."""
    logp = [each.logp for each in evidence.target]
    low = np.quantile(np.concatenate(logp), 0.2)
    return [[_clipped(evidence, each) for each in evidence.gains], logp, [each.clip(max=low) for each in logp]]


def _profile(signal: list[Floats], evidence: Evidence, labels: Bools, lengths: Ints) -> list[Floats]:
    """Returns how far members stand out before each length, at its cliff, beyond it, and on the whole record."""
    edges = np.stack([0 * lengths, lengths // 2, lengths, 2 * lengths, lengths + np.iinfo(np.int32).max])
    counts = np.array([np.searchsorted(places, edges) for places in evidence.places])  # (records, 5, lengths)
    sums = np.array([np.append(0, values.cumsum())[own] for values, own in zip(signal, counts, strict=True)])

    def mean(start: int, end: int) -> Floats:
        tokens = counts[:, end] - counts[:, start]
        return np.asarray((sums[:, end] - sums[:, start]) / np.where(tokens > 0, tokens, np.nan))

    beyond = np.maximum(_gaps(mean(2, 3), labels), _gaps(mean(2, 4), labels))
    return [_gaps(mean(0, 2), labels), _gaps(mean(1, 2) - 2 * mean(2, 3), labels), beyond, _gaps(mean(0, 4), labels)]


def _gaps(table: Floats, labels: Bools) -> Floats:
    """Returns, for each column, by how many standard errors the members exceed the holdout records."""
    columns = zip(table.T, np.isfinite(table.T), strict=True)
    return np.array([gap_z(column[known & labels], column[known & ~labels]) for column, known in columns])
