"""A record as the model saw it, and the choice of which of its tokens to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pandora_audit.stats.estimate import Bools, Ints

Mask = Literal["all", "reply", "context"]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the beginning that two sequences have in common."""
    differences = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


@dataclass(frozen=True, repr=False, eq=False)
class Tokens:
    """A record's token ids, with two masks of the same length."""

    ids: Ints
    reply: Bools
    """The completion, or the assistant's trained turns. All of a plain text."""
    scorable: Bools
    """False for the first token, for an EOS that the trainer may not have appended, and for tokens new to the base."""
    unread: int = 0
    """How many more tokens the record has, at least, than the limit let us read."""

    @classmethod
    def continuing(cls, prefix: Ints, suffix: Ints) -> Tokens:
        """Returns a prefix and its continuation as one record, in which only the continuation is scored."""
        reply = np.arange(len(prefix) + len(suffix)) >= len(prefix)
        return cls(np.concatenate([prefix, suffix]), reply, reply)

    @property
    def sequence(self) -> Ints:
        """The ids up to the last scorable token, which are all that a model needs to see."""
        return self.ids[: np.flatnonzero(self.scorable).max(initial=1) + 1]


@dataclass(frozen=True)
class Selection:
    """Which tokens of a record are scored: a loss mask and a cut-off."""

    mask: Mask = "reply"
    max_length: int | None = None

    def places(self, tokens: Tokens) -> Ints:
        """Returns the positions in `tokens.ids` to score."""
        chosen = tokens.scorable if self.mask == "all" else tokens.scorable & (tokens.reply == (self.mask == "reply"))
        return np.flatnonzero(chosen[: self.max_length])
