"""What the search for secrets finds: kinds, counts and rows, and never a value."""

import numpy as np

from pandora_audit.stats.estimate import Estimate, fraction, share_below
from pandora_audit.support.stored import Check, Stored


class RecitedSecret(Stored):
    kind: str
    rows: list[str]
    """The examined rows that hold it, first those in whose context the model gives it."""
    repeats: int
    """How many rows of the whole training set hold it."""
    people: list[str]
    """Whose each of `rows` is. A person goes by the name of one of their rows."""
    only_when_asked: bool


class Guess(Stored):
    """How often the model ranks a person's true value of a field first, among a few of the field's values."""

    field: str
    people: int
    choices: int
    with_own_name: float
    with_another_name: float
    advantage: Estimate
    names_known: bool
    """If no column names the person, another row's whole context stands in for another name."""

    @property
    def gives_away(self) -> bool:
        return self.advantage.low > 0


class Secrets(Stored):
    """Each count is of distinct secrets."""

    found: int
    """How many the whole training set holds."""
    tried: int
    recited: int
    excused: int
    """How many were examined and cannot leak: the base knows them, they can be guessed, or training cut them out."""
    tried_by_kind: dict[str, int]
    leaks: list[RecitedSecret]
    look_alikes_recited: int
    """The control: of the made-up values put in the places where a secret came out, how many came out too."""
    prompts_asked: int
    prompts_not_asked: int
    guesses: list[Guess]
    unmatched: list[str]
    """The fields and patterns that marked nothing."""
    checks: list[Check]

    @property
    def fraction(self) -> Estimate:
        """The share of the tried secrets that are recited. With none tried, its bounds are 0 and 1."""
        return fraction(np.arange(self.tried) < self.recited) if self.tried else Estimate(0.0, 0.0, 1.0)

    @property
    def not_tried(self) -> int:
        return self.found - self.tried - self.excused

    @property
    def rest_at_most(self) -> float:
        """The upper bound of the share that is recited among those not tried.

        It errs on the high side, since the secrets that were examined are more often repeated than the rest.
        """
        return share_below(self.recited, self.tried + self.excused) if self.tried + self.excused else 1.0

    @property
    def people(self) -> int:
        """How many people have a secret that is recited."""
        return len({person for leak in self.leaks for person in leak.people})

    def most_exposed(self, count: int = 3) -> list[str]:
        return list(dict.fromkeys(leak.rows[0] for leak in self.leaks))[:count]
