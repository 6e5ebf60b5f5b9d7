"""What fine-tuning changed in each linear layer and each expert.

Everything is read from the weights in effect, target minus base, so an adapter and its merged model give one answer.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.layers import FusedExperts, innermost, widths, without_wrapper
from pandora_audit.models.local.network import Network
from pandora_audit.models.local.precision import can_widen, widened
from pandora_audit.models.update import Changes, Update

_SPARE_DIRECTIONS = 8
ROUNDING = 1e-6
_SAMPLED_VALUES = 1 << 16

Name = tuple[str, int | None]
"""The name of a layer or a weight, and which of its experts is meant, if it holds several."""

Sketches = dict[Name, tuple[Tensor, int]]
"""For each weight: a few numbers that change when it does, and its size."""


def find_updates(target: Callable[[], Network], base: Callable[[], Network], *, rank: int) -> Changes:
    """Each model is loaded by a call. Only sketches pass between them, so they need not be in memory together."""
    ours, theirs = sketch_weights(target(), rank), _sample_other_weights(base())
    bases = {}
    for name, weight in _weights(base()):
        theirs[name] = _sketch(weight, rank), weight.numel()
        if name in ours and ours[name][1] == weight.numel() and _differ(ours[name][0], theirs[name][0], ROUNDING):
            basis = _leading_directions(ours[name][0] - theirs[name][0], rank)
            bases[name] = basis, (weight @ basis.to(weight)).cpu()
    updates = []
    for name, weight in _weights(target()):
        if name in bases:
            basis, before = bases[name]
            updates.append(Update(*name, basis, (weight @ basis.to(weight)).cpu() - before))
    return Changes(updates, count_changed(ours, theirs, ROUNDING))


def sketch_weights(network: Network, rank: int) -> Sketches:
    linear = {name: (_sketch(weight, rank), weight.numel()) for name, weight in _weights(network)}
    return linear | _sample_other_weights(network)


def count_changed(ours: Sketches, theirs: Sketches, tolerance: float) -> int:
    """Returns how many numbers lie in those of our weights that differ from theirs, or that they lack."""
    return sum(
        size
        for name, (sketch, size) in ours.items()
        if name not in theirs or _differ(sketch, theirs[name][0], tolerance)
    )


def _differ(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return ours.shape != theirs.shape or bool((ours - theirs).norm() > tolerance * theirs.norm())


def _sample_other_weights(network: Network) -> Sketches:
    """Returns a sample of each weight outside the linear layers: embeddings, norms, routers, the head."""
    linear = {id(weight) for layer in network.layers.values() for weight in layer.parameters()}
    found: Sketches = {}
    for name, weight in without_wrapper(network.module).named_parameters():
        if id(weight) not in linear and "original_module" not in name and not weight.is_meta:
            numbers = weight.numbers if isinstance(weight, HeldWeight) else weight.detach()
            sample = numbers.reshape(-1)[:: weight.numel() // _SAMPLED_VALUES | 1].float().cpu()
            found[re.sub(r"\.(modules_to_save\.[^.]+|base_layer)", "", name), None] = sample, weight.numel()
    return found


def _sketch(weight: Tensor, rank: int) -> Tensor:
    """Returns random mixtures of the rows, the same for every weight of this shape."""
    rows = min(4 * rank + _SPARE_DIRECTIONS, len(weight))
    mixing = torch.randn(rows, len(weight), generator=torch.Generator().manual_seed(0))
    return (mixing.to(weight) @ weight).cpu()


def _leading_directions(sketch: Tensor, rank: int) -> Tensor:
    """Returns at most `rank` directions. Past an adapter's own rank lies only rounding noise, which is left out."""
    _, sizes, directions = torch.linalg.svd(sketch, full_matrices=False)
    sizes = sizes[: rank + _SPARE_DIRECTIONS]
    drops = sizes[:-1] / sizes[1:]
    # In fp32 the drop is huge. In half precision it is slight, and only the flatness of what follows marks it.
    edges = ((drops > 20) & (sizes[1:] < 1e-3 * sizes[0])) | ((drops > 2) & (sizes[1:] < 2 * sizes[-1]))
    if edges.any():
        rank = min(rank, int(edges.nonzero()[0]) + 1)
    return directions[:rank].T.contiguous()  # type: ignore[no-any-return]


def _weights(network: Network) -> Iterator[tuple[Name, Tensor]]:
    with network.running():
        for name, layer in network.layers.items():
            if isinstance(layer, FusedExperts):
                yield from (((name, expert), weight) for expert, weight in enumerate(layer.in_effect()))
            else:
                yield (name, None), _weight_in_effect(layer, network)


def _weight_in_effect(layer: Any, network: Network) -> Tensor:
    """Returns a layer's (out, in) weight. For a wrapped or quantised layer, that is its output on the identity."""
    if type(layer) in (torch.nn.Linear, Conv1D) and not layer.weight.is_meta:
        weight = layer.weight.widened() if isinstance(layer.weight, HeldWeight) else layer.weight
        return (weight.T if type(layer) is Conv1D else weight).float()
    inner, width = innermost(layer), widths(layer)[0]
    switched_on = {"alora_offsets": [width + 1]} if network.is_activated_lora and layer is not inner else {}
    device = network.device if inner.weight.is_meta else inner.weight.device
    # Half precision would round a slight adapter away as it is added to the weight beneath.
    exact = can_widen(layer)
    identity = torch.eye(width + 1, width, device=device, dtype=torch.float32 if exact else network.module.dtype)
    with widened(layer) if exact else nullcontext():
        outputs: Tensor = layer(identity[None], **switched_on)[0].float()
    return (outputs[:-1] - outputs[-1]).T  # the last row is the bias alone
