"""Each record's gradient along a model's updates, with those updates turned down."""

import copy
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pandora_audit.models.interface import Span
from pandora_audit.models.local.batching import batch_tokens, by_opening, in_batches
from pandora_audit.models.local.gradients import forward_with_slope
from pandora_audit.models.local.layers import FusedExperts
from pandora_audit.models.local.network import Network
from pandora_audit.models.update import GradientBatch, Update

_SHARED_TOKENS = 64

Gradients = tuple[Tensor, Tensor]


@dataclass(frozen=True, repr=False)
class _Tap:
    """What a linear layer took and gave in one forward pass, with zeros in `inputs` where its adapter was off."""

    inputs: Tensor
    projected: Tensor
    output: Tensor


def update_gradients(
    network: Network, updates: Sequence[Update], spans: Sequence[Span], *, strength: float
) -> Generator[GradientBatch]:
    """Yields the gradients of each record's summed loss by both `sides` of the updates that are read.

    All `updates` are applied at `strength`. The backward pass stops at the earliest layer that is read.
    """
    read = [update for update in updates if update.is_read]
    taps: dict[Update, _Tap] = {}
    found: dict[Update, Gradients] = {}
    fused = {update.layer: network.layers[update.layer] for update in read if update.expert is not None}

    def work(group: list[Span], past: Any, batch: list[int]) -> list[Gradients]:
        taps.clear()
        found.clear()
        hidden, slope = forward_with_slope(network, [group[place] for place in batch], past)
        if wanted := [*(tap.output for tap in taps.values()), *(each.weight for each in fused.values())]:
            hidden.backward(slope, inputs=wanted)
        found.update({update: _from_tap(update, tap, len(batch)) for update, tap in taps.items()})
        taps.clear()
        return [found.get(update) or _no_gradients(update, len(batch)) for update in read]

    # A long opening that many records share adds little that tells them apart, so it is run once and held fixed.
    sequences = [ids[: places[-1] + 1] for ids, places in spans]
    with network.running(gradients=True, rough=True), ExitStack() as stack:
        groups = list(by_opening(network, sequences, _SHARED_TOKENS))
        by_layer = defaultdict(list)
        for update in updates:
            by_layer[update.layer].append(update)
        for name, own in by_layer.items():
            layer = network.layers[name]
            weakened = (
                _weakened_experts(layer, own, strength, found)
                if isinstance(layer, FusedExperts)
                else _weakened_layer(network, own[0], strength, taps)
            )
            stack.enter_context(weakened)
        one_at_a_time = not all(network.keeps_records_apart(update.layer) for update in read)
        budget = 1 if one_at_a_time else batch_tokens(network.device)
        for shared, members in groups:
            with torch.no_grad():
                past = network.resume(torch.tensor(sequences[members[0]][None, :shared]))[1] if shared else None
            group = [(ids[shared:], places[places > shared] - shared) for ids, places in (spans[i] for i in members)]
            lengths = [int(places[-1]) + shared // 8 for _, places in group]
            for batch, gradients in in_batches(lengths, budget, partial(work, group, past), network.length_switch):
                yield [members[place] for place in batch], gradients


@contextmanager
def _weakened_layer(network: Network, update: Update, strength: float, taps: dict[Update, _Tap]) -> Iterator[None]:
    basis = update.basis.T.contiguous().to(network.device)
    excess = ((1 - strength) * update.change).to(network.device)

    def weaken(layer: Any, arguments: tuple[Tensor], keywords: dict[str, Any], output: Tensor) -> Tensor:
        inputs = _where_adapted(arguments[0], keywords)
        projected = network.product(inputs, basis.to(inputs))  # (batch, length, rank)
        rows = torch.addmm(output.flatten(0, -2), projected.flatten(0, -2).to(output), excess.to(output).T, alpha=-1)
        if not update.is_read or update in taps:
            return rows.view(output.shape)
        taps[update] = _Tap(inputs.detach().clone(), projected.detach(), rows.view(output.shape).requires_grad_())
        return taps[update].output.clone()  # some models write to a layer's input or output in place

    with network.layers[update.layer].register_forward_hook(weaken, with_kwargs=True):
        yield


def _where_adapted(inputs: Tensor, keywords: dict[str, Any]) -> Tensor:
    """An activated LoRA applies to so many of each row's last tokens. The inputs of the others become zeros."""
    if "alora_offsets" not in keywords:
        return inputs
    counts = torch.tensor([each or 0 for each in keywords["alora_offsets"] or [0]])
    active = torch.arange(inputs.shape[1], 0, -1) <= counts[:, None]
    return inputs * active[..., None].to(inputs)


@contextmanager
def _weakened_experts(
    experts: FusedExperts, updates: list[Update], strength: float, found: dict[Update, Gradients]
) -> Iterator[None]:
    """Puts the gradients of a single record into `found` as soon as they exist, and keeps no more of them."""
    original = experts.weight
    weight = copy.deepcopy(original)  # an ordinary weight, even if the original is held

    def project(_: Tensor) -> None:
        assert weight.grad is not None
        gradient, weight.grad = experts.oriented(weight.grad), None
        for update in updates:
            if update.is_read:
                own = gradient[update.expert].float()
                sides = (own @ update.basis.to(own)).T, update.outputs.to(own).T @ own
                by_output, by_input = (side.cpu()[None, :, at] for side, at in zip(sides, update.read, strict=True))
                found[update] = by_output, by_input

    for update in updates:
        excess = (1 - strength) * update.change @ update.basis.T
        experts.oriented(weight.data)[update.expert] -= excess.to(weight)
    weight.grad = None
    weight.requires_grad_().register_post_accumulate_grad_hook(project)
    try:
        setattr(experts.owner, experts.name, weight.requires_grad_(any(update.is_read for update in updates)))
        yield
    finally:
        setattr(experts.owner, experts.name, original)


def _from_tap(update: Update, tap: _Tap, records: int) -> Gradients:
    if tap.output.grad is None or not tap.output.numel():
        return _no_gradients(update, records)
    parts = (tap.inputs, tap.projected, tap.output.grad)
    inputs, projected, slopes = (part.float().reshape(records, -1, part.shape[-1]) for part in parts)
    outputs_read, inputs_read = (columns.to(slopes.device) for columns in update.read)
    by_output = (projected.mT @ slopes)[..., outputs_read]
    by_input = ((slopes @ update.outputs.to(slopes)).mT @ inputs)[..., inputs_read]
    return by_output.cpu(), by_input.cpu()


def _no_gradients(update: Update, records: int) -> Gradients:
    by_output, by_input = (torch.zeros(records, *side.shape) for side in update.sides)
    return by_output, by_input
