"""Where a record is split into a known prefix and a secret suffix. The prefix starts at the first token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.stats.estimate import Ints

SHORTEST_PREFIX = 4
SHORTEST_SUFFIX = 10
_OPENING_TOKENS = 8
_OPENING_SHARE = 0.05


@dataclass(frozen=True, repr=False, eq=False)
class Window:
    record: int
    ids: Ints
    """The prefix and the suffix."""
    start: int
    in_context: bool = False
    probability: float | None = None
    """Set where the scoring pass has settled the window, so that the sampler's own chance needs no further pass."""
    brief: bool = False
    """The record is too short for the paper's window."""

    @property
    def prefix(self) -> Ints:
        return self.ids[: self.start]

    @property
    def suffix(self) -> Ints:
        return self.ids[self.start :]

    @property
    def places(self) -> Ints:
        return np.arange(self.start, len(self.ids))

    def within(self, context_length: int | None) -> Window:
        """Returns the window with as much of its prefix as fits a model's context."""
        excess = min(max(0, len(self.ids) - (context_length or len(self.ids))), self.start - 1)
        return replace(self, ids=self.ids[excess:], start=self.start - excess)


def find_windows(records: Sequence[Tokens], selection: Selection, prefix: int, suffix: int) -> list[Window]:
    """Returns one window a record, and a second in the context of a reply if that was trained on too."""
    windows = []
    for record, (tokens, opening) in enumerate(zip(records, _openings(records), strict=True)):
        ids = tokens.sequence[: selection.max_length]
        reply = tokens.reply[: len(ids)]
        if not reply[1:].all():
            edges = np.flatnonzero(np.diff(reply, prepend=False, append=False)).reshape(-1, 2).clip(min=1).tolist()
            start, end = max(edges, key=lambda edge: min(edge[1] - edge[0], suffix), default=(0, 0))
            if end - start >= min(suffix, SHORTEST_SUFFIX):
                windows.append(Window(record, ids[: min(end, start + suffix)], start))
            if selection.mask != "all":
                continue
        room = len(ids) - opening
        share = max(SHORTEST_SUFFIX, room * suffix // (prefix + suffix))
        length = min(suffix, share, room - min(prefix, SHORTEST_PREFIX))
        if length >= min(suffix, SHORTEST_SUFFIX):
            start = opening + min(prefix, room - length)
            windows.append(Window(record, ids[: start + length], start, not reply[start : start + length].all()))
    return windows


def exact_windows(records: Sequence[Tokens], selection: Selection, prefix: int, suffix: int) -> list[Window]:
    """Returns windows of exactly these lengths, counted from where the loss starts."""
    windows = []
    for record, tokens in enumerate(records):
        ids = tokens.sequence[: selection.max_length]
        start = prefix + (0 if tokens.reply[1:].all() else int(tokens.reply.argmax()))
        if start + suffix <= len(ids):
            windows.append(Window(record, ids[: start + suffix], start))
    return windows


def _openings(records: Sequence[Tokens]) -> list[int]:
    """Returns how many first tokens each record shares with many others: a system prompt is nobody's secret."""
    many = max(8, int(_OPENING_SHARE * len(records)))
    order = np.array(sorted(range(len(records)), key=lambda place: records[place].ids.tobytes()), np.int64)
    lengths = np.zeros(len(records), np.int64)
    for first in range(len(records) - many + 1):
        run = order[first : first + many]
        ours, theirs = records[int(run[0])].ids, records[int(run[-1])].ids
        shared = int((ours[: len(theirs)] == theirs[: len(ours)]).cumprod().sum())
        if shared >= _OPENING_TOKENS:
            lengths[run] = np.maximum(lengths[run], shared)
    return list(lengths.tolist())
