"""Counts the copies, repeated passages and secrets of a whole training set, and picks the rows to try first.

Repetition makes recital, and a random sample of a large file misses most of what is repeated.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pandora_audit.records.overlap import chunked, shingles, words
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import Drawn, content_key, identity_of
from pandora_audit.records.secrets import SecretOptions, searched_text, squeezed
from pandora_audit.records.tally import Hashes, Tally
from pandora_audit.stats.estimate import Bools, Ints
from pandora_audit.support.progress import Progress, silent

TEMPLATE_SHARE = 0.05
"""Text that this share of the rows hold is a template."""
FEWEST_TEMPLATE_ROWS = 20
SECRETS_BEYOND_THE_SAMPLE = 500

_PASSAGE_BYTES = 32
_WINNOW = 4  # Of every so many shingles in a row, one at least is counted.
_MOST_PASSAGES = 3_000_000
_FULL_ROW_CHARACTERS = 200
_FULL_PASSAGE_SHINGLES = 8

# A tag names a row by its place in the low bits. The high bits follow its content, as the sample does, so the lowest
# tag of several rows does not depend on their order, and is the likeliest to be in the sample already.
_PLACE = (1 << 32) - 1
_OUTSIDE_THE_REPLY = 1 << 63


@dataclass(frozen=True, repr=False)
class Survey:
    repeated: Drawn
    """Rows that stand for the most repeated rows and passages. `distinct` counts those that were not picked too."""
    with_secrets: list[Record]
    """Rows that hold the most repeated secrets, and a random choice of the others."""
    secrets: dict[str | None, tuple[Hashes, Ints]]
    """The hashes of all distinct secrets with their numbers of rows: for each field, and under None for the rest."""
    matched: frozenset[str]
    """The fields and patterns that marked anything."""

    def rows_holding(self, key: str) -> int:
        """Returns how many rows hold the secret with this key."""
        wanted = np.uint64(content_key(key, 0))
        return sum(
            int(counts[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")].sum())
            for hashes, counts in self.secrets.values()
        )


class _Counter:
    """Holds the tallies of one pass over the rows."""

    def __init__(self, options: SecretOptions, tokenizer: Any, seed: int) -> None:
        self._options, self._tokenizer, self._seed = options, tokenizer, seed
        self.copies, self.passages = Tally(), Tally(_MOST_PASSAGES)
        self.secrets: dict[str | None, Tally] = {field: Tally() for field in (None, *options.fields)}
        self.matched: set[str] = set()
        self.lengths = array("B")
        self._rows: list[tuple[int, int]] = []
        self._found: dict[str | None, list[tuple[int, int]]] = defaultdict(list)

    def read(self, record: Record) -> bytes:
        """Notes the record and its secrets, and returns its words, which are to be handed to `flush`."""
        text, key = searched_text(record, self._tokenizer), content_key(record.text, self._seed)
        tag = (key >> 1) & ~_PLACE | len(self.lengths)
        self.lengths.append(min(len(text.strip()), _FULL_ROW_CHARACTERS))
        self._rows.append((identity_of(record, key), tag))
        secrets = self._options.find(text, record)
        reply = record.reply if secrets else ""
        for secret in secrets:
            if not secret.is_field or self._options.ask or secret.key in squeezed(text):
                own = tag if secret.value in reply else tag | _OUTSIDE_THE_REPLY
                self._found[secret.named if secret.is_field else None].append((content_key(secret.key, 0), own))
                self.matched.add(secret.named or "")
        return words(text)

    def flush(self, texts: Sequence[bytes]) -> None:
        identities, tags = np.array(self._rows, np.uint64).T
        self.copies.add(identities, tags)
        owners, hashes = shingles(texts, _PASSAGE_BYTES)
        kept = np.flatnonzero(_winnowed(hashes))
        once_a_row = kept[np.unique(hashes[kept] + owners[kept].astype(np.uint64), return_index=True)[1]]
        self.passages.add(hashes[once_a_row], tags[owners[once_a_row]])
        for field, found in self._found.items():
            self.secrets[field].add(*np.array(found, np.uint64).T)
        self._rows.clear()
        self._found.clear()


def survey(
    members: Records,
    recipe: Recipe,
    sampled: Sequence[Record],
    options: SecretOptions,
    tokenizer: Any,
    *,
    probe_repeated: int,
    seed: int,
    progress: Progress = silent,
) -> Survey:
    """Reads the rows once to count, and again for those that it picks and that are not among the `sampled`."""
    counter, in_sample = _Counter(options, tokenizer, seed), {(each.source, each.row): each for each in sampled}
    rows: dict[int, Record] = {}

    def texts() -> Iterator[bytes]:
        for place, (_, record) in enumerate(members.rows(recipe)):
            if known := in_sample.get((record.source, record.row)):
                rows[place] = known
            if place % 50_000 == 49_999:
                progress(f"Counting secrets and passages in {members.name}", place + 1, 0)
            yield counter.read(record)

    for chunk in chunked(texts()):
        counter.flush(chunk)

    copies = _ranked_copies(counter.copies, np.array(counter.lengths))
    passages = _ranked_passages(counter.passages, len(counter.lengths))
    repeats = dict(copies[:probe_repeated].tolist())
    others = passages[~np.isin(passages[:, 0], list(repeats))]
    repeats |= dict(others[:probe_repeated].tolist())
    totals = {field: tally.totals() for field, tally in counter.secrets.items()}
    holders = sorted({place for _, counts, tags in totals.values() for place in _holders(counts, tags, list(rows))})

    missing = {*repeats, *holders} - rows.keys()
    for place, (_, record) in zip(range(max(missing, default=-1) + 1), members.rows(recipe), strict=False):
        if place in missing:
            rows[place] = record
    repeated = len(np.union1d(copies[:, 0], passages[:, 0]))
    return Survey(
        Drawn([rows[place] for place in repeats], list(repeats.values()), distinct=repeated),
        [rows[place] for place in holders],
        {field: (hashes, counts) for field, (hashes, counts, _) in totals.items()},
        frozenset(counter.matched),
    )


def _winnowed(hashes: Hashes) -> Bools:
    """Marks the lowest of every few hashes in a row, which are the same in each copy (Schleimer et al. 2003)."""
    kept = np.zeros(len(hashes), bool)
    if (count := len(hashes) - _WINNOW + 1) > 0:
        lowest = np.minimum.reduce([hashes[shift : shift + count] for shift in range(_WINNOW)])
        for shift in range(_WINNOW):
            kept[shift : shift + count] |= hashes[shift : shift + count] == lowest
    return kept


def _places(tags: Hashes) -> Ints:
    return (tags & np.uint64(_PLACE)).astype(np.int64)


def _ranked_copies(tally: Tally, lengths: Ints) -> Ints:
    """Returns (place, count) for each repeated row. Short rows, which have little to give away, count for less."""
    _, counts, tags = tally.totals()
    places = _places(tags)
    weights = (counts.astype(np.int64) - 1) * lengths[places]
    ranked: Ints = np.stack([places, counts], 1)[np.argsort(-weights, kind="stable")]
    return ranked[: np.count_nonzero(weights)]


def _ranked_passages(tally: Tally, rows: int) -> Ints:
    """Returns (place, count) for one row with each repeated passage. A mere phrase counts for less."""
    _, counts, tags = tally.totals()
    kept = (counts > 1) & (counts < max(TEMPLATE_SHARE * rows, FEWEST_TEMPLATE_ROWS))
    order = np.lexsort((-counts[kept], tags[kept]))
    counts, tags = counts[kept][order], tags[kept][order]
    _, starts, row_of = np.unique(tags, return_index=True, return_inverse=True)
    among_the_first = np.arange(len(tags)) - starts[row_of] < _FULL_PASSAGE_SHINGLES
    weights = np.bincount(row_of, (counts - 1) * among_the_first)
    ranked: Ints = np.stack([_places(tags[starts]), counts[starts]], 1)[np.argsort(-weights, kind="stable")]
    return ranked


def _holders(counts: Ints, tags: Hashes, sampled: list[int]) -> list[int]:
    """Returns a row for each of the most repeated secrets that need one, and for the first others by hash."""
    places = _places(tags)
    outside = np.flatnonzero(~np.isin(places, sampled))
    most_repeated = outside[np.argsort(-counts[outside], kind="stable")[: SECRETS_BEYOND_THE_SAMPLE // 2]]
    others = outside[~np.isin(outside, most_repeated)][: SECRETS_BEYOND_THE_SAMPLE - len(most_repeated)]
    return list(places[np.append(most_repeated, others)].tolist())
