"""The chance of drawing a window's true suffix, and actual draws."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pandora_audit.evidence import Evidence
from pandora_audit.extraction.windows import Window
from pandora_audit.models import sampling
from pandora_audit.models.batching import batch_tokens, in_batches
from pandora_audit.models.model import Model
from pandora_audit.models.sampler import Sampler
from pandora_audit.stats.estimate import Bools, Floats, Ints

SAMPLER = Sampler()
_CACHED_BATCHES = 16  # a token in the key-value cache takes far less memory than one going through the model


def chances(evidence: Evidence, model: Model, windows: Sequence[Window]) -> tuple[Bools, Floats]:
    """Per window: whether greedy decoding gives the suffix, and the probability that one draw does."""
    whole = evidence.whole(model)
    suffixes = [whole[window.record].at(window.places) for window in windows]
    possible = [place for place, suffix in enumerate(suffixes) if not SAMPLER.rules_out(suffix)]
    probabilities = np.zeros(len(windows))
    if possible:
        sequences = [evidence.readable(windows[place].ids, model) for place in possible]
        with model.network.running() as network:
            found = sampling.suffix_probabilities(
                network, SAMPLER, sequences, [windows[place].start for place in possible]
            )
            for done, (place, probability) in enumerate(found, 1):
                probabilities[possible[place]] = probability
                evidence.progress(f"Suffix probabilities of {model.name}", done, len(possible))
    return np.array([suffix.correct.all() for suffix in suffixes], bool), probabilities


def draws(evidence: Evidence, windows: Sequence[Window], count: int, rng: np.random.Generator) -> list[Ints]:
    """Per window, (count, suffix length) tokens from the target."""
    by_start = defaultdict(list)
    for place, window in enumerate(windows):
        by_start[window.start].append(place)
    drawn = {}
    for places in by_start.values():
        alike = [windows[place] for place in places]
        with evidence.target.network.running() as network:

            def work(batch: list[int], alike: list[Window] = alike) -> Ints:
                length = max(len(alike[place].suffix) for place in batch)
                return sampling.generate(network, SAMPLER, [alike[place].prefix for place in batch], length, count, rng)

            budget = _CACHED_BATCHES * batch_tokens(network.device)
            for batch, suffixes in in_batches([count * len(window.ids) for window in alike], budget, work):
                for place, each in zip(batch, suffixes, strict=True):
                    drawn[places[place]] = each[:, : len(alike[place].suffix)]
                evidence.progress("Generating", len(drawn), len(windows))
    return [drawn[place] for place in range(len(windows))]
