"""The scoring pass: token ids in, `TokenStats` out, in memory that does not grow with the vocabulary."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import InputError
from pandora_audit.models.batching import batch_tokens, by_opening, in_batches, padded
from pandora_audit.models.kernels import BITS_PER_NAT
from pandora_audit.models.network import Network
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
        inputs = ids[:, :-1]
        hidden = network.resume(inputs, network.branch(past, len(batch)))[0] if shared else network.hidden(inputs)
        real = torch.arange(inputs.shape[1]) < torch.tensor([lengths[place] for place in batch])[:, None]
        return summarise(network, hidden[real.to(hidden.device)], ids[:, 1:][real])

    # Each row of a batch holds its own copy of the opening's keys and values.
    for batch, table in in_batches([n + shared // 8 for n in lengths], batch_tokens(network.device), work):
        ends = np.cumsum([lengths[place] for place in batch])
        for place, rows in zip(batch, np.split(table, ends[:-1]), strict=True):
            yield place, np.concatenate([opening, rows])


def summarise(network: Network, hidden: Tensor, targets: Tensor) -> Floats:
    """The table of `TokenStats` for (tokens, width) hidden states and their true next tokens."""
    size = network.chunk_tokens
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return np.concatenate([_summarise_chunk(network, *chunk) for chunk in chunks])


def _summarise_chunk(network: Network, hidden: Tensor, targets: Tensor) -> Floats:
    tiles = []
    for words, logits in network.logit_tiles(hidden):
        column = (targets.to(logits.device) - words.start).clamp_(0, logits.shape[1] - 1)
        true = logits.gather(1, column[:, None])[:, 0]  # meant only for the tokens that fall in this tile
        top = logits.amax(1)
        gaps = logits.sub_(top[:, None]).mul_(BITS_PER_NAT)
        weights = gaps.exp2()
        # The sums of 2^gap, gap 2^gap and gap^2 2^gap give the normaliser and both moments.
        tiles.append(torch.stack([true, top, weights.sum(1), weights.mul_(gaps).sum(1), weights.mul_(gaps).sum(1)]))
        width = words.stop - words.start
    trues, tops, mass, first, second = torch.stack(tiles, 1).cpu().double()  # each (tiles, tokens)
    first, second = first / BITS_PER_NAT, second / BITS_PER_NAT**2
    top = tops.amax(0)
    shift = tops - top
    scale = shift.exp()
    total = (scale * mass).sum(0)
    mean = (scale * (first + shift * mass)).sum(0) / total
    square = (scale * (second + 2 * shift * first + shift**2 * mass)).sum(0) / total
    true = trues.gather(0, targets[None] // width)[0]
    top_logp = -total.log()
    columns = [true - top + top_logp, top_logp, mean + top_logp, (square - mean**2).clamp(min=0).sqrt(), top]
    return torch.stack(columns, 1).float().numpy()
