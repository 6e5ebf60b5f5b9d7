"""Faster fp32 kernels for the CPU. With `int8.py` and `local/held.py`, it has all private torch calls and patches.

`model.fast_kernels = false` turns them off.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from pandora_audit.models import int8

BITS_PER_NAT = 1 / math.log(2)
"""On a CPU, `exp2` is several times faster than `exp`, and far faster where the result underflows."""

PACKED_BYTES = 1 << 30
_USES_TO_REPAY = 3
_USUAL_ROWS = 1024

Product = Callable[..., Tensor]
"""Computes `x @ weight.T + bias`, as `torch.nn.functional.linear` does."""


def matrix_product(*, fast: bool) -> Product:
    return product if fast else functional.linear


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


@cache
def onednn_is_faster() -> bool:
    """On some CPUs torch's default product runs at half the rate of its bundled oneDNN; on others it wins."""
    x, weight = torch.ones(512, 768), torch.ones(1024, 768)

    def seconds(kernel: Callable[[Tensor, Tensor], Tensor]) -> float:
        start = time.perf_counter()
        kernel(x, weight)
        return time.perf_counter() - start

    try:
        ours, default = torch.tensor([[seconds(_onednn), seconds(functional.linear)] for _ in range(5)]).amin(0)
    except AttributeError, RuntimeError:
        return False
    return bool(1.1 * ours < default)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and x.dtype == weight.dtype == torch.float32
    return x.is_cpu and is_plain and x.numel() > 0 and onednn_is_faster()


class PackedWeights:
    """Copies of weights in the layout that oneDNN computes from. Without one, each product makes its own."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._uses: Counter[object] = Counter()
        self._copies: dict[object, tuple[Tensor, Tensor]] = {}

    def of(self, weight: Tensor) -> Tensor:
        key = weight.data_ptr(), weight.shape, weight.stride()
        if key not in self._copies and weight.nbytes <= self._room:
            self._uses[key] += 1
            if self._uses[key] >= _USES_TO_REPAY:
                self._room -= weight.nbytes
                original = weight.detach()  # held, so that its address cannot pass to another weight
                self._copies[key] = (
                    original,
                    torch.ops.mkldnn._reorder_linear_weight(original.contiguous(), _USUAL_ROWS),
                )
        return self._copies[key][1] if key in self._copies else weight


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, packs: PackedWeights | None = None) -> Tensor:
    if not _suits_onednn(x, weight):
        return functional.linear(x, weight, bias)
    packs = packs or PackedWeights(0)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
        return _Product.apply(x, weight, bias, packs)  # type: ignore[no-any-return]
    return _onednn(x, packs.of(weight), bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, packs: PackedWeights) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.packs = packs
        return _onednn(x, packs.of(weight), bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        by_x, by_weight, by_bias, _ = ctx.needs_input_grad
        rows = slope.flatten(0, -2)  # (tokens, out)
        weight_slope = None
        if by_weight:  # in the weight's own layout, or autograd copies it
            inputs = x.flatten(0, -2)
            weight_slope = _onednn(rows.T, inputs.T) if weight.is_contiguous() else _onednn(inputs.T, rows.T).T
        x_slope = _onednn(slope, ctx.packs.of(weight.T)) if by_x else None
        return x_slope, weight_slope, rows.sum(0) if by_bias else None, None


def _linear(layer: Any, packs: PackedWeights, x: Tensor) -> Tensor:
    return product(x, _weight_of(layer), layer.bias, packs)


def _weight_of(layer: Any) -> Tensor:
    return layer.weight.T if type(layer) is Conv1D else layer.weight  # type: ignore[no-any-return]


def _gelu(x: Tensor) -> Tensor:
    """GPT-2's tanh form. (1 + tanh(u)) / 2 is sigmoid(2u), which a CPU computes faster."""
    if x.requires_grad or not x.is_cpu or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return (x * x).mul_(0.044715 * slope).add_(slope).mul_(x).sigmoid_().mul_(x)


@contextmanager
def accelerated(module: torch.nn.Module, *, frozen: bool = False, rough: bool = False) -> Iterator[None]:
    """Runs the same mathematics through faster kernels, and leaves the module as it was found.

    `frozen` promises that no weight is written to meanwhile. With `rough`, gradients go back through the
    linear layers in 8 bits, as far as there is room for those copies.
    """
    # glibc gives freed memory back to the system, and faults it in again for the next batch, until it has seen a block
    # this large come and go (see M_MMAP_THRESHOLD in mallopt(3)).
    torch.empty(31 << 20, dtype=torch.uint8)
    packs, changed, room = PackedWeights(PACKED_BYTES * frozen), [], PACKED_BYTES * rough
    for layer in module.modules():
        if "forward" in vars(layer):  # someone else's hook, such as Accelerate's
            continue
        if type(layer) in (torch.nn.Linear, Conv1D):
            layer.forward, weight = partial(_linear, layer, packs), _weight_of(layer)
            if weight.numel() <= room and int8.suits(weight):
                layer.forward = partial(int8.with_rough_slope, layer.forward, int8.Matrix(weight.detach().T))
                room -= weight.numel()
        elif type(layer) is NewGELUActivation:
            layer.forward = _gelu
        else:
            continue
        changed.append(layer)
    try:
        yield
    finally:
        for layer in changed:
            del layer.forward
