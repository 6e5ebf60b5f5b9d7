"""Compares the vocabularies of two models."""

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.models.interface import NO_TOKENIZER, Scoring
from pandora_audit.stats.estimate import Ints
from pandora_audit.support.cache import Cache


def foreign_ids(target: Scoring, other: Scoring, cache: Cache) -> Ints:
    """Returns the target's tokens that `other` lacks, such as chat markers added for fine-tuning."""
    ours = target.tokenizer
    beyond = np.arange(other.size().vocabulary or len(ours), len(ours))
    if (
        other.tokenizer_fingerprint(cache) in (target.tokenizer_fingerprint(cache), NO_TOKENIZER)
        or other.tokenizer is ours
    ):
        return beyond
    vocabulary, known = ours.get_vocab(), other.tokenizer.get_vocab()
    changed = [token for piece, token in vocabulary.items() if known.get(piece) != token]
    if len(vocabulary) - len(changed) < 0.9 * len(known):
        raise InputError(
            f"{target.name} and {other.name} have different tokenizers, so their losses cannot be compared token by "
            "token. Give the model that the target was fine-tuned from."
        )
    return np.union1d(beyond, np.array(changed, np.int64))
