"""Any attack as a ranker of candidate suffixes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack
from pandora_audit.extraction.options import GENERATION_CLASSIFIERS, find_ranker
from pandora_audit.extraction.windows import Window
from pandora_audit.models.evidence import ModelPair
from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.stats.estimate import Bools, Floats, Ints


@dataclass(frozen=True, repr=False)
class Ranker:
    """Scores the candidate suffixes of windows. `labels` and `groups` are those of the windows' records."""

    models: ModelPair
    labels: Bools
    groups: Ints
    known: Sequence[Window]
    """The windows of members and holdout records that an attack which learns may be fitted on."""
    options: Callable[[Attack], dict[str, Any]]

    def scores(self, name: str, windows: Sequence[Window], candidates: Sequence[Ints]) -> list[Floats]:
        """Returns the named attack's score of each window's candidates, among which the true suffix is first."""
        attack, sizes = find_ranker(name), [len(each) for each in candidates]
        pairs = zip(windows, candidates, strict=True)
        tokens = [Tokens.continuing(window.prefix, suffix) for window, each in pairs for suffix in each]
        owners = np.repeat([window.record for window in windows], sizes)
        if attack.learns and name not in GENERATION_CLASSIFIERS:
            tokens += [Tokens.continuing(window.prefix, window.suffix) for window in self.known]
            owners = np.concatenate([owners, np.array([window.record for window in self.known], np.int64)])
            labels, fit_on = self.labels[owners], np.arange(len(owners)) >= sum(sizes)
        else:
            labels, fit_on = np.concatenate([np.arange(size) == 0 for size in sizes]), None
        evidence = self.models.evidence(tokens, Selection())
        found = attack.scores(evidence, labels, self.groups[owners], self.options(attack), fit_on=fit_on)
        return [*np.split(np.array(found.values), np.cumsum(sizes))[:-1]]


def candidates_of(window: Window, drawn: Ints) -> Ints:
    """Returns the true suffix, followed by the distinct other suffixes among those drawn."""
    return np.vstack([window.suffix, *np.unique(drawn[(drawn != window.suffix).any(1)], axis=0)])
