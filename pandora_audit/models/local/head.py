"""From hidden states to logits: the output layer, and the scale and soft cap that some models put after it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pandora_audit.models import int8
from pandora_audit.models.kernels import Product

TILE_TOKENS = 1024
_CPU_TILE_WORDS = 1024  # a tile of logits then stays in the processor's cache
_GPU_TILE_WORDS = 16_384
_UNTILED_LOGITS = 1 << 24
_SMALL, _HUGE = 2.0**-10, 2.0**20


@dataclass(frozen=True)
class Finish:
    """Turns the output layer's z into the logit `cap * tanh(scale * z / cap)`, or `scale * z` with no cap."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def measured(cls, finish: Callable[[Tensor], Tensor]) -> Finish:
        """Reads both numbers off what the model makes of a tiny output and of two huge ones."""
        tiny, huge, twice_that = finish(torch.tensor([_SMALL, _HUGE, 2 * _HUGE])).tolist()
        return cls(tiny / _SMALL, huge if huge == twice_that else None)

    def of(self, outputs: Tensor) -> Tensor:
        if self.cap:
            return (outputs * (self.scale / self.cap)).tanh() * self.cap
        return outputs if self.scale == 1 else outputs * self.scale

    def slope(self, logits: Tensor) -> Tensor | float:
        """Returns the derivative of these logits by the output layer's z."""
        return (logits * logits).mul_(-self.scale / self.cap**2).add_(self.scale) if self.cap else self.scale


@dataclass(frozen=True, repr=False)
class Head:
    layer: Any
    vocabulary: int
    product: Product
    finish: Finish = Finish()
    replay: Callable[[Tensor], Tensor] | None = None
    """Runs hidden states through the model's own end, for a model that does more there than a `Finish` can say."""
    rough: int8.Mixer | None = None
    """Takes over `mixture`."""

    @property
    def tiled(self) -> bool:
        """Whether logits can be computed from the weight, a stretch of the vocabulary at a time."""
        return not self.replay and type(self.layer) is torch.nn.Linear and not self.layer.weight.is_meta

    @property
    def chunk_tokens(self) -> int:
        """How many positions to give `logit_tiles` at a time."""
        return 2 * TILE_TOKENS if self.tiled else max(1, _UNTILED_LOGITS // self.vocabulary)

    @property
    def word_tiles(self) -> list[slice]:
        width = _CPU_TILE_WORDS if next(self.layer.parameters()).is_cpu else _GPU_TILE_WORDS
        return [slice(start, start + width) for start in range(0, self.vocabulary, width)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns (tokens, vocabulary) logits in fp32 from (tokens, width) hidden states, on their device."""
        logits = self.replay(hidden) if self.replay else self.finish.of(self.layer(hidden).float())
        return logits.float().to(hidden.device)

    def logit_tiles(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields the logits, a stretch of the vocabulary at a time. Each tile may be overwritten."""
        if not self.tiled:
            whole = self.logits(hidden).clamp(min=-1e9)
            yield from ((words, whole[:, words]) for words in self.word_tiles)
            return
        weight, bias, scale, cap = self.layer.weight, self.layer.bias, self.finish.scale, self.finish.cap
        hidden = hidden.to(weight.device, torch.promote_types(hidden.dtype, weight.dtype))
        # tanh(u) is 2 sigmoid(2u) - 1, which a CPU computes faster. In fp32 the factor before it costs nothing here.
        factor = 2 * scale / cap if cap else scale
        early, late = (factor, 1) if hidden.dtype == torch.float32 else (1, factor)
        hidden, bias = hidden * early, bias if bias is None else bias.to(hidden) * early
        for words in self.word_tiles:
            tile = self.product(hidden, weight[words].to(hidden), bias if bias is None else bias[words]).float()
            tile = tile if late == 1 else tile.mul_(late)
            yield words, torch.add(tile.new_full((1,), -cap), tile.sigmoid_(), alpha=2 * cap, out=tile) if cap else tile

    def mixture(self, shares: Tensor, words: slice) -> Tensor:
        """Returns the sum of these words' rows for each token, weighed by (tokens, words) shares of at least 0."""
        weight = self.layer.weight
        return self.rough(shares, words) if self.rough else self.product(shares.to(weight.dtype), weight[words].T)
