"""A members/holdout split that an audit can trust: random, by group, and free of near-duplicates."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import chunked, content_key


@dataclass(frozen=True, repr=False)
class Split:
    records: Records
    seed: int
    held: frozenset[int]
    members: int
    holdout: int
    returned: int
    """Rows that were drawn for the holdout, but go to the members because they occur there too."""

    def rows(self, *, holdout: bool) -> Iterator[object]:
        return (row for row, record in self.records.rows() if (_unit(record, self.seed) in self.held) == holdout)


def split(records: Records, holdout: int, seed: int) -> Split:
    """Every row ends up on one side. Copies of a record, and records of a group, stay together."""
    sizes = Counter(_unit(record, seed) for record in records)
    if holdout > sizes.total() // 2:
        raise InputError(
            f"{records.name} has {sizes.total():,} rows, too few to hold out {holdout:,}. Ask for at most half."
        )
    units = heapq.nsmallest(holdout, sizes)
    drawn = set(units[: int(np.searchsorted(np.cumsum([sizes[unit] for unit in units]), holdout)) + 1])
    candidates = [(unit, record) for record in records if (unit := _unit(record, seed)) in drawn]
    index = OverlapIndex([record for _, record in candidates])

    held = set(drawn)
    trained: Iterable[bytes] = (words(record.text) for record in records if _unit(record, seed) not in drawn)
    # A row that goes back to the members may in turn contain another holdout row.
    while seen := held & {candidates[place][0] for chunk in chunked(trained) for place in index.matches(chunk)[1]}:
        held -= seen
        trained = [words(record.text) for unit, record in candidates if unit in seen]
    kept = sum(sizes[unit] for unit in held)
    if not 0 < kept < sizes.total():
        raise InputError(
            f"The rows of {records.name} are all near-duplicates, or all of one group, so they cannot be split."
        )
    return Split(records, seed, frozenset(held), sizes.total() - kept, kept, len(candidates) - kept)


def _unit(record: Record, seed: int) -> int:
    return content_key(record.text if record.group is None else str(record.group), seed)
