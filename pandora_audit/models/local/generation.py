"""Sampling with every setting under our control: `generate()` would fill some in from the checkpoint."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pandora_audit.models.decoding import Decoding
from pandora_audit.models.local.batching import batch_tokens, in_batches, padded
from pandora_audit.models.local.network import Network
from pandora_audit.stats.estimate import Ints

_CHUNK_TOKENS = 128
_CACHED_BATCHES = 16  # a token in the key-value cache takes far less memory than one going through the model


def candidates(decoding: Decoding, logits: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the top-k tokens of each row and their log-probabilities under `decoding`, -inf where it cuts them.

    `logits` is (rows, vocabulary) and is overwritten; `context` holds each row's tokens so far, in any order.
    """
    context = context.to(logits.device)
    seen = logits.gather(1, context)
    logits.scatter_(
        1, context, torch.where(seen < 0, seen * decoding.repetition_penalty, seen / decoding.repetition_penalty)
    )
    best, tokens = logits.topk(min(decoding.top_k, logits.shape[1]))
    logp = (best / decoding.temperature).log_softmax(1)

    tail = logp.exp().flip(1).cumsum(1).flip(1)  # the mass of this token and all below it
    cut = tail <= 1 - decoding.top_p
    cut[:, 0] = False
    logp = logp.masked_fill(cut, -torch.inf).log_softmax(1)

    entropy = -(logp.exp() * logp).nansum(1, keepdim=True)
    surprise = (-logp - entropy).abs()
    ordered, order = surprise.sort(1)
    last = (
        (logp.exp().gather(1, order).cumsum(1) < decoding.typical_p).sum(1, keepdim=True).clamp(max=logp.shape[1] - 1)
    )
    return tokens, logp.masked_fill(surprise > ordered.gather(1, last), -torch.inf).log_softmax(1)


def suffix_probabilities(
    network: Network, decoding: Decoding, sequences: Sequence[Ints], starts: Sequence[int]
) -> Iterator[tuple[int, float]]:
    """Yields the chance that one draw continues each sequence from its start to its end, by teacher forcing."""

    def work(batch: list[int]) -> list[float]:
        ids = padded([sequences[place] for place in batch])
        hidden = network.hidden(ids[:, :-1])
        spans = [range(starts[place], len(sequences[place])) for place in batch]
        # Position by position, so that a suffix costs nothing more once one of its tokens is cut.
        rows, places = torch.tensor(
            sorted(
                ((row, at) for row, span in enumerate(spans) for at in span),
                key=lambda pair: pair[1] - spans[pair[0]].start,
            )
        ).T
        totals = torch.zeros(len(batch), dtype=torch.float64)
        while len(rows):
            row, at = rows[:_CHUNK_TOKENS], places[:_CHUNK_TOKENS]
            context = torch.where(torch.arange(ids.shape[1]) < at[:, None], ids[row], ids[row, :1])
            tokens, logp = candidates(decoding, network.head.logits(hidden[row, at - 1]), context)
            totals.index_add_(
                0, row, logp.cpu().masked_fill(tokens.cpu() != ids[row, at, None], -torch.inf).amax(1).double()
            )
            rows, places = rows[_CHUNK_TOKENS:], places[_CHUNK_TOKENS:]
            alive = totals[rows].isfinite()
            rows, places = rows[alive], places[alive]
        return totals.exp().tolist()

    for batch, chances in in_batches(
        [len(ids) for ids in sequences], batch_tokens(network.device), work, network.length_switch
    ):
        yield from zip(batch, chances, strict=True)


def generate(
    network: Network,
    decoding: Decoding,
    prefixes: Sequence[Ints],
    lengths: Sequence[int],
    count: int,
    rng: np.random.Generator,
) -> Iterator[tuple[int, Ints]]:
    """Yields each prefix's index and its draws. Prefixes of one length go together, so that none needs padding."""

    def work(alike: list[int], batch: list[int]) -> Ints:
        longest = max(lengths[alike[row]] for row in batch)
        return _draw(network, decoding, [prefixes[alike[row]] for row in batch], longest, count, rng)

    for start in dict.fromkeys(map(len, prefixes)):
        alike = [index for index, prefix in enumerate(prefixes) if len(prefix) == start]
        sizes = [count * (start + lengths[index]) for index in alike]
        for batch, drawn in in_batches(sizes, _CACHED_BATCHES * batch_tokens(network.device), partial(work, alike)):
            yield from ((alike[row], each[:, : lengths[alike[row]]]) for row, each in zip(batch, drawn, strict=True))


def _draw(
    network: Network, decoding: Decoding, prefixes: Sequence[Ints], length: int, count: int, rng: np.random.Generator
) -> Ints:
    """Returns (prefixes, count, length) tokens."""
    ids, cached = torch.tensor(np.stack(prefixes)), network.resumes_by_token
    hidden, past = network.resume(ids) if cached else (network.hidden(ids), None)
    past = network.branch(past, count, len(ids)) if cached else None
    ids, last = ids.repeat_interleave(count, 0), hidden[:, -1].repeat_interleave(count, 0)
    for step in range(length):
        if step:
            hidden, past = network.resume(ids[:, -1:], past) if cached else (network.hidden(ids), None)
            last = hidden[:, -1]
        tokens, logp = candidates(decoding, network.head.logits(last), ids)
        choice = (logp.cpu() + torch.tensor(rng.gumbel(size=logp.shape))).argmax(1, keepdim=True)
        ids = torch.cat([ids, tokens.cpu().gather(1, choice)], 1)
    return ids[:, -length:].reshape(len(prefixes), count, length).numpy()
