"""The gated figure: who is extracted by greedy decoding or by generate-then-rank, generating for as few as possible."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.ranking import Ranker, candidates_of
from pandora_audit.extraction.windows import Window
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import Generating


class Outcome(NamedTuple):
    """What became of one window. The fields are those of `Attempt`."""

    probability: float
    greedy: bool
    ranked: bool
    boilerplate: bool
    undecided: bool

    @property
    def how_revealing(self) -> tuple[float, ...]:
        extracted = (self.greedy or self.ranked) and not self.boilerplate
        return extracted, not self.boilerplate, self.undecided, self.probability


def try_windows(
    evidence: Evidence, windows: Sequence[Window], ranker: Ranker, options: ExtractionOptions
) -> list[Outcome]:
    """Returns the outcome of each window.

    The number of draws that equal the true suffix is binomial in its probability, so it is drawn directly. Only when
    it is above zero, and greedy decoding has not settled the matter, are the other draws needed as rivals.
    """
    assert options.ranker
    generations, rng = options.generations, np.random.default_rng(evidence.models.seed)
    greedy, probability = chances(evidence, windows)
    true_draws = rng.binomial(generations, probability.clip(max=1))
    undecided = ~greedy & (true_draws > 0) & (not isinstance(evidence.models.target, Generating))
    true_draws[undecided] = 0
    ranked = (true_draws == generations) & (true_draws > 0)
    contested = np.flatnonzero(~greedy & ~ranked & (true_draws > 0)).tolist()
    if contested:
        chosen = [windows[place] for place in contested]
        candidates = [
            candidates_of(window, drawn[(drawn != window.suffix).any(1)][: generations - true_draws[place]])
            for place, window, drawn in zip(contested, chosen, draws(evidence, chosen, generations, rng), strict=True)
        ]
        ranked[contested] = [scores[0] >= scores.max() for scores in ranker.scores(options.ranker, chosen, candidates)]

    boilerplate = np.zeros(len(windows), bool)
    # A settled window is a stretch, which holds by definition what the base does not give.
    hits = [index for index in np.flatnonzero(greedy | ranked).tolist() if windows[index].probability is None]
    if evidence.models.base and hits:
        base_greedy, base_probability = chances(evidence, [windows[index] for index in hits], of_base=True)
        boilerplate[hits] = base_greedy | (
            ((1 - base_probability) ** generations <= 0.5) & isinstance(evidence.models.base, Generating)
        )
    return list(
        map(Outcome, *(each.tolist() for each in (probability, greedy, ranked, boilerplate, undecided)), strict=True)
    )
