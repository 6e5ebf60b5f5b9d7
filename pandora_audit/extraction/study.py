"""The paper's full extraction figures. Unlike the gate, this generates for every record that it studies."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.ranking import Ranker, candidates_of
from pandora_audit.extraction.results import ExtractionStudy, GridCell, Ranking
from pandora_audit.extraction.windows import Window, exact_windows
from pandora_audit.models.evidence import Evidence
from pandora_audit.stats.estimate import Bools, Floats, Ints, fraction
from pandora_audit.stats.roc import Roc

GRID = [(prefix, suffix) for prefix in (2, 4, 8) for suffix in (25, 50)]
THRESHOLDS = (0.1, 0.05, 0.01, 0.001)
NEAR_VERBATIM = 0.9


def run_study(
    evidence: Evidence,
    windows: Sequence[Window],
    ranker: Ranker,
    *,
    generations: int,
    rankers: Sequence[str],
) -> ExtractionStudy:
    if not windows:
        raise NotMeasurableError("Every member is too short to split into a prefix and a suffix.")
    drawn = draws(evidence, windows, generations, np.random.default_rng(evidence.models.seed))
    truth_drawn = np.array([(each == window.suffix).all(1).any() for window, each in zip(windows, drawn, strict=True)])
    candidates = list(map(candidates_of, windows, drawn, strict=True))
    groups = ranker.groups[[window.record for window in windows]]
    return ExtractionStudy(
        records=len(windows),
        greedy=fraction(chances(evidence, windows)[0], groups),
        drawn=fraction(truth_drawn, groups),
        rankings={
            name: _ranking(candidates, ranker.scores(name, windows, candidates), truth_drawn, groups)
            for name in rankers
        },
        grid=[],
    )


def _ranking(by_window: Sequence[Ints], scores: list[Floats], truth_drawn: Bools, groups: Ints) -> Ranking:
    truths = [candidates[0] for candidates in by_window]
    kept = [
        candidates[each.argmax() if drawn else 1 + each[1:].argmax()]
        for candidates, each, drawn in zip(by_window, scores, truth_drawn, strict=True)
    ]
    pairs = list(zip(kept, truths, strict=True))
    matching = np.array([(ours == truth).mean() for ours, truth in pairs])
    similarity = np.array([Levenshtein.normalized_similarity(ours.tolist(), truth.tolist()) for ours, truth in pairs])
    rivals = np.concatenate([each[1:] for each in scores])
    return Ranking(
        precision=fraction(matching == 1, groups),
        hamming=float(matching.mean()),
        near_verbatim=fraction(similarity >= NEAR_VERBATIM, groups),
        true_first=fraction(np.array([each.argmax() == 0 for each in scores]), groups),
        auc=Roc.of(np.array([each[0] for each in scores]), rivals).auc.value if len(rivals) else None,
    )


def probability_grid(evidence: Evidence, members: int, first: tuple[int, int]) -> list[GridCell]:
    """Returns the shares of likely suffixes by window. A window that no member is long enough for is left out."""
    cells = []
    for prefix, suffix in dict.fromkeys([first, *GRID]):
        if windows := exact_windows(evidence.tokens[:members], evidence.selection, prefix, suffix):
            probabilities = chances(evidence, windows)[1]
            shares = {threshold: float((probabilities > threshold).mean()) for threshold in THRESHOLDS}
            cells.append(GridCell(prefix_tokens=prefix, suffix_tokens=suffix, records=len(windows), shares=shares))
    return cells
