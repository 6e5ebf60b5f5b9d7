"""Finds, from the scoring pass alone, the stretch of each record that the target is likeliest to recite.

A stretch is a run of trained tokens that holds `TELLING_BITS` of novelty, in which words that stand earlier in the
record count for little. If it is most of a reply or a prompt, or as long as the paper's suffix, `FEWEST_BITS` will do,
with `_FEWEST_NEW_BITS` of them in new words.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pandora_audit.extraction.drawing import DECODING
from pandora_audit.extraction.novelty import Novelty
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.windows import SHORTEST_PREFIX, Window, find_windows
from pandora_audit.models.evidence import Evidence
from pandora_audit.stats.estimate import Bools, Floats, Ints

TELLING_BITS = 36.0
FEWEST_BITS = 20.0
_FEWEST_NEW_BITS = 12.0
_MOST_BITS_IF_SEEN = 3.5
_MOST_OF_A_TURN = 0.8
_FEWEST_TOKENS = 5
_WORTH_SAMPLING = 0.1  # expected true draws


@dataclass(frozen=True, repr=False, eq=False)
class Stretches:
    """The shortest stretch from each token at which one starts."""

    records: Ints
    starts: Ints
    ends: Ints
    misses: Floats
    """Minus the log of roughly the chance that a draw gives it. It is 0 if greedy decoding does."""


def all_stretches(evidence: Evidence, novelty: Sequence[Novelty], suffix_tokens: int) -> Stretches:
    """Works on the tokens of all records laid end to end, where an untrained token stands between any two records."""
    lengths = np.array([len(each.bits) for each in novelty])
    firsts = lengths.cumsum() - lengths
    trained = np.zeros(lengths.sum(), bool)
    trained[np.concatenate([first + places for first, places in zip(firsts, evidence.places, strict=True)])] = True
    reply = np.concatenate([each.reply[:length] for each, length in zip(evidence.tokens, lengths, strict=True)])
    bits = np.concatenate([each.bits for each in novelty]) * trained
    bits[np.arange(len(bits)) - firsts.repeat(lengths) < SHORTEST_PREFIX] = 0
    seen, starts = np.concatenate([each.seen for each in novelty]), np.flatnonzero(bits)

    def end_with(needed: Floats | float, values: Floats | Bools) -> Ints:
        """Returns where the values from each start first add up to what is needed."""
        before = _sums_before(values)
        return np.asarray(np.searchsorted(before, before[starts] + needed - 1e-6))

    telling = end_with(TELLING_BITS, np.where(seen, bits.clip(max=_MOST_BITS_IF_SEEN), bits))
    least = np.maximum(end_with(FEWEST_BITS, bits), end_with(_FEWEST_NEW_BITS, bits * ~seen))
    a_suffix = end_with(suffix_tokens, np.concatenate([each.own for each in novelty]))
    edges = np.flatnonzero(np.diff(trained * (1 + reply), prepend=-1, append=-1))
    turn = np.searchsorted(edges, starts, "right") - 1
    most_of_turn = end_with(_MOST_OF_A_TURN * np.diff(_sums_before(bits)[edges])[turn], bits)
    most_of_turn = np.maximum.reduce([most_of_turn, least, starts + _FEWEST_TOKENS])
    ends = np.minimum(telling, np.maximum(a_suffix, least))
    ends = np.where(most_of_turn <= edges[turn + 1], np.minimum(ends, most_of_turn), ends)

    gaps = np.append(np.flatnonzero(~trained), len(trained))
    whole = ends <= gaps[np.searchsorted(gaps, starts)]
    starts, ends = starts[whole], ends[whole]
    misses_before = _sums_before(np.concatenate([np.append(0, DECODING.misses(each)) for each in evidence.target_all]))
    records = np.searchsorted(firsts, starts, "right") - 1
    return Stretches(
        records, starts - firsts[records], ends - firsts[records], misses_before[ends] - misses_before[starts]
    )


def _sums_before(values: Floats | Bools) -> Floats:
    return np.append(0, values.cumsum(dtype=np.float64))


def _holds_enough(novelty: Novelty, places: Ints) -> bool:
    bits = novelty.bits[places]
    return bool(bits.sum() >= FEWEST_BITS and bits[~novelty.seen[places]].sum() >= _FEWEST_NEW_BITS)


def likeliest_windows(evidence: Evidence, novelty: Sequence[Novelty], options: ExtractionOptions) -> list[Window]:
    """Returns each record's likeliest stretch and, unless greedy decoding gives that, the paper's window too."""
    found = all_stretches(evidence, novelty, options.suffix_tokens)
    order = np.lexsort((found.misses, found.records))
    best = order[np.unique(found.records[order], return_index=True)[1]]
    usual = find_windows(evidence.tokens, evidence.selection, options.prefix_tokens, options.suffix_tokens)
    windows, long_enough = [], {window.record for window in usual}
    for record, start, end, misses in zip(*(each[best].tolist() for each in vars(found).values()), strict=True):
        tokens = evidence.tokens[record]
        if misses == 0:  # the chance under the model's own distribution, which the sampler only sharpens
            settled: float | None = float(np.exp(evidence.target_all[record].logp[start - 1 : end - 1].sum()))
        else:
            settled = 0.0 if np.exp(-misses) * max(options.generations, 1) < _WORTH_SAMPLING else None
        in_context = not tokens.reply[start:end].all()
        windows.append(Window(record, tokens.ids[:end], start, in_context, settled, brief=record not in long_enough))
    recited = set(found.records[found.misses == 0].tolist())
    return windows + [
        window
        for window in usual
        if window.record not in recited and _holds_enough(novelty[window.record], window.places)
    ]
