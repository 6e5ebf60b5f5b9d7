"""The scoring pass: token ids in, `TokenStats` out, in memory that does not grow with the vocabulary."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import InputError
from pandora_audit.models.kernels import BITS_PER_NAT
from pandora_audit.models.local.batching import batch_tokens, by_opening, in_batches, padded
from pandora_audit.models.local.network import Network
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Floats, Ints

_SHARED_TOKENS = 12


def score(network: Network, sequences: Sequence[Ints]) -> Iterator[tuple[int, TokenStats]]:
    """Yields each sequence's place and stats, in no fixed order. Call it inside `network.running()`."""
    if max(int(ids.max()) for ids in sequences) >= network.vocabulary:
        raise InputError(
            f"The tokenizer has tokens that {network.name} has no embedding for. If training added tokens, save the "
            "embeddings with the adapter (`modules_to_save`)."
        )
    for shared, places in by_opening(network, sequences, _SHARED_TOKENS):
        for place, table in _score_after(network, [sequences[place] for place in places], shared):
            if not np.isfinite(table).all():
                raise InputError(f'{network.name} gives NaN or infinite logits. Try `model.dtype = "float32"`.')
            yield places[place], TokenStats(table)


def _score_after(network: Network, sequences: list[Ints], shared: int) -> Iterator[tuple[int, Floats]]:
    opening: Floats = np.empty((0, 5), np.float32)
    past: Any = None
    if shared:
        hidden, past = network.resume(torch.tensor(sequences[0][None, :shared]))
        opening = summarise(network, hidden[0], torch.tensor(sequences[0][1 : shared + 1]))
    lengths = [len(ids) - 1 - shared for ids in sequences]

    def work(batch: list[int]) -> Floats:
        ids = padded([sequences[place][shared:] for place in batch])  # (batch, 1 + longest)
        inputs = ids[:, :-1] if network.resumes else ids  # otherwise even the last token may affect those before it
        hidden = network.resume(inputs, network.branch(past, len(batch)))[0] if shared else network.hidden(inputs)
        real = torch.arange(inputs.shape[1]) < torch.tensor([lengths[place] for place in batch])[:, None]
        return summarise(network, hidden[real.to(hidden.device)], ids[:, 1:][real[:, : ids.shape[1] - 1]])

    # Each row of a batch holds its own copy of the opening's keys and values.
    sizes = [length + 1 + shared // 8 for length in lengths]
    for batch, table in in_batches(sizes, batch_tokens(network.device), work, network.length_switch):
        ends = np.cumsum([lengths[place] for place in batch])
        for place, rows in zip(batch, np.split(table, ends[:-1]), strict=True):
            yield place, np.concatenate([opening, rows])


def summarise(network: Network, hidden: Tensor, targets: Tensor) -> Floats:
    """Returns the table of `TokenStats` for (tokens, width) hidden states and their true next tokens."""
    size = network.head.chunk_tokens
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return np.concatenate([_summarise_chunk(network, *chunk) for chunk in chunks])


def _summarise_chunk(network: Network, hidden: Tensor, targets: Tensor) -> Floats:
    """With g = logit - top logit, and M_k the sum of g^k e^g over the vocabulary:

    log p = g - log M_0, its mean is M_1 / M_0 - log M_0, and its variance is M_2 / M_0 - (M_1 / M_0)^2.
    """
    tiles = [_summarise_tile(logits, targets - words.start) for words, logits in network.head.logit_tiles(hidden)]
    true_logits, tile_tops, m0, m1, m2 = torch.stack(tiles, 1).cpu().double()  # each (tiles, tokens)
    m1, m2 = m1 / BITS_PER_NAT, m2 / BITS_PER_NAT**2

    # Each tile measured g from its own top logit, which lies `offset` below the overall one.
    top_logit = tile_tops.amax(0)
    offset = tile_tops - top_logit
    scale = offset.exp()
    normaliser = (scale * m0).sum(0)
    mean_gap = (scale * (m1 + offset * m0)).sum(0) / normaliser
    mean_squared_gap = (scale * (m2 + 2 * offset * m1 + offset**2 * m0)).sum(0) / normaliser

    true_logit = true_logits.gather(0, targets[None] // network.head.word_tiles[0].stop)[0]
    top_logp = -normaliser.log()
    return TokenStats.of(
        logp=(true_logit - top_logit + top_logp).numpy(),
        top_logp=top_logp.numpy(),
        mean=(mean_gap + top_logp).numpy(),
        std=(mean_squared_gap - mean_gap**2).clamp(min=0).sqrt().numpy(),
        top_logit=top_logit.numpy(),
    ).table.astype(np.float32)


def _summarise_tile(logits: Tensor, columns: Tensor) -> Tensor:
    """Returns the true token's logit if it is in this tile, the top logit, and M_0, M_1 and M_2 with g in bits."""
    true_logit, top_logit, gaps = _gaps(logits, columns)
    terms = gaps.exp2()
    return torch.stack([true_logit, top_logit, terms.sum(1), terms.mul_(gaps).sum(1), terms.mul_(gaps).sum(1)])


def true_log_probs(network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the first column of what `summarise` does, for less work."""
    found = []
    for states, tokens in zip(
        hidden.split(network.head.chunk_tokens), targets.split(network.head.chunk_tokens), strict=True
    ):
        tiles = []
        for words, logits in network.head.logit_tiles(states):
            true_logit, top_logit, gaps = _gaps(logits, tokens - words.start)
            tiles.append(torch.stack([true_logit, top_logit + gaps.exp2_().sum(1).log()]))
        true_logits, normalisers = torch.stack(tiles, 1).cpu()
        found.append(
            true_logits.gather(0, tokens[None] // network.head.word_tiles[0].stop)[0] - normalisers.logsumexp(0)
        )
    return torch.cat(found)


def _gaps(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the true token's logit if it is in this tile, the top logit, and g in bits, which overwrites the tile."""
    true_logit = logits.gather(1, columns.to(logits.device).clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
    top_logit = logits.amax(1)
    return true_logit, top_logit, logits.sub_(top_logit[:, None]).mul_(BITS_PER_NAT)
