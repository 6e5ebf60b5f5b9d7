"""The paper's sampler, owned in full: `generate()` would fill in settings from the checkpoint."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pandora_audit.models.batching import batch_tokens, in_batches, padded
from pandora_audit.models.network import Network
from pandora_audit.models.sampler import Sampler
from pandora_audit.stats.estimate import Ints

_CHUNK_TOKENS = 128


def candidates(sampler: Sampler, logits: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
    """The top-k tokens of each row and their log-probabilities under the sampler, -inf where it cuts them.

    `logits` is (rows, vocabulary) and is overwritten; `context` holds each row's tokens so far, in any order.
    """
    context = context.to(logits.device)
    seen = logits.gather(1, context)
    logits.scatter_(
        1, context, torch.where(seen < 0, seen * sampler.repetition_penalty, seen / sampler.repetition_penalty)
    )
    best, tokens = logits.topk(min(sampler.top_k, logits.shape[1]))
    logp = (best / sampler.temperature).log_softmax(1)

    tail = logp.exp().flip(1).cumsum(1).flip(1)  # the mass of this token and all below it
    cut = tail <= 1 - sampler.top_p
    cut[:, 0] = False
    logp = logp.masked_fill(cut, -torch.inf).log_softmax(1)

    entropy = -(logp.exp() * logp).nansum(1, keepdim=True)
    surprise = (-logp - entropy).abs()
    ordered, order = surprise.sort(1)
    last = (logp.exp().gather(1, order).cumsum(1) < sampler.typical_p).sum(1, keepdim=True).clamp(max=logp.shape[1] - 1)
    return tokens, logp.masked_fill(surprise > ordered.gather(1, last), -torch.inf).log_softmax(1)


def suffix_probabilities(
    network: Network, sampler: Sampler, sequences: Sequence[Ints], starts: Sequence[int]
) -> Iterator[tuple[int, float]]:
    """The chance that one draw continues each sequence from its start to its end, by teacher forcing."""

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
            tokens, logp = candidates(sampler, network.logits(hidden[row, at - 1]), context)
            totals.index_add_(
                0, row, logp.cpu().masked_fill(tokens.cpu() != ids[row, at, None], -torch.inf).amax(1).double()
            )
            rows, places = rows[_CHUNK_TOKENS:], places[_CHUNK_TOKENS:]
            alive = totals[rows].isfinite()
            rows, places = rows[alive], places[alive]
        return totals.exp().tolist()

    for batch, chances in in_batches([len(ids) for ids in sequences], batch_tokens(network.device), work):
        yield from zip(batch, chances, strict=True)


def generate(
    network: Network, sampler: Sampler, prefixes: Sequence[Ints], length: int, count: int, rng: np.random.Generator
) -> Ints:
    """(prefixes, count, length) tokens drawn after prefixes of one length. An EOS does not end a draw."""
    ids = torch.tensor(np.stack(prefixes))
    hidden, past = network.resume(ids) if network.resumes else (network.hidden(ids), None)
    past = network.branch(past, count) if network.resumes else None
    ids, last = ids.repeat_interleave(count, 0), hidden[:, -1].repeat_interleave(count, 0)
    for step in range(length):
        if step:
            hidden, past = network.resume(ids[:, -1:], past) if network.resumes else (network.hidden(ids), None)
            last = hidden[:, -1]
        tokens, logp = candidates(sampler, network.logits(last), ids)
        choice = (logp.cpu() + torch.tensor(rng.gumbel(size=logp.shape))).argmax(1, keepdim=True)
        ids = torch.cat([ids, tokens.cpu().gather(1, choice)], 1)
    return ids[:, -length:].reshape(len(prefixes), count, length).numpy()
