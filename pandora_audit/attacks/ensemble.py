"""`ensemble`, which stacks the other attacks."""

from collections.abc import Sequence

import numpy as np
from scipy import special
lazy from sklearn.linear_model import LogisticRegression

from pandora_audit.attacks import logprobs
from pandora_audit.attacks.registry import joint_attack
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.records.tokens import Selection
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import Learner
from pandora_audit.stats.roc import share_outranked

_PENALTY = 50  # a freer fit chases noise where the signal is weak
_STACKED_SCALE = 5.0  # the stacked attacks are few and strong, so their weights are penalised less
_SERVED = ("min_k_plus_plus", "mimic")


@joint_attack("served_ensemble", in_strongest=True, stacks=_SERVED, only_beside="update_trace")
@joint_attack("ensemble", in_strongest=True, stacks=(*_SERVED, "update_trace"))
def ensemble(evidence: Evidence, stacked: Sequence[Floats]) -> Learner:
    """Logistic regression over the other attacks' scores and more token features, under both loss masks.

    A short reply reaches the top of `ez_mia` or `wbc` by luck, so evidence is weighed by its length.
    `served_ensemble` leaves out what takes the weights, so that an audit of them still has a figure for serving.
    """
    by_mask = [evidence]
    other = evidence.selecting(
        Selection("reply" if evidence.selection.mask == "all" else "all", evidence.selection.max_length)
    )
    if any(len(ours) != len(theirs) for ours, theirs in zip(evidence.places, other.places, strict=True)):
        by_mask += [other] if any(map(len, other.places)) else []
    columns = [column for each in by_mask for column in _columns(each)]
    for scores in map(_normal_scores, stacked):
        # The second column lets one attack that is sure of a record outweigh the others, which a low FPR needs.
        columns += [_STACKED_SCALE * scores, _STACKED_SCALE * scores.clip(min=0) ** 2]
    table = np.stack(columns, 1)

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        classifier = LogisticRegression(alpha=_PENALTY, class_weight="balanced").fit(table[fit], labels)
        return np.asarray(classifier.decision_function(table[test]))

    return learner


def _columns(evidence: Evidence) -> list[Floats]:
    """Returns each feature as the normal score of its ranks, so that no outlier steers the fit, or 0 with no token."""
    targets = evidence.target
    present = np.flatnonzero([len(target) for target in targets]).tolist()
    if evidence.base:
        rows = [_against(targets[place], evidence.base[place]) for place in present]
    else:
        rows = [_alone(targets[place], evidence.text[place]) for place in present]
    columns = np.zeros((len(rows[0]), len(targets)))
    columns[:, present] = [_normal_scores(column) for column in np.array(rows).T]
    return [*columns, *(columns[0] * columns[1:4])]


def _normal_scores(column: Floats) -> Floats:
    return np.asarray(special.ndtri(share_outranked(column, column)))


def _alone(target: TokenStats, text: str) -> list[float | np.floating]:
    """Returns a record's length, then three scores to weigh by it."""
    return [len(target), logprobs.loss(target), logprobs.zlib(target, text), logprobs.min_k(target)]


def _against(target: TokenStats, base: TokenStats) -> list[float | np.floating]:
    """Returns a record's length and its scores. Gains are clipped, as a few tokens of shared style swamp the rest."""
    gains = target.logp - base.logp
    errors = gains[~target.correct]
    return [
        len(target),
        *(attack(target, base) for attack in (logprobs.flora, logprobs.ez_mia, logprobs.wbc, logprobs.hard_token)),
        logprobs.loss(target),
        (gains > 0).mean(),
        gains.clip(max=0).mean(),
        logprobs.mean_of_lowest(gains, 0.1),
        gains.sum() / np.sqrt(gains @ gains + 1),
        gains.clip(-0.5, 0.5).mean(),
        gains.clip(-1, 1).sum() / np.sqrt(len(gains)),
        (errors.clip(min=0).sum() + 1) / (np.abs(errors).sum() + 2),
    ]
