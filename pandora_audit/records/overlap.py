"""Finds the indexed records that occur, exactly or nearly, in a stream of others.

A text is reduced to its words, without case or punctuation, and cut into shingles: the 16 bytes from each word's start.
An indexed record occurs in another that has the same words, or 70% of its shingles. Shingles that many indexed records
share (a system prompt, a form's headings) are left out, since they say nothing about any one record.
A record with a reply must also share 70% of the reply's words: one question with two answers is two records.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy import sparse

from pandora_audit.records.record import Record
from pandora_audit.stats.estimate import Ints

CONTAINED = 0.7
_FEWEST_SHINGLES = 5
_SHINGLE_BYTES = 16
_FILTER_BITS = 24
_MOST_SHARERS = 40
_PUNCTUATION_TO_SPACE = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))


def words(text: str) -> bytes:
    if not text.isascii():
        text = text.translate(_TYPOGRAPHY) if any(mark in text for mark in _MARKS) else text
    return b" ".join(text.lower().encode(errors="replace").translate(_PUNCTUATION_TO_SPACE).split())


_MARKS = "\u00a0\u2013\u2014\u2018\u2019\u201c\u201d"
_TYPOGRAPHY = dict.fromkeys(map(ord, _MARKS), " ")


class OverlapIndex:
    def __init__(self, records: Sequence[Record]) -> None:
        texts = [words(record.full_text) for record in records]
        self._replies = [set(words(record.reply).split()) for record in records]
        self._exact: dict[int, list[int]] = {}
        for place, text in enumerate(texts):
            if text:
                self._exact.setdefault(xxhash.xxh3_64_intdigest(text), []).append(place)
        owners, hashes = _shingles(texts)
        known, columns = np.unique(hashes, return_inverse=True)
        matrix = _incidence(columns, owners, (len(known), len(texts)))
        rare = np.diff(matrix.indptr) <= min(max(8, len(texts) // 100), _MOST_SHARERS)
        self._known, self._owners = known[rare], matrix[rare]
        sizes = np.bincount(self._owners.indices, minlength=len(texts))
        self._needed = np.where(sizes >= _FEWEST_SHINGLES, CONTAINED * sizes, np.inf)
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[_slot(self._known)] = True

    def matches(self, texts: Sequence[bytes]) -> tuple[Ints, Ints]:
        """Pairs of a place in `texts`, which have been through `words`, and an indexed record that occurs there."""
        exact = [
            (place, indexed)
            for place, text in enumerate(texts)
            for indexed in self._exact.get(xxhash.xxh3_64_intdigest(text), ())
        ]
        owners, hashes = _shingles(texts)
        maybe = np.flatnonzero(self._filter[_slot(hashes)])
        columns = np.searchsorted(self._known, hashes[maybe]).clip(max=len(self._known) - 1)
        found = self._known[columns] == hashes[maybe]
        shared = (
            _incidence(owners[maybe][found], columns[found], (len(texts), len(self._known))) @ self._owners
        ).tocoo()
        near = shared.data >= self._needed[shared.col]
        vocabulary = cache(lambda place: set(texts[place].split()))
        answered_alike = [
            (place, indexed)
            for place, indexed in zip(shared.row[near].tolist(), shared.col[near].tolist(), strict=True)
            if not (reply := self._replies[indexed]) or len(reply & vocabulary(place)) >= CONTAINED * len(reply)
        ]
        places, indexed = np.array(exact + answered_alike, dtype=np.int64).reshape(-1, 2).T
        return places, indexed


def _slot(hashes: NDArray[np.uint64]) -> Ints:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _incidence(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape=shape).astype(np.int32)


def _shingles(texts: Sequence[bytes]) -> tuple[Ints, NDArray[np.uint64]]:
    """For each shingle, the place of its text and its hash."""
    joined = b" " + b" ".join(texts) + bytes(_SHINGLE_BYTES)
    data = np.frombuffer(joined, np.uint8)
    # Scripts written without spaces take three bytes a character, and there every character starts a shingle.
    starts = np.flatnonzero((data[:-1] == 32) | (data[1:] >= 0xE0)) + 1
    ends = np.cumsum([len(text) + 1 for text in texts], dtype=np.int64)
    owners = np.repeat(np.arange(len(texts)), np.diff(np.searchsorted(starts, ends, "right"), prepend=0))
    whole = np.flatnonzero(starts + _SHINGLE_BYTES <= ends[owners]) if len(texts) else starts[:0]
    starts = starts[whole]
    eights: NDArray[np.uint64] = np.ndarray(len(data) - 7, np.uint64, joined, strides=(1,))
    mixed = eights[starts] * np.uint64(0x9E3779B97F4A7C15)
    return owners[whole], (mixed ^ (mixed >> np.uint64(29)) ^ eights[starts + 8]) * np.uint64(0xBF58476D1CE4E5B9)
