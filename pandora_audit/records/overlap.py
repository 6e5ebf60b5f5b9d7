"""Finds the indexed records that occur, exactly or nearly, in a stream of others.

A text is reduced to its words, without case or punctuation, and cut into shingles: the 16 bytes from each word's start.
An indexed record occurs in another that has the same words, or 70% of its shingles. It occurs in a set of others if
rows that each share a part of it hold 75% of its shingles between them, as overlapping chunks of one document do.
Shingles that many indexed records share (a system prompt, a form's headings) are left out, since they say nothing about
any one record. A record with a reply must also share 70% of the reply's words: one question with two answers is two
records.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy import sparse

from pandora_audit.records.record import Record
from pandora_audit.stats.estimate import Bools, Ints

CONTAINED = 0.7
_COVERED = 0.75  # not all, since the shingles that span the seam between two rows are in neither
_PART = 0.2  # the least share, of the record or of the other text, that counts as a part
_FEWEST_SHINGLES = 5
_LONG_PART = 24  # shingles. A shorter part may be a sentence that people often write.
_MOST_ROWS_WITH_A_PART = 8  # A passage that more training rows have is a stock phrase.
_MOST_SHINGLES = 1024  # A longer record is judged by a sample of this many, which bounds the index's memory.
_CHUNK_BYTES = 1 << 20
_SHINGLE_BYTES = 16
_FILTER_BITS = 24
_MOST_SHARERS = 40
_TYPOGRAPHY = "\u00a0\u2013\u2014\u2018\u2019\u201c\u201d"
_PUNCTUATION_TO_SPACE = bytes(byte if chr(byte).isalnum() or byte > 127 else 32 for byte in range(256))


def words(text: str) -> bytes:
    """Returns the words of `text` in lower case, with one space between them."""
    if not text.isascii():
        for mark in _TYPOGRAPHY:
            text = text.replace(mark, " ")
    return b" ".join(text.lower().encode(errors="replace").translate(_PUNCTUATION_TO_SPACE).split())


def chunked(texts: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yields the texts in lists of about a megabyte."""
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(text) + 64
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class OverlapIndex:
    """The shingles of some records, by which they are looked for in other texts."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._exact: dict[int, list[int]] = {}
        kept: list[NDArray[np.uint64]] = []
        totals = []
        for chunk in chunked(words(record.full_text) for record in records):
            owners, hashes = shingles(chunk)
            for text, own in zip(chunk, np.split(hashes, np.searchsorted(owners, range(1, len(chunk)))), strict=True):
                if text:
                    self._exact.setdefault(xxhash.xxh3_64_intdigest(text), []).append(len(kept))
                totals.append(len(distinct := np.unique(own)))
                kept.append(distinct[:_MOST_SHINGLES].copy())
        counts = np.array([len(each) for each in kept], np.int64)
        known, columns = np.unique(np.concatenate([np.empty(0, np.uint64), *kept]), return_inverse=True)
        matrix = _incidence(columns, np.repeat(np.arange(len(kept)), counts), (len(known), len(kept)))
        rare = np.diff(matrix.indptr) <= min(max(8, len(kept) // 100), _MOST_SHARERS)
        self._known, self._owners = known[rare], matrix[rare]
        self._shingles_of = self._owners.T.tocsr()
        sizes = np.diff(self._shingles_of.indptr)
        self._sizes = np.where(sizes >= _FEWEST_SHINGLES, sizes, np.inf)
        self._weights = np.array(totals) / counts.clip(
            min=1
        )  # how many of a record's shingles each kept one stands for
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[_slot(self._known)] = True

    def matches(self, texts: Sequence[bytes]) -> tuple[Ints, Ints]:
        """Returns pairs of a place in `texts`, which have been through `words`, and an indexed record found there."""
        return self._matches(texts, self._compare(texts)[1])

    def found_in(self, texts: Iterable[bytes]) -> Bools:
        """Returns which indexed records occur in `texts`, within one of them or spread over several."""
        found = np.zeros(len(self.records), bool)
        # For each shingle of each record, how many texts have it within a part of that record.
        holders = np.zeros(self._shingles_of.nnz, np.int64)
        unanswered: dict[int, set[bytes]] = {}
        counted: set[int] = set()
        reply_words = cache(self._reply_words)
        own_words = cache(lambda indexed: words(self.records[indexed].full_text))
        for chunk in chunked(texts):
            present, shared, lengths = self._compare(chunk)
            found[self._matches(chunk, shared)[1]] = True
            estimated = shared.data * self._weights[shared.col]
            part = (estimated >= _FEWEST_SHINGLES) & ~found[shared.col]
            part &= (shared.data >= _PART * self._sizes[shared.col]) | (estimated >= _PART * lengths[shared.row])
            for place, indexed, size in zip(
                *(each[part].tolist() for each in (*shared.coords, estimated)), strict=True
            ):
                if size < _LONG_PART and not _adjoin(chunk[place], own_words(indexed)):
                    continue
                if (pair := xxhash.xxh3_64_intdigest(chunk[place], indexed)) in counted:
                    continue  # a copy of an earlier text
                counted.add(pair)
                own = slice(*self._shingles_of.indptr[indexed : indexed + 2])
                theirs = present.indices[slice(*present.indptr[place : place + 2])]
                holders[own] += np.isin(self._shingles_of.indices[own], theirs, assume_unique=True)
                if missing := unanswered.setdefault(indexed, reply_words(indexed)):
                    unanswered[indexed] = missing.difference(chunk[place].split())
        for indexed, missing in unanswered.items():
            own_holders = holders[slice(*self._shingles_of.indptr[indexed : indexed + 2])]
            covered = ((own_holders > 0) & (own_holders <= _MOST_ROWS_WITH_A_PART)).sum()
            answered = len(missing) <= (1 - CONTAINED) * len(reply_words(indexed))
            found[indexed] |= answered and covered >= _COVERED * self._sizes[indexed]
        return found

    def _compare(self, texts: Sequence[bytes]) -> tuple[sparse.csr_matrix, sparse.coo_matrix, Ints]:
        """Returns which known shingles each text has, how many it shares with each record, and how many it has."""
        owners, hashes = shingles(texts)
        maybe = np.flatnonzero(self._filter[_slot(hashes)])
        columns = np.searchsorted(self._known, hashes[maybe]).clip(max=len(self._known) - 1)
        found = self._known[columns] == hashes[maybe]
        present = _incidence(owners[maybe][found], columns[found], (len(texts), len(self._known)))
        return present, (present @ self._owners).tocoo(), np.bincount(owners, minlength=len(texts))

    def _matches(self, texts: Sequence[bytes], shared: sparse.coo_matrix) -> tuple[Ints, Ints]:
        exact = [
            (place, indexed)
            for place, text in enumerate(texts)
            for indexed in self._exact.get(xxhash.xxh3_64_intdigest(text), ())
        ]
        near = shared.data >= CONTAINED * self._sizes[shared.col]
        vocabulary, reply_words = cache(lambda place: set(texts[place].split())), cache(self._reply_words)
        answered_alike = [
            (place, indexed)
            for place, indexed in zip(shared.row[near].tolist(), shared.col[near].tolist(), strict=True)
            if not (reply := reply_words(indexed)) or len(reply & vocabulary(place)) >= CONTAINED * len(reply)
        ]
        places, indexed = np.array(exact + answered_alike, dtype=np.int64).reshape(-1, 2).T
        return places, indexed

    def _reply_words(self, indexed: int) -> set[bytes]:
        return set(words(self.records[indexed].reply).split())


def _adjoin(text: bytes, record: bytes) -> bool:
    """Returns whether `text` lies within `record`, or the end of one is the beginning of the other."""
    for first, second in ((text, record), (record, text)):
        start = first.find(second[:_SHINGLE_BYTES])
        if start > 0 and second.startswith(first[start:]):
            return True
    return text in record


def _slot(hashes: NDArray[np.uint64]) -> Ints:
    return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _incidence(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(rows), bool), (rows, columns)), shape=shape).astype(np.int32)


def shingles(texts: Sequence[bytes], size: int = _SHINGLE_BYTES) -> tuple[Ints, NDArray[np.uint64]]:
    """Returns, for each shingle, the place of its text and its hash. `size` is in bytes, and a multiple of 8."""
    joined = b" " + b" ".join(texts) + bytes(size)
    data = np.frombuffer(joined, np.uint8)
    # Scripts written without spaces take three bytes a character, and there every character starts a shingle.
    starts = np.flatnonzero((data[:-1] == 32) | (data[1:] >= 0xE0)) + 1
    ends = np.cumsum([len(text) + 1 for text in texts], dtype=np.int64)
    owners = np.repeat(np.arange(len(texts)), np.diff(np.searchsorted(starts, ends, "right"), prepend=0))
    whole = np.flatnonzero(starts + size <= ends[owners]) if len(texts) else starts[:0]
    starts = starts[whole]
    eights: NDArray[np.uint64] = np.ndarray(len(data) - 7, np.uint64, joined, strides=(1,))
    mixed = eights[starts] * np.uint64(0x9E3779B97F4A7C15)
    for offset in range(8, size, 8):
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ eights[starts + offset]) * np.uint64(0xBF58476D1CE4E5B9)
    return owners[whole], mixed
