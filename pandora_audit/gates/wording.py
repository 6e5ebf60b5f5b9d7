"""Figures in words that a reader who is no privacy researcher can act on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from pandora_audit.audit.results import Counts
from pandora_audit.stats.estimate import Estimate
from pandora_audit.stats.power import MOST_RECORDS, Bound, records_needed

_MOST_GROWTH = 10


def percent(share: float) -> str:
    return f"{100 * share:.2f}%" if 0 < abs(share) < 0.01 else f"{100 * share:.1f}%"


def whole_percent(share: float) -> str:
    """Returns a share that is rounded to neither none nor all unless it is."""
    return "under 1%" if 0 < share < 0.01 else f"{int(100 * share + 1e-9)}%"


def round_percent(share: float) -> str:
    return f"{100 * share:g}%"


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def tpr_name(fpr: float) -> str:
    return f"TPR at {round_percent(fpr)} FPR"


@dataclass(frozen=True)
class Unit:
    """How a kind of figure, and a limit on it, are written."""

    figure: Callable[[float], str]
    limit: Callable[[float], str] = "{:g}".format
    most: float = 1
    """The highest value that such a figure can have."""

    def bounded(self, estimate: Estimate) -> str:
        low, high = (self.figure(bound).removesuffix(" bits") for bound in (estimate.low, estimate.high))
        return f"{self.figure(estimate.value)} ({low} to {high})"


SHARE = Unit(percent, round_percent)
AUC = Unit("{:.3f}".format)
CHANGE = Unit("{:+.3f}".format)
COUNT = Unit("{:,.0f}".format, most=math.inf)
BITS = Unit("{:.1f} bits".format, "{:g} bits".format, most=10)


def odds(share: float) -> str:
    """Returns a share in words, as in "about 2 in 3"."""
    if share <= 0:
        return "none of the"
    if share > 0.95:
        return "nearly all" if share < 1 else "all"
    if share < 0.15:
        return f"about 1 in {round(1 / share):,}"
    simple = Fraction(share).limit_denominator(10 if share > 0.85 else 6)
    return f"about {simple.numerator} in {simple.denominator}"


def row_list(names: list[str]) -> str:
    """Returns records by file, as in "train.jsonl rows 412, 77, 903"."""
    by_file: dict[str, list[str]] = {}
    for name in names:
        file, _, row = name.rpartition(" row ")
        by_file.setdefault(file, []).append(row)
    return "; ".join(f"{file} row{'s' * (len(rows) > 1)} {', '.join(rows)}" for file, rows in by_file.items())


def more_records(bound: Bound, limit: float, members: Counts, holdout: Counts | None, counted: int) -> str:
    """Says which file needs about how many more records. `counted` members went into the figure."""
    known = holdout.independent if holdout else MOST_RECORDS
    needed = records_needed(bound, limit, counted, known)
    if needed is None or any(
        wanted > _MOST_GROWTH * max(had, 500) for wanted, had in zip(needed, (counted, known), strict=True)
    ):
        return "The figure is so near the limit that more records are unlikely to settle it."
    wishes = []
    if needed[0] > counted:
        extra = round((needed[0] - counted) * members.audited / counted)
        where = "raise `max_members`" if members.distinct > members.sampled else f"in {members.source}"
        wishes.append(f"{_roughly(extra)} more members ({where})")
    if holdout and needed[1] > known:
        extra = round((needed[1] - known) * holdout.audited / known)
        where = "raise `max_holdout`" if holdout.distinct > holdout.sampled else f"in {holdout.source}"
        wishes.append(f"{_roughly(extra)} more holdout records ({where})")
    return f"About {' and '.join(wishes)} should settle it."


def _roughly(count: int) -> str:
    """Returns a count rounded up to two significant digits."""
    step = 10 ** max(0, len(str(count)) - 2)
    return f"{-(-count // step) * step:,}"


def outlook(bound: Bound, limit: float, unit: Unit, members: Counts, holdout: Counts | None, counted: int) -> str:
    """Says whether these records could pass a model that leaks nothing."""
    reach = bound(counted, holdout.independent if holdout else 0)
    certified = f"A model that leaks nothing would show an upper bound near {unit.figure(reach)}."
    if reach < limit:
        return f"can be decided. {certified}"
    return f"can fail, but will hardly pass. {certified} {more_records(bound, limit, members, holdout, counted)}"
