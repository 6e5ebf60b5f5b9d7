"""Cross-fitting: every record is scored once, by a fit that saw neither it nor its group."""

from collections.abc import Callable

import numpy as np

from pandora_audit.errors import NotMeasurableError
from pandora_audit.stats.estimate import Bools, Floats, Ints

Learner = Callable[[Ints, Bools, Ints], Floats]
"""Given the rows to fit on, their labels, and the rows to score, returns the scores. It sees no other label."""

FOLDS = 5
FEWEST_GROUPS = 2 * FOLDS


def cross_fit(
    learner: Learner, labels: Bools, groups: Ints, *, seed: int, fit_on: Bools | None = None, known: int | None = None
) -> Floats:
    """`fit_on` marks the rows whose labels are real, and `known` caps those of each side that one fit may use."""
    rng = np.random.default_rng(seed)
    folds = assign_folds(labels, groups, rng)
    scores = np.empty(len(labels))
    for fold in range(FOLDS):
        usable = (folds != fold) & (True if fit_on is None else fit_on)
        fit = np.concatenate([rng.permutation(np.flatnonzero(usable & (labels == side)))[:known] for side in (0, 1)])
        test = np.flatnonzero(folds == fold)
        scores[test] = learner(fit, labels[fit], test)
    return scores


def assign_folds(labels: Bools, groups: Ints, rng: np.random.Generator) -> Ints:
    """Deal shuffled groups to the folds, side by side, so that each fold gets its share of both."""
    names, codes = np.unique(groups, return_inverse=True)
    fewest = min(len(np.unique(codes[labels == side])) for side in (True, False))
    if fewest < FEWEST_GROUPS:
        raise NotMeasurableError(
            f"Fitting takes at least {FEWEST_GROUPS} independent records on each side, and one side has {fewest}."
        )
    has_members = np.bincount(codes, weights=labels) > 0
    fold_of_group = np.lexsort((rng.random(len(names)), has_members)).argsort() % FOLDS
    return fold_of_group[codes]
