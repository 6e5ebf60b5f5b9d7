"""Counts hashes as they stream past, in a few numpy arrays."""

import numpy as np
from numpy.typing import NDArray

from pandora_audit.stats.estimate import Ints

Hashes = NDArray[np.uint64]

_LEAST_BATCH = 1 << 20


class Tally:
    """Keeps how often each key was added, and the lowest tag that came with it.

    With `most`, the rarest keys are forgotten whenever there are more than that. Their counts are then lower bounds.
    """

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._keys, self._tags = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        self._counts = np.empty(0, np.int32)
        self._waiting = 0

    def add(self, keys: Hashes, tags: Hashes) -> None:
        self._keys.append(keys)
        self._tags.append(tags)
        self._waiting += len(keys)
        # Merging only when the arrays have doubled keeps the total time near linear.
        if self._waiting > max(_LEAST_BATCH, len(self._counts)):
            self._merge()

    def totals(self) -> tuple[Hashes, Ints, Hashes]:
        """Returns the distinct keys in ascending order, their counts and their tags."""
        self._merge()
        return self._keys[0], self._counts, self._tags[0]

    def _merge(self) -> None:
        if not self._waiting:
            return
        keys = np.concatenate(self._keys)
        order = keys.argsort()
        keys = keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        counts = np.add.reduceat(np.append(self._counts, np.ones(self._waiting, np.int32))[order], starts)
        tags = np.minimum.reduceat(np.concatenate(self._tags)[order], starts)
        kept: slice | Ints = slice(None)
        if self._most and len(starts) > self._most:
            kept = np.sort(np.argsort(-counts, kind="stable")[: self._most])
        self._keys, self._tags, self._waiting = [keys[starts[kept]]], [tags[kept]], 0
        self._counts = counts[kept].astype(np.int32)
