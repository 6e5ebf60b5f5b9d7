"""The chance of drawing a window's true suffix, and actual draws."""

from collections.abc import Sequence

import numpy as np

from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.windows import Window
from pandora_audit.models.decoding import Decoding
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import Generating
from pandora_audit.stats.estimate import Bools, Floats, Ints

DECODING = Decoding()


def chances(evidence: Evidence, windows: Sequence[Window], *, of_base: bool = False) -> tuple[Bools, Floats]:
    """Returns, for each window, whether greedy decoding gives the suffix, and the probability that one draw does.

    For a model that cannot generate, the probability is an upper bound.
    """
    models = evidence.models
    model, stats = (models.base, evidence.base_all) if of_base else (models.target, evidence.target_all)
    assert model
    assert stats is not None
    suffixes = [stats[window.record].at(window.places) for window in windows]
    probabilities = np.array([window.probability or 0.0 for window in windows])
    possible = [
        index
        for index, suffix in enumerate(suffixes)
        if windows[index].probability is None and not DECODING.rules_out(suffix)
    ]
    if not isinstance(model, Generating):
        probabilities[possible] = [DECODING.upper_bound(suffixes[index]) for index in possible]
    elif possible:
        fitted = [windows[index].within(models.context_length) for index in possible]
        sequences = [models.readable(window.ids, model) for window in fitted]
        found = model.suffix_probabilities(DECODING, sequences, [window.start for window in fitted])
        for done, (row, probability) in enumerate(found, 1):
            probabilities[possible[row]] = probability
            models.workspace.progress(f"Suffix probabilities of {model.name}", done, len(possible))
    return np.array([suffix.correct.all() for suffix in suffixes], bool), probabilities


def draws(evidence: Evidence, windows: Sequence[Window], count: int, rng: np.random.Generator) -> list[Ints]:
    """Returns, for each window, (count, suffix length) tokens sampled from the target."""
    target, drawn = evidence.models.target, {}
    if not isinstance(target, Generating):
        raise NotMeasurableError(f"{target.name} cannot generate text.")
    windows = [window.within(evidence.models.context_length) for window in windows]
    prefixes, lengths = [window.prefix for window in windows], [len(window.suffix) for window in windows]
    for index, suffixes in target.generate(DECODING, prefixes, lengths, count, rng):
        drawn[index] = suffixes
        evidence.models.workspace.progress("Generating", len(drawn), len(windows))
    return [drawn[index] for index in range(len(windows))]
