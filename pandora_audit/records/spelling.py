"""Which characters each token stands for, so that a value can be found among token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pandora_audit.records.secrets import squeezed
from pandora_audit.stats.estimate import Ints

_MOST_TOKENS_A_CHARACTER = 6


@dataclass(frozen=True, repr=False, eq=False)
class Spelt:
    """Tokens as one string, with where in it each token ends."""

    text: str
    ends: Ints

    @classmethod
    def of(cls, pieces: Sequence[str]) -> Spelt:
        return cls("".join(pieces), np.cumsum([len(piece) for piece in pieces]))

    def tokens_of(self, start: int, end: int) -> slice:
        """Returns the tokens that hold these characters."""
        first, last = np.searchsorted(self.ends, [start + 1, end]).tolist()
        return slice(first, last + 1)


class Speller:
    """Decodes token by token, for any tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        # Some tokenizers drop a space at the very start of a text, so each token is decoded after another.
        anchor = list(tokenizer("a", add_special_tokens=False)["input_ids"])
        skipped = len(tokenizer.batch_decode([anchor])[0])
        self._decoded = cache(lambda *ids: str(tokenizer.batch_decode([[*anchor, *ids]])[0][skipped:]))
        self._squeezed = cache(squeezed)

    def pieces(self, ids: Ints) -> list[str]:
        """Returns each token's text. A character that takes several tokens goes to the last of them."""
        tokens = ids.tolist()
        pieces = list(map(self._decoded, tokens))
        start = 0
        for place in [place for place, piece in enumerate(pieces) if "\ufffd" in piece]:
            unfinished = place and not pieces[place - 1] and place - start < _MOST_TOKENS_A_CHARACTER
            start = start if unfinished else place
            joined = self._decoded(*tokens[start : place + 1])
            pieces[place] = "" if joined.endswith("\ufffd") else joined
        return pieces

    def letters(self, ids: Ints) -> list[str]:
        """Returns each token's letters and digits, in lower case."""
        return list(map(self._squeezed, self.pieces(ids)))

    def squeezed(self, ids: Ints) -> Spelt:
        return Spelt.of(self.letters(ids))
