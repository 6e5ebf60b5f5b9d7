"""Gradients of each record's loss, from one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pandora_audit.models.interface import GradientSink, Span
from pandora_audit.models.kernels import BITS_PER_NAT, Product
from pandora_audit.models.local.batching import batch_tokens, in_batches, padded
from pandora_audit.models.local.head import Finish
from pandora_audit.models.local.network import Network

_PIECE_NUMBERS = {True: 1 << 19, False: 1 << 25}  # on a CPU, a piece stays in the processor's cache

type Pull = Callable[[slice, Tensor, Tensor], Tensor]
"""Says how hard a loss pulls up the log-probability of each true token, and that of the model's first choice.

It is given some of a batch's scored tokens as a slice, then (tokens, 2) log-probabilities and ids of the two.
"""


def forward_with_slope(
    network: Network, spans: Sequence[Span], past: Any = None, pull: Pull | None = None
) -> tuple[Tensor, Tensor]:
    """Returns a batch's hidden states, and the gradient by them of each record's summed loss.

    The loss is the cross-entropy, unless `pull` gives another.
    """
    hidden, scored, targets = forward(network, spans, past)
    states, slope = hidden.detach()[scored], torch.zeros_like(hidden)
    chunks = [
        slice(start, start + network.head.chunk_tokens) for start in range(0, len(targets), network.head.chunk_tokens)
    ]
    slopes = [_head_slope(network, states[rows], targets[rows], pull and partial(pull, rows)) for rows in chunks]
    slope[scored] = torch.cat(slopes).to(slope)
    return hidden, slope


def forward(network: Network, spans: Sequence[Span], past: Any) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Returns a batch's hidden states, the index of those that predict a scored token, and those tokens."""
    ids = padded([sequence[: places[-1] + 1] for sequence, places in spans])
    hidden = (
        network.resume(ids[:, :-1], network.branch(past, len(ids)))[0]
        if past is not None
        else network.hidden(ids[:, :-1])
    )
    rows = torch.cat([torch.full((len(places),), row) for row, (_, places) in enumerate(spans)])
    places = torch.cat([torch.tensor(places) for _, places in spans])
    return hidden, (rows, places - 1), ids[rows, places]


def _head_slope(
    network: Network, hidden: Tensor, targets: Tensor, pull: Callable[[Tensor, Tensor], Tensor] | None
) -> Tensor:
    if not network.head.tiled:
        log_probs = network.head.logits(hidden.requires_grad_()).log_softmax(1)
        choices = torch.stack([targets.to(log_probs.device), log_probs.argmax(1)], 1)
        found = log_probs.gather(1, choices)
        total = (found * pull(found.detach(), choices)).sum() if pull else found[:, 0].sum()
        return -torch.autograd.grad(total, hidden)[0]
    # For each choice, softmax(logits) @ W - W[choice], with the softmax normalised as the tiles go by.
    weight, finish = network.head.layer.weight, network.head.finish
    top = torch.full((len(hidden), 1), -torch.inf, device=weight.device)
    mass, expected = torch.zeros_like(top), torch.zeros(hidden.shape, device=weight.device)
    choices = targets.to(weight.device)[:, None].repeat(1, 2)
    for words, logits in network.head.logit_tiles(hidden):
        previous, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        if pull:
            overtaken = (top > previous)[:, 0]
            if logits.is_cpu:  # there argmax is slow, and on a GPU picking rows means waiting for it
                choices[overtaken, 1] = words.start + logits[overtaken].argmax(1)
            else:
                choices[:, 1] = torch.where(overtaken, words.start + logits.argmax(1), choices[:, 1])
        slopes = finish.slope(logits)
        weights, rescale = _exp_(logits.sub_(top)), (previous - top).exp()
        mass = mass * rescale + weights.sum(1, keepdim=True)
        weights = weights if finish == Finish() else weights.mul_(slopes)
        expected.mul_(rescale).add_(network.head.mixture(weights, words))
    rows, bias = weight[choices].float(), network.head.layer.bias  # (tokens, 2, width)
    chosen = finish.of((rows @ hidden.to(rows)[..., None])[..., 0] + (0 if bias is None else bias[choices]))
    gaps: Tensor = (expected / mass)[:, None] - rows * finish.slope(chosen[..., None])
    return (pull(chosen - top - mass.log(), choices)[..., None] * gaps).sum(1) if pull else gaps[:, 0]


def input_gradients(network: Network, spans: Sequence[Span]) -> Iterator[tuple[int, Tensor]]:
    """Yields each record's gradient of its mean loss by its input embeddings."""

    def work(batch: list[int]) -> Tensor:
        with _Embeddings(network) as embeddings:
            hidden, slope = forward_with_slope(network, [spans[place] for place in batch])
        return torch.autograd.grad(hidden, embeddings.output, slope)[0].float()

    lengths = [int(places[-1]) for _, places in spans]
    for batch, gradients in in_batches(lengths, batch_tokens(network.device), work, network.length_switch):
        for place, gradient in zip(batch, gradients, strict=True):
            yield place, gradient / len(spans[place][1])


def weight_gradients(network: Network, span: Span, sink: GradientSink) -> Tensor:
    """Hands `sink` the gradient of the mean loss piece by piece, as soon as each exists, and keeps none.

    Returns the gradient by the input embeddings.
    """
    sequence, places = span
    weights, table = network.weights, network.module.get_input_embeddings()
    # The gradients of the two vocabulary-by-width matrices are the largest by far, so they are never formed whole.
    head = network.head.layer.weight if network.head.tiled and network.head.finish == Finish() else None
    sparse = head is not None and isinstance(table, torch.nn.Embedding)
    late: dict[int, Tensor | None] = {index: None for index, weight in enumerate(weights) if weight is head}

    def reduce(index: int, weight: Tensor) -> None:
        gradient, weight.grad = weight.grad, None
        assert gradient is not None
        if gradient.is_sparse or index in late:
            late[index] = gradient
        else:
            sink(index, 0, gradient.float())

    with ExitStack() as stack:
        if sparse:
            stack.callback(setattr, table, "sparse", table.sparse)
            table.sparse = True
        for index, weight in enumerate(weights):
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, False)
            weight.grad = None
            stack.enter_context(weight.requires_grad_().register_post_accumulate_grad_hook(partial(reduce, index)))
        with _Embeddings(network) as embeddings:
            states = network.hidden(torch.tensor(sequence[None, : places[-1]]))[0, places - 1]
        embeddings.output.retain_grad()
        targets = torch.tensor(sequence[places], device=states.device)
        if head is None:
            logits = network.head.logits(states)
            torch.nn.functional.cross_entropy(logits, targets.to(logits.device)).backward()
        else:
            errors = _backward_through_head(network, states, targets)
    for index, lookups in late.items():
        factors = (errors, states.detach().to(errors).T.contiguous()) if weights[index] is head else None
        for offset, piece in _vocabulary_pieces(weights[index], factors, lookups, network.product):
            sink(index, offset, piece)
    assert embeddings.output.grad is not None
    return embeddings.output.grad.float()


def _backward_through_head(network: Network, states: Tensor, targets: Tensor) -> Tensor:
    """Backpropagates to all but the head's weight, and returns the (vocabulary, tokens) gradient by the logits."""
    weight, bias = network.head.layer.weight, network.head.layer.bias
    with torch.no_grad():
        errors = torch.empty(network.vocabulary, len(states), device=weight.device)
        for words, logits in network.head.logit_tiles(states):
            errors[words] = logits.T
        _exp_(errors.sub_(errors.amax(0)))
        errors.div_(errors.sum(0) * len(states))
        errors[targets.to(errors.device), torch.arange(len(states))] -= 1 / len(states)
        slope = torch.zeros(states.shape, device=weight.device)
        for words in network.head.word_tiles:
            slope += network.product(errors[words].T.to(weight.dtype), weight[words].T)
    if bias is not None:
        bias.backward(errors.sum(1).to(bias))
    states.backward(slope.to(states))
    return errors


def _vocabulary_pieces(
    weight: Tensor, factors: tuple[Tensor, Tensor] | None, lookups: Tensor | None, product: Product
) -> Iterator[tuple[int, Tensor]]:
    """Yields the gradient of a head, an embedding table, or a matrix that is both. Pieces of zeros are left out.

    The head's part comes as `factors`, (vocabulary, tokens) and (width, tokens), and the table's as `lookups`.
    """
    width = weight.shape[1]
    words, rows = torch.empty(0, dtype=torch.long, device=weight.device), torch.empty(0, width, device=weight.device)
    if lookups is not None:
        lookups = (lookups if lookups.is_sparse else lookups.to_sparse(1)).coalesce()
        words, rows = lookups.indices()[0], lookups.values()
    size = max(1, _PIECE_NUMBERS[weight.is_cpu] // width)
    starts = range(0, len(weight), size)
    counts = torch.bincount(words // size, minlength=len(starts)).tolist()
    for start, own, added in zip(starts, words.split(counts), rows.float().split(counts), strict=True):
        if factors:
            piece = product(factors[0][start : start + size], factors[1])
        elif len(own):
            piece = added.new_zeros(min(size, len(weight) - start), width)
        else:
            continue
        yield start * width, piece.index_add_(0, own - start, added)


def _exp_(gaps: Tensor) -> Tensor:
    """Exponentiates in place. The floor keeps out denormal numbers, which slow every product that they enter."""
    return gaps.clamp_(min=-60).mul_(BITS_PER_NAT).exp2_()


class _Embeddings:
    """Catches the input embeddings of the first forward pass made inside it."""

    output: Tensor

    def __init__(self, network: Network) -> None:
        self._hook = network.module.get_input_embeddings().register_forward_hook(self._catch)

    def _catch(self, layer: Any, inputs: Any, output: Tensor) -> Tensor:
        self._hook.remove()
        self.output = output.requires_grad_()
        return output.clone()  # some models scale it in place

    def __enter__(self) -> _Embeddings:
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
