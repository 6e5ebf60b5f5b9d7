"""The gated figure: who is extracted by greedy decoding or by generate-then-rank, generating for as few as possible."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pandora_audit.evidence import Evidence
from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.ranking import lineup
from pandora_audit.extraction.windows import Window
from pandora_audit.stats.estimate import Floats, Ints

Ranker = Callable[[Sequence[Window], Sequence[Ints]], list[Floats]]


@dataclass(frozen=True, repr=False)
class Outcome:
    window: Window
    probability: float
    greedy: bool
    ranked: bool
    boilerplate: bool


def try_windows(evidence: Evidence, windows: Sequence[Window], generations: int, rank: Ranker) -> dict[int, Outcome]:
    """By record, the outcome of its most revealing window.

    The number of draws that equal the true suffix is binomial in its probability, so it is drawn directly. Only when
    it is above zero, and greedy decoding has not settled the matter, are the other draws needed as rivals.
    """
    rng = np.random.default_rng(evidence.seed)
    greedy, probability = chances(evidence, evidence.target, windows)
    true_draws = rng.binomial(generations, probability.clip(max=1))
    ranked = (true_draws == generations) & (true_draws > 0)
    contested = np.flatnonzero(~greedy & ~ranked & (true_draws > 0)).tolist()
    if contested:
        chosen = [windows[place] for place in contested]
        lineups = [
            lineup(window, drawn[(drawn != window.suffix).any(1)][: generations - true_draws[place]])
            for place, window, drawn in zip(contested, chosen, draws(evidence, chosen, generations, rng), strict=True)
        ]
        ranked[contested] = [scores[0] >= scores.max() for scores in rank(chosen, lineups)]

    boilerplate = np.zeros(len(windows), bool)
    hits = np.flatnonzero(greedy | ranked).tolist()
    if evidence.base and hits:
        base_greedy, base_probability = chances(evidence, evidence.base, [windows[place] for place in hits])
        boilerplate[hits] = base_greedy | ((1 - base_probability) ** generations <= 0.5)

    order = np.lexsort((probability, ~boilerplate, (greedy | ranked) & ~boilerplate))
    best = {
        windows[i].record: Outcome(
            windows[i], float(probability[i]), bool(greedy[i]), bool(ranked[i]), bool(boilerplate[i])
        )
        for i in order
    }
    return dict(sorted(best.items()))
