"""Weights that stay in the precision, and on the device, where they are stored, while the model computes in another.

To the model's own code a `HeldWeight` is an ordinary weight on the model's device, so no architecture needs to know
of it. Each operation widens only what it reads, and autograd keeps the stored numbers, never the widened copy.
"""

import threading
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from pandora_audit.models.kernels import product

aten: Any = torch.ops.aten

_VIEWS = (aten.alias, aten.detach, aten.permute, aten.select, aten.slice, aten.t, aten.transpose)
_LOOKUPS = (aten.embedding, aten.index)
_CPU_PIECE_NUMBERS = 1 << 22


class HeldWeight(Tensor):
    numbers: Tensor
    """The stored weight. It may be replaced by a copy on another device."""

    @staticmethod
    def __new__(cls, numbers: Tensor, dtype: torch.dtype, device: torch.device) -> HeldWeight:
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        held: HeldWeight = Tensor._make_wrapper_subclass(cls, numbers.shape, dtype=dtype, device=device, **layout)  # type: ignore[arg-type]
        held.numbers = numbers
        return held

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<HeldWeight {tuple(self.shape)}, stored as {self.numbers.dtype} on {self.numbers.device}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.own_copy())  # type: ignore[no-any-return]

    def widened(self) -> Tensor:
        return self.numbers.to(self.device).to(self.dtype)

    def own_copy(self) -> torch.nn.Parameter:
        """Returns an ordinary weight, which may be written to."""
        return torch.nn.Parameter(self.numbers.to(self.device).to(self.dtype, copy=True), requires_grad=False)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operation, first, kwargs = func.overloadpacket, args[0], kwargs or {}
        if isinstance(first, cls) and operation in _VIEWS:
            return cls(func(first.numbers, *args[1:], **kwargs), first.dtype, first.device)
        if isinstance(first, cls) and operation in _LOOKUPS:
            indices = _pytree.tree_map_only(Tensor, lambda each: each.to(first.numbers.device), args[1:])
            return func(first.numbers, *indices, **kwargs).to(first.device).to(first.dtype)
        if (
            operation in (aten.mm, aten.addmm)
            and not kwargs
            and [isinstance(each, cls) for each in args[-2:]] == [0, 1]
        ):
            found = _times(args[-2], args[-1].numbers)
            return found if operation is aten.mm else found.add_(first)
        if operation is aten.set_ and args[1] is first:  # how peft begins to add an adapter to fused experts
            return first
        if func._schema.is_mutable and isinstance(first, cls):
            raise RuntimeError("A weight that is held as it is stored cannot be written to.")
        args, kwargs = _pytree.tree_map_only(cls, cls.widened, (args, kwargs))
        return func(*args, **kwargs)


def _times(x: Tensor, numbers: Tensor) -> Tensor:
    """Returns `x @ numbers` on the device of x, and in its precision."""
    if numbers.device != x.device and numbers.is_cuda and len(x) * sum(numbers.shape) * x.itemsize < numbers.nbytes:
        return _times(x.to(numbers.device), numbers).to(x.device)  # a few tokens travel faster than the weight
    numbers = numbers.to(x.device)
    if x.dtype == numbers.dtype:
        return product(x, numbers.T)
    if x.is_cpu:
        return _in_pieces(x, numbers)
    if x.is_cuda and (x.dtype, numbers.dtype) == (torch.float32, torch.bfloat16) and _has_bf16_cores(x.device):
        return _on_tensor_cores(x, numbers)
    return x @ numbers.to(x.dtype)


def _in_pieces(x: Tensor, numbers: Tensor) -> Tensor:
    """Widens a few of the stored rows at a time, always into one place, so that the heap does not fragment."""
    by_output = numbers.T.is_contiguous()
    stored, total = numbers.T if by_output else numbers, x.new_zeros(len(x), numbers.shape[1])
    rows = max(1, _CPU_PIECE_NUMBERS // stored.shape[1])
    room = _scratch(threading.get_ident(), max(_CPU_PIECE_NUMBERS, stored.shape[1]), x.dtype)
    for start in range(0, len(stored), rows):
        own = slice(start, start + rows)
        piece = room[: stored[own].numel()].view(stored[own].shape).copy_(stored[own])
        if by_output:
            total[:, own] = product(x, piece)
        else:
            total += product(x[:, own], piece.T)
    return total


@lru_cache(maxsize=1)
def _scratch(thread: int, size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype)


@cache
def _has_bf16_cores(device: torch.device) -> bool:
    """Tries `_on_tensor_cores` once on each device, since a product that rounds to bf16 anywhere would hide leaks."""
    generator = torch.Generator().manual_seed(0)
    x, numbers = torch.randn(64, 4096, generator=generator), torch.randn(256, 4096, generator=generator).bfloat16().T
    try:
        found = _on_tensor_cores(x.to(device), numbers.to(device)).cpu()
    except RuntimeError, TypeError:
        return False
    expected = x @ numbers.float()
    return torch.cuda.get_device_capability(device) >= (8, 0) and bool(
        (found - expected).norm() < 3e-5 * expected.norm()
    )


def _on_tensor_cores(x: Tensor, numbers: Tensor) -> Tensor:
    """Two bf16 terms carry 16 bits of x. Their products with bf16 weights are exact, and are summed in fp32."""
    leading = x.bfloat16()
    rest = torch.sub(x, leading, out=torch.empty_like(leading))
    total = torch.mm(leading, numbers, out_dtype=torch.float32)
    return torch.addmm(total, rest, numbers, out_dtype=torch.float32, out=total)
