"""Stands in for the scoring pass of a model that only writes text, at the few positions that are asked about.

A token that is the model's first choice gets the log-probability 0, and any other gets `NOT_CHOSEN`. That is all that
greedy extraction, the search for secrets and the canaries read.
"""

import zlib

import numpy as np

from pandora_audit.models.interface import FirstChoice
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Bools

NOT_CHOSEN = -30.0
NOWHERE = np.empty(0, np.int64)
_WAS_ASKED, _TRACE = 2, 3  # the columns that hold `mean` and `std` for a model that shows its logits


def row_of(choice: FirstChoice) -> TokenStats:
    """One byte of a hash of what was written lets a later run notice another model, and gives no text away."""
    stats = unasked(1)
    stats.table[0, [0, _WAS_ASKED, _TRACE]] = (
        0 if choice.is_true_token else NOT_CHOSEN,
        choice.is_true_token is not None,
        zlib.crc32(choice.written.encode(errors="replace")) % 256,
    )
    return stats


def unasked(tokens: int) -> TokenStats:
    table = np.zeros((tokens, 5), np.float32)
    table[:, 0] = NOT_CHOSEN
    return TokenStats(table)


def was_asked(stats: TokenStats) -> Bools:
    """Returns False for each token that was not asked about, or at which the model cannot be made to go on."""
    return np.asarray(stats.table[:, _WAS_ASKED] == 1)
