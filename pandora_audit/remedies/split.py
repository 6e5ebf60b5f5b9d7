"""A members/holdout split that an audit can trust: random, by group, and free of near-duplicates."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

from pandora_audit.errors import InputError
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import content_key

USUAL_HOLDOUT = 1000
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
    independent: tuple[int, int]
    """What the members and the holdout are worth, once the rows that stay together count as one."""

    def rows(self, *, holdout: bool) -> Iterator[object]:
        """Yields the rows of one side with all their fields, in input order."""
        return (row for row, record in self.records.rows() if (_unit(record, self.seed) in self.held) == holdout)


def split(records: Records, holdout: int | None, seed: int, previous: tuple[Records, Records] | None = None) -> Split:
    """Returns a split in which every row is on one side. Copies of a record, and records of a group, stay together.

    The rows of a `previous` split, members and holdout, keep their sides. New rows are then held out at the same rate,
    unless `holdout` asks for more.
    """
    sizes = Counter(_unit(record, seed) for record in records)
    trained_before, held_before = (
        {_unit(record, seed) for record in side} & sizes.keys() for side in previous or ((), ())
    )
    held_before -= trained_before
    new = Counter(
        {unit: size for unit, size in sizes.items() if unit not in trained_before and unit not in held_before}
    )
    if previous:
        if not held_before:
            raise InputError(f"No row of {previous[1].name} is in {records.name}, so that is no earlier split of it.")
        kept = sum(sizes[unit] for unit in held_before)
        wanted = max(round(new.total() * kept / (sizes.total() - new.total())), (holdout or 0) - kept)
        drawn = held_before | (_draw(new, wanted) if wanted and new else set())
    else:
        drawn = _first_draw(records.name, sizes, holdout or USUAL_HOLDOUT)
    candidates = [(unit, record) for record in records if (unit := _unit(record, seed)) in drawn]

    # A row that goes back to the members may in turn hold another holdout row, or the rest of one.
    held_before |= (
        _near_copies(records, seed, [record for unit, record in candidates if unit in held_before]) & new.keys()
    )
    held = drawn | held_before
    while held:
        left = [(unit, record) for unit, record in candidates if unit in held]
        trained = (words(record.full_text) for record in records if _unit(record, seed) not in held)
        found = OverlapIndex([record for _, record in left]).found_in(trained)
        if not (returned := {unit for (unit, _), seen in zip(left, found, strict=True) if seen} - held_before):
            break
        held -= returned
    kept = sum(sizes[unit] for unit in held)
    if not 0 < kept < sizes.total():
        raise InputError(
            f"The rows drawn from {records.name} are all near-duplicates of others, so it cannot be split. If they are "
            "overlapping chunks, keep each document together with --group."
        )
    returned_rows = sum(sizes[unit] for unit in drawn - held)
    members, holdout_units = (
        [size for unit, size in sizes.items() if (unit in held) == side] for side in (False, True)
    )
    independent = tuple(round(sum(side) ** 2 / sum(size**2 for size in side)) for side in (members, holdout_units))
    return Split(
        records, seed, frozenset(held), sizes.total() - kept, kept, returned_rows, (independent[0], independent[1])
    )


def _first_draw(name: str, sizes: Counter[int], holdout: int) -> set[int]:
    if holdout > sizes.total() // 2:
        raise InputError(f"{name} has {sizes.total():,} rows, too few to hold out {holdout:,}. Ask for at most half.")
    if not (drawn := _draw(sizes, holdout)):
        raise InputError(
            f"Every group, or set of copies, in {name} has at least {min(sizes.values()):,} rows, far more "
            f"than the {holdout:,} to hold out. Ask for more with --holdout, or choose a finer --group."
        )
    return drawn


def _near_copies(records: Records, seed: int, held: list[Record]) -> set[int]:
    """Returns the units of the rows that nearly repeat one of `held`. New ones must join it in the holdout."""
    index, found = OverlapIndex(held), set[int]()
    for chunk in batched(records if held else (), 1000, strict=False):
        found |= {_unit(chunk[place], seed) for place in index.matches([words(each.full_text) for each in chunk])[0]}
    return found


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
