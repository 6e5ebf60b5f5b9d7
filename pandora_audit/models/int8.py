"""Matrix products in 8-bit integers, for backward passes on an x86 CPU. No forward pass uses them.

A product is right to within a few percent, and takes half the time or less. That is far below the difference between
the gradients of two records, and the error has nothing to do with which records are members.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

NARROWEST = 256
"""Rounding a narrower matrix's input costs as much as the product saves."""

_ROW_LEVELS = 127
_WEIGHT_LEVELS = 63  # AVX2 adds pairs of products in 16 bits, which more levels would overflow
_USUAL_ROWS = 256


@dataclass(frozen=True, repr=False)
class Rows:
    """(tokens, width) numbers as bytes, with a scale for each row."""

    levels: Tensor
    zero: int
    scales: Tensor

    @classmethod
    def of(cls, x: Tensor, *, signed: bool = True) -> Rows:
        zero, largest = (_ROW_LEVELS + 1, x.abs()) if signed else (0, x)
        scales = largest.amax(1, keepdim=True).clamp_(min=1e-30).div_(255 - zero)
        return cls(torch.addcmul(torch.tensor(zero + 0.5), x, scales.reciprocal()).byte(), zero, scales)


class Matrix:
    """An (out, in) weight. It is rounded when it is first used."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    @cached_property
    def _packed(self) -> tuple[Tensor, Tensor, Tensor]:
        weight = self._weight
        del self._weight
        scales = weight.abs().amax(1).clamp_(min=1e-30) / _WEIGHT_LEVELS
        levels = (weight / scales[:, None]).round_().char().contiguous()
        packed = torch.ops.onednn.qlinear_prepack(levels, [_USUAL_ROWS, weight.shape[1]])
        return packed, scales, torch.zeros(len(scales), dtype=torch.long)

    def times(self, rows: Rows) -> Tensor:
        """Returns about `rows @ weight.T`, in fp32."""
        found: Tensor = torch.ops.onednn.qlinear_pointwise(
            rows.levels.contiguous(), 1.0, rows.zero, *self._packed, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return found.mul_(rows.scales)


class Mixer:
    """Sums the rows of a stretch of a (vocabulary, width) weight, weighed by shares of at least 0."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._stretches: dict[int, tuple[Matrix, Tensor]] = {}

    def __call__(self, shares: Tensor, words: slice) -> Tensor:
        if words.start not in self._stretches:  # rows have a large common part, which would take most of the bits
            mean = self._weight[words].mean(0)
            self._stretches[words.start] = Matrix((self._weight[words] - mean).T), mean
        rest, mean = self._stretches[words.start]
        return rest.times(Rows.of(shares, signed=False)).addcmul_(shares.sum(1, keepdim=True), mean)


def suits(weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.dtype == torch.float32
    return is_plain and weight.is_cpu and min(weight.shape) >= NARROWEST and _works()


@cache
def _works() -> bool:
    """Tries the numbers that overflow first. No timing decides this, so a machine always gives the same figures."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    ones = torch.ones(NARROWEST, NARROWEST)
    try:
        return torch.allclose(Matrix(ones).times(Rows.of(ones)), NARROWEST * ones, rtol=1e-3)
    except AttributeError, RuntimeError:
        return False


def with_rough_slope(layer: Callable[[Tensor], Tensor], transposed: Matrix, x: Tensor) -> Tensor:
    """Returns a frozen linear layer's exact output. Only the gradient by its input goes through 8 bits."""
    if not (torch.is_grad_enabled() and x.requires_grad and x.numel() and x.dtype == torch.float32):
        return layer(x)
    rows: Tensor = _RoughSlope.apply(x.reshape(-1, x.shape[-1]), layer, transposed)
    return rows.view(*x.shape[:-1], -1)


class _RoughSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Callable[[Tensor], Tensor], transposed: Matrix) -> Tensor:
        ctx.transposed = transposed
        return layer(x)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed.times(Rows.of(slope)), None, None
