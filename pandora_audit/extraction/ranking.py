"""Any attack as a ranker of candidate suffixes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack
from pandora_audit.evidence import Evidence
from pandora_audit.extraction.options import GENERATION_CLASSIFIERS, find_ranker
from pandora_audit.extraction.windows import Window
from pandora_audit.records.tokens import Tokens, View
from pandora_audit.stats.estimate import Bools, Floats, Ints


@dataclass(frozen=True, repr=False)
class Contest:
    """Each window's true suffix beside the distinct other suffixes drawn for it."""

    evidence: Evidence
    labels: Bools
    groups: Ints
    known: Sequence[Window]
    """The windows of members and holdout records that an attack which learns may be fitted on."""
    windows: Sequence[Window]
    suffixes: Sequence[Ints]
    """Per window, (candidates, length), with the true suffix first."""
    options: Callable[[Attack], dict[str, Any]]
    _evidence: dict[bool, Evidence] = field(default_factory=dict)

    def scores(self, ranker: str) -> list[Floats]:
        attack = find_ranker(ranker)
        sizes = [len(each) for each in self.suffixes]
        owners = np.repeat([window.record for window in self.windows], sizes)
        with_known = attack.learns and ranker not in GENERATION_CLASSIFIERS
        if with_known:
            known = np.array([window.record for window in self.known], np.int64)
            owners = np.concatenate([owners, known])
            labels, fit_on = self.labels[owners], np.arange(len(owners)) >= sum(sizes)
        else:
            labels, fit_on = np.concatenate([np.arange(size) == 0 for size in sizes]), None
        if with_known not in self._evidence:
            pairs = zip(self.windows, self.suffixes, strict=True)
            tokens = [Tokens.continuing(window.prefix, suffix) for window, each in pairs for suffix in each]
            tokens += [Tokens.continuing(window.prefix, window.suffix) for window in self.known if with_known]
            self._evidence[with_known] = self.evidence.about(tokens, View())
        found = attack.scores(
            self._evidence[with_known], labels, self.groups[owners], self.options(attack), fit_on=fit_on
        )
        return np.split(found, np.cumsum(sizes))[:-1]


def lineup(window: Window, drawn: Ints) -> Ints:
    rivals = drawn[(drawn != window.suffix).any(1)]
    return np.vstack([window.suffix, *np.unique(rivals, axis=0)])
