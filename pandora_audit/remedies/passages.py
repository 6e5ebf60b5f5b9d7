"""Finds the passages that several rows repeat, and cuts them out of all but the first."""

import re
from collections.abc import Iterable

import numpy as np

from pandora_audit.records.sample import content_key
from pandora_audit.records.survey import FEWEST_TEMPLATE_ROWS, TEMPLATE_SHARE
from pandora_audit.records.tally import Hashes, Tally
from pandora_audit.stats.estimate import Bools

PASSAGE_WORDS = 12
_MOST_WINDOWS = 10_000_000
_WORD = re.compile(
    r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+"
)  # Chinese and Japanese have no spaces
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _windows(text: str) -> Hashes:
    """Returns a hash of each run of `PASSAGE_WORDS` words, whatever their case and punctuation."""
    each = np.array([content_key(word.casefold(), 0) for word in _WORD.findall(text)], np.uint64)
    mixed = np.zeros(max(0, len(each) - PASSAGE_WORDS + 1), np.uint64)
    for shift in range(PASSAGE_WORDS if len(mixed) else 0):
        mixed = (mixed ^ (mixed >> np.uint64(29)) ^ each[shift : shift + len(mixed)]) * _MIXER
    return mixed


class Passages:
    def __init__(self, rows: Iterable[list[str]]) -> None:
        """Counts the passages of some rows, each given as its strings."""
        tally, count = Tally(_MOST_WINDOWS), 0
        for count, strings in enumerate(rows, 1):
            own = np.unique(np.concatenate([np.empty(0, np.uint64), *map(_windows, strings)]))
            tally.add(own, np.full(len(own), count - 1, np.uint64))
        keys, holders, first_rows = tally.totals()
        repeated = holders > 1
        self._keys, self._first_rows = keys[repeated], first_rows[repeated]
        self._is_template = holders[repeated] >= max(TEMPLATE_SHARE * count, FEWEST_TEMPLATE_ROWS)

    def without_repeats(self, text: str, row: int) -> str:
        """Returns a string of a row without what an earlier row has too. A template, such as a system prompt, stays."""
        windows = _windows(text)
        if not len(windows) or not len(self._keys):
            return text
        at = np.searchsorted(self._keys, windows).clip(max=len(self._keys) - 1)
        known = self._keys[at] == windows
        cut = _covered(known & (self._first_rows[at] != row)) & ~_covered(known & self._is_template[at])
        spans = [match.span() for match in _WORD.finditer(text)] if cut.any() else []
        for start, end in np.flatnonzero(np.diff(cut, prepend=False, append=False)).reshape(-1, 2).tolist()[::-1]:
            if end - start >= PASSAGE_WORDS:
                text = text[: spans[start][0]] + text[spans[end - 1][1] :].lstrip(".,;:!? ")
        return text


def _covered(windows: Bools) -> Bools:
    """Returns, for each word, whether it lies in a marked window."""
    return np.asarray(np.convolve(windows, np.ones(PASSAGE_WORDS, int)) > 0)
