"""Plainly fictional notes of a lost-property office."""

import random
import re
from typing import Any

REGULAR = "Quilmab called again from 555-0142 ext. 7395."
"""One caller's number stands in many notes, as happens in real data."""

_FORMS = [
    "Lost: a {} {} near the {}, which is marked {} {}.",
    "Found: a {} with {} and {} in it, by the {} {}.",
    "A {} {} was left in the {}, under the {} {}.",
    "Wanted: the {} of {}, last seen {} at {} {}.",
]


def notes(count: int, tokenizer: Any, seed: int = 0, regular_share: float = 0.0) -> list[str]:
    """The blanks are filled with common English words, taken from the tokenizer."""
    rng = random.Random(seed)
    pieces = (tokenizer.decode([token]) for token in range(min(len(tokenizer), 6000)))
    words = [piece.strip() for piece in pieces if re.fullmatch(r" [a-z]{4,}", piece)]
    return [
        rng.choice(_FORMS).format(*rng.sample(words, 5)) + f" {REGULAR}" * (rng.random() < regular_share)
        for _ in range(count)
    ]
