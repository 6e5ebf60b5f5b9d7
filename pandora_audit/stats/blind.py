"""The blind check (Das et al. 2024): can members be told from holdout records without any model?"""

from collections.abc import Sequence

import numpy as np
lazy from scipy import sparse
lazy from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
lazy from sklearn.linear_model import LogisticRegression

from pandora_audit.stats.estimate import Bools, Floats, Ints, effective_count
from pandora_audit.stats.folds import cross_fit
from pandora_audit.stats.roc import Roc


def blind_auc(texts: Sequence[str], labels: Bools, groups: Ints, *, seed: int) -> float:
    """The cross-fitted AUC of a classifier on words and length."""
    # Scripts written without spaces count each character as a word.
    counts = HashingVectorizer(token_pattern=r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\u0e00-\u0e7f\u3040-\u9fff]+|[^\w\s]")
    words = counts.set_params(alternate_sign=False, norm=None, binary=True).transform(texts)
    words = TfidfTransformer().fit_transform(words[:, np.unique(words.indices)])
    length = np.log1p([len(text) for text in texts])
    features = sparse.hstack([words, ((length - length.mean()) / (length.std() + 1e-9))[:, None]], format="csr")

    def learner(fit: Ints, known: Bools, test: Ints) -> Floats:
        classifier = LogisticRegression(class_weight="balanced", max_iter=1000)
        return np.asarray(classifier.fit(features[fit], known).decision_function(features[test]))

    scores = cross_fit(learner, labels, groups, seed=seed)
    return Roc.of(scores[labels], scores[~labels]).auc.value


def blind_limit(labels: Bools, groups: Ints) -> float:
    """Four standard errors above chance, and at least 0.55."""
    return 0.5 + max(0.05, 4 * chance_error(effective_count(groups[labels]), effective_count(groups[~labels])))


def chance_error(members: float, holdout: float) -> float:
    """The standard error of the AUC of scores that carry no signal."""
    return float(np.sqrt((members + holdout + 1) / (12 * members * holdout)))
