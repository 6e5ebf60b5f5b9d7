"""The gated figure: who is extracted by greedy decoding or by generate-then-rank, generating for as few as possible."""

from collections.abc import Sequence

import numpy as np

from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.ranking import Ranker, candidates_of
from pandora_audit.extraction.results import Attempt
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import Generating


def attempt_extraction(
    evidence: Evidence, ranker: Ranker, options: ExtractionOptions, rows: Sequence[tuple[str, str, int]]
) -> dict[int, Attempt]:
    """Tries all of the ranker's windows, and returns the most revealing attempt on each record, by its index.

    `rows` has each record's name, its person and its repeats.

    The number of draws that equal the true suffix is binomial in its probability, so it is drawn directly. Only when
    it is above zero, and greedy decoding has not settled the matter, are the other draws needed as rivals.
    """
    assert options.ranker
    windows, generations, rng = ranker.known, options.generations, np.random.default_rng(evidence.models.seed)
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

    order = np.lexsort((probability, undecided, ~boilerplate, (greedy | ranked) & ~boilerplate))
    best = {windows[index].record: index for index in order}
    return {
        record: Attempt(
            **dict(zip(("name", "person", "repeats"), rows[record], strict=True)),
            group=ranker.groups[record],
            prefix_tokens=windows[index].start,
            suffix_tokens=len(windows[index].suffix),
            probability=probability[index],
            greedy=bool(greedy[index]),
            ranked=bool(ranked[index]),
            boilerplate=bool(boilerplate[index]),
            undecided=bool(undecided[index]),
            in_context=windows[index].in_context,
        )
        for record, index in sorted(best.items())
    }
