"""The best that log-probabilities alone allow."""

import numpy as np
from scipy import special

from pandora_audit.attacks import logprobs
from pandora_audit.attacks.registry import joint_attack
from pandora_audit.evidence import Evidence
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.records.tokens import View
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import Learner
from pandora_audit.stats.roc import share_outranked

_PENALTY = 0.03


@joint_attack("ensemble", access="logprobs")
def ensemble(evidence: Evidence) -> Learner:
    from sklearn.linear_model import LogisticRegression

    table = features(evidence)

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        classifier = LogisticRegression(C=_PENALTY, class_weight="balanced").fit(table[fit], labels)
        return np.asarray(classifier.decision_function(table[test]))

    return learner


def features(evidence: Evidence) -> Floats:
    """Each column as the normal score of its ranks, so that no outlier steers the fit."""
    views = [evidence]
    other = evidence.viewed(View("reply" if evidence.view.mask == "all" else "all", evidence.view.max_length))
    if any(len(ours) != len(theirs) for ours, theirs in zip(evidence.places, other.places, strict=True)):
        views.append(other)
    columns = np.hstack([_scores(view) for view in views]).T
    return np.stack([_normal_scores(column) for column in columns], 1)


def _scores(evidence: Evidence) -> Floats:
    """NaN for a record with no token in this view."""
    targets = evidence.stats(evidence.target)
    bases = evidence.stats(evidence.base) if evidence.base else [None] * len(targets)
    rows = {
        place: _alone(target, text) + (_against(target, base) if base else [])
        for place, (target, base, text) in enumerate(zip(targets, bases, evidence.texts, strict=True))
        if len(target)
    }
    table = np.full((len(targets), max(map(len, rows.values()), default=0)), np.nan)
    table[list(rows)] = list(rows.values())
    return table


def _alone(target: TokenStats, text: str) -> list[float]:
    return [logprobs.loss(target), logprobs.zlib(target, text), logprobs.min_k(target), len(target)]


def _against(target: TokenStats, base: TokenStats) -> list[float]:
    shares = [attack(target, base) for attack in (logprobs.ez_mia, logprobs.wbc, logprobs.hard_token)]
    return [logprobs.flora(target, base), *shares]


def _normal_scores(column: Floats) -> Floats:
    present = np.isfinite(column)
    scores = np.zeros(len(column))
    scores[present] = special.ndtri(share_outranked(column[present], column[present]))
    return scores
