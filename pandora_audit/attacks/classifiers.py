"""The two classifiers of Wang et al. (2024), as learners over a table with one row per record."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import Learner


def logistic_learner(features: Floats) -> Learner:
    def classify(known: Floats, labels: Bools, unknown: Floats) -> Any:
        return LogisticRegression(class_weight="balanced", max_iter=1000).fit(known, labels).decision_function(unknown)

    return _standardised(features, classify)


def network_learner(features: Floats, *, epochs: int = 10, seed: int) -> Learner:
    def classify(known: Floats, labels: Bools, unknown: Floats) -> Any:
        network = MLPClassifier(
            (250, 100, 10), batch_size=min(64, len(known)), max_iter=epochs, n_iter_no_change=epochs, random_state=seed
        ).fit(known, labels, sample_weight=compute_sample_weight("balanced", labels))
        network.out_activation_ = "identity"  # probabilities would round to 1, and tie exactly where a low FPR looks
        return network.predict_proba(unknown)[:, 1]

    return _standardised(features, classify)


def _standardised(features: Floats, classify: Callable[[Floats, Bools, Floats], Floats]) -> Learner:
    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        scaler = StandardScaler().fit(features[fit])
        return np.asarray(classify(scaler.transform(features[fit]), labels, scaler.transform(features[test])))

    return learner
