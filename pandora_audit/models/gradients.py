"""Gradients of each record's loss, from one backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from pandora_audit.models.batching import batch_tokens, in_batches, padded
from pandora_audit.models.kernels import BITS_PER_NAT, product
from pandora_audit.models.network import Network
from pandora_audit.stats.estimate import Ints

Span = tuple[Ints, Ints]
"""A sequence, and the places in it that carry loss."""


def forward_with_slope(network: Network, spans: Sequence[Span], past: Any = None) -> tuple[Tensor, Tensor]:
    """A batch's hidden states, and the gradient by them of each record's summed loss."""
    ids = padded([sequence[: places[-1] + 1] for sequence, places in spans])
    hidden = (
        network.resume(ids[:, :-1], network.branch(past, len(ids)))[0]
        if past is not None
        else network.hidden(ids[:, :-1])
    )
    rows = torch.cat([torch.full((len(places),), row) for row, (_, places) in enumerate(spans)])
    places = torch.cat([torch.tensor(places) for _, places in spans])
    size = network.chunk_tokens
    chunks = zip(hidden.detach()[rows, places - 1].split(size), ids[rows, places].split(size), strict=True)
    slope = torch.zeros_like(hidden)
    slope[rows, places - 1] = torch.cat([_head_slope(network, *chunk) for chunk in chunks]).to(slope)
    return hidden, slope


def _head_slope(network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
    if not network.tiled:
        logits = network.logits(hidden.requires_grad_())
        loss = torch.nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="sum")
        return torch.autograd.grad(loss, hidden)[0]
    # softmax(logits) @ W - W[target], with the softmax normalised as the tiles go by.
    weight: Tensor = network.head.weight
    top = torch.full((len(hidden), 1), -torch.inf, device=weight.device)
    mass, expected = torch.zeros_like(top), torch.zeros(hidden.shape, device=weight.device)
    for words, logits in network.logit_tiles(hidden):
        previous, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        weights, rescale = logits.sub_(top).clamp_(min=-60).mul_(BITS_PER_NAT).exp2_(), (previous - top).exp()
        mass = mass * rescale + weights.sum(1, keepdim=True)
        expected.mul_(rescale).add_(product(weights.to(weight.dtype), weight[words].T))
    return expected / mass - weight[targets]


def input_gradients(network: Network, spans: Sequence[Span]) -> Iterator[tuple[int, Tensor]]:
    """Each record's gradient of its mean loss by its input embeddings."""

    def work(batch: list[int]) -> Tensor:
        with _Embeddings(network) as embeddings:
            hidden, slope = forward_with_slope(network, [spans[place] for place in batch])
        return torch.autograd.grad(hidden, embeddings.output, slope)[0].float()

    lengths = [int(places[-1]) for _, places in spans]
    for batch, gradients in in_batches(lengths, batch_tokens(network.device), work):
        for place, gradient in zip(batch, gradients, strict=True):
            yield place, gradient / len(spans[place][1])


def weights_of(network: Network) -> list[Tensor]:
    return [weight for weight in network.module.parameters() if weight.is_floating_point()]


def weight_gradients(network: Network, span: Span, take: Callable[[int, Tensor], None]) -> Tensor:
    """Hands `take` each tensor's gradient of the mean loss as soon as it exists, then drops it.

    `take` gets the place in `weights_of` and may overwrite the gradient. Returns the gradient by the input embeddings.
    """
    sequence, places = span
    with ExitStack() as stack:
        for index, weight in enumerate(weights_of(network)):

            def reduce(weight: Tensor, index: int = index) -> None:
                assert weight.grad is not None
                take(index, weight.grad.float())
                weight.grad = None

            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, False)
            weight.grad = None
            stack.enter_context(weight.requires_grad_().register_post_accumulate_grad_hook(reduce))
        with _Embeddings(network) as embeddings:
            hidden = network.hidden(torch.tensor(sequence[None, : places[-1]]))[0]
        embeddings.output.retain_grad()
        logits = network.logits(hidden[places - 1])
        torch.nn.functional.cross_entropy(logits, torch.tensor(sequence[places], device=logits.device)).backward()
    assert embeddings.output.grad is not None
    return embeddings.output.grad.float()


class _Embeddings:
    """Catches the input embeddings of the first forward pass made inside it."""

    output: Tensor

    def __init__(self, network: Network) -> None:
        self._hook = network.module.get_input_embeddings().register_forward_hook(self._catch)

    def _catch(self, layer: Any, inputs: Any, output: Tensor) -> Tensor:
        self._hook.remove()
        self.output = output.requires_grad_()
        return output.clone()  # some models scale it in place

    def __enter__(self) -> "_Embeddings":
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
