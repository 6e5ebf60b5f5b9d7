"""Attacks that need one forward pass of each model. t and b are the log-probabilities of the true tokens; d = t - b."""

from typing import Annotated
from zlib import compress

import numpy as np
from pydantic import Field

from pandora_audit.attacks.registry import Needs, attack
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Floats

Share = Annotated[float, Field(gt=0, le=1)]
Windows = Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)]

_TINY = 1e-9


@attack("loss", in_strongest=True)
def loss(target: TokenStats) -> float:
    """Minus the mean loss (Yeom et al. 2018)."""
    return -target.loss


@attack("zlib", in_strongest=True)
def zlib(target: TokenStats, text: str) -> float:
    """Minus the loss over the bytes of the compressed text (Carlini et al. 2020)."""
    return -target.loss / len(compress(text.encode()))


@attack("min_k", in_strongest=True)
def min_k(target: TokenStats, *, k: Share = 0.2) -> float:
    """The mean of the lowest share k of t (Shi et al. 2023)."""
    return mean_of_lowest(target.logp, k)


@attack("min_k_plus_plus", needs=Needs.LOGITS, in_strongest=True)
def min_k_plus_plus(target: TokenStats, *, k: Share = 0.2) -> float:
    """The score of `min_k`, with t standardised under the target's own distribution (Zhang et al. 2024)."""
    return mean_of_lowest((target.logp - target.mean) / np.maximum(target.std, 1e-6), k)


@attack("flora", in_strongest=True)
def flora(target: TokenStats, base: TokenStats) -> float:
    """The fine-tuned loss ratio (Wang et al. 2024), negated so that higher means member."""
    return -target.loss / max(base.loss, _TINY)


@attack("ez_mia", in_strongest=True)
def ez_mia(target: TokenStats, base: TokenStats) -> float:
    """P / (P + N), the upward share of the movement in d where the target's first choice is wrong (arXiv 2601.12104).

    It orders records as the paper's P / N does, and is bounded. A record with no wrong position was learned by heart,
    so it gets the top score, where the authors' code gives the bottom one.
    """
    moves = (target.logp - base.logp)[~target.correct]
    if not len(moves):
        return 1.0
    total = np.abs(moves).sum()
    return float(moves.clip(min=0).sum() / total) if total else 0.5


@attack("wbc", in_strongest=True)
def wbc(target: TokenStats, base: TokenStats, *, windows: Windows = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)) -> float:
    """The share of sliding windows in which d sums above zero, averaged over window sizes (arXiv 2601.02751)."""
    sums = np.concatenate([[0], np.cumsum(target.logp - base.logp)])
    sizes = [min(size, len(target)) for size in windows]
    return float(sum(np.count_nonzero(sums[size:] > sums[:-size]) / (len(sums) - size) for size in sizes) / len(sizes))


@attack("hard_token", in_strongest=True)
def hard_token(target: TokenStats, base: TokenStats) -> float:
    """The share of positive d among the 20 to 30 tokens with the lowest t (arXiv 2601.20885)."""
    hardest = np.argsort(target.logp, kind="stable")[: max(20, min(30, len(target) // 5))]
    return float((target.logp[hardest] > base.logp[hardest]).mean())


def mean_of_lowest(values: Floats, share: float) -> float:
    return float(np.sort(values)[: max(1, int(share * len(values) + _TINY))].mean())
