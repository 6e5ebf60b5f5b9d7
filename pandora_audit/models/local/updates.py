"""What fine-tuning changed in each linear layer, and each record's gradient in the same directions.

Everything is read from the weights in effect, target minus base, so an adapter and its merged model give one answer.
"""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from pandora_audit.models.interface import Span
from pandora_audit.models.local.batching import batch_tokens, by_opening, in_batches
from pandora_audit.models.local.gradients import forward_with_slope
from pandora_audit.models.local.layers import innermost, linear_layers, without_wrapper
from pandora_audit.models.local.network import Network
from pandora_audit.models.local.precision import can_widen, widened
from pandora_audit.models.update import Changes, GradientBatch, Update

_SPARE_DIRECTIONS = 8
ROUNDING = 1e-6
_SAMPLED_VALUES = 1 << 16
_SHARED_TOKENS = 64

Sketches = dict[str, tuple[Tensor, int]]
"""For each weight by name: a few numbers that change when it does, and its size."""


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
            updates.append(Update(name, basis, (weight @ basis.to(weight)).cpu() - before))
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
    """Returns a sample of each weight outside the linear layers: embeddings, norms, the head, fused experts."""
    linear = {id(weight) for layer in linear_layers(network.module).values() for weight in layer.parameters()}
    found = {}
    for name, weight in without_wrapper(network.module).named_parameters():
        if id(weight) not in linear and "original_module" not in name and not weight.is_meta:
            sample = weight.detach().reshape(-1)[:: weight.numel() // _SAMPLED_VALUES | 1].float().cpu()
            found[re.sub(r"\.(modules_to_save\.[^.]+|base_layer)", "", name)] = sample, weight.numel()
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


def _weights(network: Network) -> Iterator[tuple[str, Tensor]]:
    with network.running():
        for name, layer in linear_layers(network.module).items():
            yield name, _weight_in_effect(layer, network)


def _weight_in_effect(layer: Any, network: Network) -> Tensor:
    """Returns a layer's (out, in) weight. For a wrapped or quantised layer, that is its output on the identity."""
    if type(layer) in (torch.nn.Linear, Conv1D) and not layer.weight.is_meta:
        return (layer.weight.T if type(layer) is Conv1D else layer.weight).float()  # type: ignore[no-any-return]
    inner = innermost(layer)
    width = inner.weight.shape[0] if isinstance(inner, Conv1D) else inner.in_features
    device = network.device if inner.weight.is_meta else inner.weight.device
    # Half precision would round a slight adapter away as it is added to the weight beneath.
    exact = can_widen(layer)
    identity = torch.eye(width + 1, width, device=device, dtype=torch.float32 if exact else network.module.dtype)
    with widened(layer) if exact else nullcontext():
        outputs: Tensor = layer(identity[None])[0].float()
    return (outputs[:-1] - outputs[-1]).T  # the last row is the bias alone


def update_gradients(
    network: Network, updates: Sequence[Update], last: int, spans: Sequence[Span], *, strength: float
) -> Generator[GradientBatch, None, None]:
    """Yields the gradients of each record's summed loss by both `sides` of the `last` few updates.

    All `updates` are applied at `strength`. The backward pass stops at the earliest layer that is read.
    """
    read, layers = updates[-last:], linear_layers(network.module)
    wanted = {update.layer: update.outputs.to(network.device) for update in read}
    taps: dict[str, tuple[Tensor, Tensor, Tensor]] = {}

    def weaken(name: str, basis: Tensor, excess: Tensor, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        projected = network.product(inputs[0], basis.to(inputs[0]))  # (batch, length, rank)
        output = _subtract(output, projected, excess.to(output))
        if name in wanted and name not in taps:
            taps[name] = inputs[0].detach(), projected.detach(), output.requires_grad_()
        return output

    def work(group: list[Span], past: Any, batch: list[int]) -> list[tuple[Tensor, Tensor]]:
        taps.clear()
        hidden, slope = forward_with_slope(network, [group[place] for place in batch], past)
        # A layer that sees tokens out of their batch, as an expert does, cannot be read record by record.
        usable = [name for name, (inputs, _, _) in taps.items() if inputs.shape[:-2] == (len(batch),)]
        slopes = torch.autograd.grad(hidden, [taps[name][2] for name in usable], slope, materialize_grads=True)
        found = {}
        for name, each in zip(usable, slopes, strict=True):
            inputs, projected, each = taps[name][0].float(), taps[name][1].float(), each.float()
            found[name] = (projected.mT @ each).cpu(), ((each @ wanted[name].to(each)).mT @ inputs).cpu()
        taps.clear()
        return [found.get(update.layer) or _no_gradients(update, len(batch)) for update in read]

    # A long opening that many records share adds little that tells them apart, so it is run once and held fixed.
    sequences = [ids[: places[-1] + 1] for ids, places in spans]
    with network.running(gradients=True), ExitStack() as stack:
        groups = list(by_opening(network, sequences, _SHARED_TOKENS))
        for update in updates:
            basis, excess = update.basis.T.contiguous(), (1 - strength) * update.change
            hook = partial(weaken, update.layer, basis.to(network.device), excess.to(network.device))
            stack.enter_context(layers[update.layer].register_forward_hook(hook))
        for shared, members in groups:
            with torch.no_grad():
                past = network.resume(torch.tensor(sequences[members[0]][None, :shared]))[1] if shared else None
            group = [(ids[shared:], places[places > shared] - shared) for ids, places in (spans[i] for i in members)]
            lengths = [int(places[-1]) + shared // 8 for _, places in group]
            for batch, found in in_batches(
                lengths, batch_tokens(network.device), partial(work, group, past), network.length_switch
            ):
                yield [members[place] for place in batch], found


def _subtract(output: Tensor, projected: Tensor, excess: Tensor) -> Tensor:
    rows = torch.addmm(output.flatten(0, -2), projected.flatten(0, -2).to(output), excess.T, alpha=-1)
    return rows.view(output.shape)


def _no_gradients(update: Update, records: int) -> tuple[Tensor, Tensor]:
    by_output, by_input = (torch.zeros(records, *side.shape) for side in update.sides)
    return by_output, by_input
