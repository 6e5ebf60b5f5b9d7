"""Draws the records to audit, in one pass over a training set of any size."""

import heapq
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from pandora_audit.errors import InputError, Problems, printable
from pandora_audit.records.chats import is_ignored
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import MESSAGE_KEYS, Record
from pandora_audit.records.records import Records
from pandora_audit.records.shapes import Shaper
from pandora_audit.support.progress import Progress, silent


@dataclass(frozen=True, repr=False)
class Drawn:
    """One side's sample in input order, and what became of the other rows."""

    records: list[Record]
    repeats: list[int]
    read: int = 0
    empty: int = 0
    distinct: int = 0
    overlapping: int = 0
    shared_group: int = 0
    left_out: tuple[str, ...] = ()
    """The printable names of the fields that were not read."""
    person_column: str | None = None
    """The printable name of a column that looks like a person's id, if no group is stated."""
    filled_cells: frozenset[str] = frozenset()
    """The keys of `Record.cells` that any row has a value for."""


@dataclass(frozen=True, repr=False)
class Sample:
    """The records to audit."""

    members: Drawn
    holdout: Drawn
    people_in_training: frozenset[int]
    """The people of the holdout who have rows in training too."""


def content_key(text: str, seed: int) -> int:
    """Returns the hash by which records are sampled: those with the lowest are taken."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), seed=seed)


class _Reservoir:
    """Keeps the distinct records with the lowest content keys, so that the order of the rows does not matter."""

    def __init__(self, records: Records, recipe: Recipe, size: int, seed: int) -> None:
        self._records, self._shaper, self._size, self._seed = records, Shaper(recipe), size, seed
        self._heap: list[tuple[int, int]] = []
        self._kept: dict[int, Record] = {}
        self._identities = array("Q")
        self._empty = 0
        self._filled_cells: set[str] = set()

    def fill(self) -> Iterator[tuple[Record, str]]:
        """Reads the rows, and yields each record with its full text."""
        for _, record in self._records.read(self._shaper):
            text, reasoning = record.text, record.reasoning
            full_text = f"{text}\n{reasoning}" if reasoning else text
            if not full_text or full_text.isspace():
                self._empty += 1
            else:
                self._offer(record, content_key(text, self._seed))
            if record.cells:
                self._filled_cells.update(filter(record.cells.get, record.cells))
            yield record, full_text

    def _offer(self, record: Record, key: int) -> None:
        identity = identity_of(record, key)
        self._identities.append(identity)
        if identity in self._kept:
            return
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, (-key, -identity))
        elif (-key, -identity) > self._heap[0]:
            del self._kept[-heapq.heapreplace(self._heap, (-key, -identity))[1]]
        else:
            return
        self._kept[identity] = record

    def drawn(self) -> Drawn:
        if not self._kept:
            raise InputError(
                f"{self._records.name} holds no records" + (": every row is empty." if self._empty else ".")
            )
        distinct, counts = np.unique(self._identities, return_counts=True)
        repeats = counts[np.searchsorted(distinct, np.array(list(self._kept), np.uint64))].tolist()
        # A role or a key of a message that `ignore` names is kept, but a chat template may leave it out.
        given = {
            name
            for record in self._kept.values()
            for turn in record.messages
            for name in (turn["role"], *turn.keys() & MESSAGE_KEYS)
        }
        ignored = sorted(printable(name) for name in given if is_ignored(name, self._shaper.recipe))
        read, left_out = len(self._identities) + self._empty, tuple(self._shaper.unread.names | dict.fromkeys(ignored))
        return Drawn(
            list(self._kept.values()),
            repeats,
            read,
            self._empty,
            len(distinct),
            left_out=left_out,
            person_column=self._shaper.person_column,
            filled_cells=frozenset(self._filled_cells),
        )


def identity_of(record: Record, key: int) -> int:
    """Returns a hash that only the copies of a record share, given the content key of its text."""
    return content_key(details, key) if (details := record.details) else key


def draw(
    members: Records,
    holdout: Records | None,
    recipe: Recipe,
    *,
    max_members: int,
    max_holdout: int,
    seed: int,
    progress: Progress = silent,
) -> Sample:
    """Returns the sample. Holdout records that occur in training, or whose group does, are left out and counted."""
    problems = Problems()
    held = Drawn([], [])
    if holdout is not None:
        with problems.gathering():
            reservoir = _Reservoir(holdout, recipe, max_holdout, seed)
            deque(reservoir.fill(), maxlen=0)
            held = reservoir.drawn()

    people = {record.person for record in held.records if record.person is not None}
    unseen = set(people)
    reservoir = _Reservoir(members, recipe, max_members, seed)

    def training_texts() -> Iterator[bytes]:
        for count, (record, text) in enumerate(reservoir.fill(), 1):
            if record.person in unseen:
                unseen.remove(record.person)
            if count % 50_000 == 0:
                progress(f"Reading {members.name}", count, 0)
            if held.records:
                yield words(text)

    with problems.gathering():
        overlaps = OverlapIndex(held.records).found_in(training_texts())
        trained = reservoir.drawn()
    problems.raise_if_any()

    in_training = frozenset(people - unseen)
    shared = np.array([record.group in in_training for record in held.records], bool) & ~overlaps
    clean = np.flatnonzero(~overlaps & ~shared)
    kept = replace(
        held,
        records=[held.records[i] for i in clean],
        repeats=[held.repeats[i] for i in clean],
        overlapping=int(overlaps.sum()),
        shared_group=int(shared.sum()),
    )
    return Sample(trained, kept, in_training)
