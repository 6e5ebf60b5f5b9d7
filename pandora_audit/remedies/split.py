"""A members/holdout split that an audit can trust: random, by group, and free of near-duplicates."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from pandora_audit.errors import InputError
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import content_key

_MOST_EXCESS = 0.1


@dataclass(frozen=True, repr=False)
class Split:
    """Which rows are held out, and how many are on each side."""

    records: Records
    seed: int
    held: frozenset[int]
    members: int
    holdout: int
    returned: int
    """Rows that were drawn for the holdout, but go to the members because they occur there too."""

    def rows(self, *, holdout: bool) -> Iterator[object]:
        """Yields the rows of one side with all their fields, in input order."""
        return (row for row, record in self.records.rows() if (_unit(record, self.seed) in self.held) == holdout)


def split(records: Records, holdout: int, seed: int) -> Split:
    """Returns a split in which every row is on one side. Copies of a record, and records of a group, stay together."""
    sizes = Counter(_unit(record, seed) for record in records)
    if holdout > sizes.total() // 2:
        raise InputError(
            f"{records.name} has {sizes.total():,} rows, too few to hold out {holdout:,}. Ask for at most half."
        )
    drawn = _draw(sizes, holdout)
    if not drawn:
        raise InputError(
            f"Every group, or set of copies, in {records.name} has at least {min(sizes.values()):,} rows, far more "
            f"than the {holdout:,} to hold out. Ask for more with --holdout, or choose a finer --group."
        )
    candidates = [(unit, record) for record in records if (unit := _unit(record, seed)) in drawn]

    # A row that goes back to the members may in turn hold another holdout row, or the rest of one.
    held = set(drawn)
    while held:
        left = [(unit, record) for unit, record in candidates if unit in held]
        trained = (words(record.full_text) for record in records if _unit(record, seed) not in held)
        found = OverlapIndex([record for _, record in left]).found_in(trained)
        if not found.any():
            break
        held -= {unit for (unit, _), seen in zip(left, found, strict=True) if seen}
    kept = sum(sizes[unit] for unit in held)
    if not 0 < kept < sizes.total():
        raise InputError(
            f"The rows drawn from {records.name} are all near-duplicates of others, so it cannot be split. If they are "
            "overlapping chunks, keep each document together with --group."
        )
    return Split(records, seed, frozenset(held), sizes.total() - kept, kept, len(candidates) - kept)


def _draw(sizes: Counter[int], holdout: int) -> set[int]:
    """Returns the units with the lowest keys that make up `holdout` rows, passing over those that are too large."""
    drawn, rows = set(), 0
    most = max(holdout * (1 + _MOST_EXCESS), min(2 * holdout, min(sizes.values())))
    for unit in sorted(sizes):
        if rows + sizes[unit] <= most:
            drawn.add(unit)
            rows += sizes[unit]
            if rows >= holdout:
                break
    return drawn


def _unit(record: Record, seed: int) -> int:
    """Returns the key that the rows which must stay together share."""
    return content_key(record.full_text if record.group is None else str(record.group), seed)
