"""Draws the records to audit, in one pass over a training set of any size."""

import heapq
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from pandora_audit.errors import InputError, Problems
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.support.progress import Progress, silent

_CHUNK_BYTES = 1 << 20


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


@dataclass(frozen=True, repr=False)
class Sample:
    members: Drawn
    holdout: Drawn
    repeated: Drawn
    """The training rows that occur most often. They leak first."""


def content_key(text: str, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"), seed=seed)


class _Reservoir:
    """Keeps the distinct records with the lowest content keys, so that the order of the rows does not matter."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._heap: list[int] = []
        self._kept: dict[int, Record] = {}
        self._keys = array("Q")
        self._empty = 0

    def offer(self, record: Record, text: str) -> None:
        if not text or text.isspace():
            self._empty += 1
            return
        key = content_key(text, self._seed)
        self._keys.append(key)
        if key in self._kept:
            return
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, -key)
        elif key < -self._heap[0]:
            del self._kept[-heapq.heapreplace(self._heap, -key)]
        else:
            return
        self._kept[key] = record

    def drawn(self, name: str) -> Drawn:
        if not self._kept:
            raise InputError(f"{name} holds no records" + (": every row is empty." if self._empty else "."))
        keys, counts = np.unique(self._keys, return_counts=True)
        repeats = counts[np.searchsorted(keys, np.array(list(self._kept), np.uint64))].tolist()
        return Drawn(list(self._kept.values()), repeats, len(self._keys) + self._empty, self._empty, len(keys))

    def most_repeated(self, count: int, again: Iterable[Record]) -> Drawn:
        keys, counts = np.unique(self._keys, return_counts=True)
        wanted = {int(keys[i]): int(counts[i]) for i in np.argsort(-counts, kind="stable")[:count] if counts[i] > 1}
        found = {key: self._kept[key] for key in wanted if key in self._kept}
        for record in again if len(found) < len(wanted) else ():
            if (key := content_key(record.text, self._seed)) in wanted:
                found.setdefault(key, record)
                if len(found) == len(wanted):
                    break
        return Drawn([found[key] for key in wanted], list(wanted.values()))


def draw(
    members: Records,
    holdout: Records | None,
    recipe: Recipe,
    *,
    max_members: int,
    max_holdout: int,
    probe_repeated: int,
    seed: int,
    progress: Progress = silent,
) -> Sample:
    """Holdout records that occur in training, or whose group does, are left out and counted."""
    problems = Problems()
    held = Drawn([], [])
    if holdout is not None:
        with problems.gathering():
            reservoir = _Reservoir(max_holdout, seed)
            for _, record in holdout.rows(recipe):
                reservoir.offer(record, record.text)
            held = reservoir.drawn(holdout.name)

    index = OverlapIndex(held.records)
    unseen_groups = {record.group for record in held.records}
    overlaps = np.zeros(len(held.records), bool)
    reservoir = _Reservoir(max_members, seed)

    def training_texts() -> Iterator[bytes]:
        for count, (_, record) in enumerate(members.rows(recipe), 1):
            text = record.text
            reservoir.offer(record, text)
            if record.group is not None:
                unseen_groups.discard(record.group)
            if count % 50_000 == 0:
                progress(f"Reading {members.name}", count, 0)
            if held.records:
                yield words(text)

    with problems.gathering():
        for chunk in chunked(training_texts()):
            overlaps[index.matches(chunk)[1]] = True
        trained = reservoir.drawn(members.name)
    problems.raise_if_any()

    shared = np.array([record.group not in unseen_groups for record in held.records], bool) & ~overlaps
    clean = np.flatnonzero(~overlaps & ~shared)
    kept = Drawn(
        [held.records[i] for i in clean], [held.repeats[i] for i in clean],
        held.read, held.empty, held.distinct, int(overlaps.sum()), int(shared.sum()),
    )  # fmt: skip
    again = (record for _, record in members.rows(recipe))
    return Sample(trained, kept, reservoir.most_repeated(probe_repeated, again))


def chunked(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(text) + 64
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
