"""Running a half-precision model in fp32, with only one layer widened at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.local.live import is_adapted

_HALVES = (torch.bfloat16, torch.float16)


def can_widen(module: Any) -> bool:
    """Quantised and offloaded weights are not ours to convert."""
    return all(type(weight) is torch.nn.Parameter and not weight.is_meta for weight in module.parameters())


@contextmanager
def widened(module: Any) -> Iterator[None]:
    """Makes the module compute in fp32, and leaves it as it was found."""
    if not can_widen(module):
        raise NotMeasurableError("A quantised or offloaded model cannot be run in fp32.")
    held: dict[Any, list[tuple[torch.nn.Parameter, torch.Tensor]]] = {}

    # Blocks and adapted layers go whole, because they read the weights and types of their parts before calling them.
    blocks = {each for layer in module.modules() if isinstance(layer, torch.nn.ModuleList) for each in layer}

    def halves(layer: Any) -> list[torch.nn.Parameter]:
        return [each for each in layer.parameters(layer in blocks or is_adapted(layer)) if each.dtype in _HALVES]

    def widen(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        held[layer] = [(weight, weight.data) for weight in halves(layer)]
        for weight, data in held[layer]:
            weight.data = data.float()
        return tuple(each.float() if getattr(each, "dtype", None) in _HALVES else each for each in inputs)

    def restore(layer: Any, *_: Any) -> None:
        for weight, data in held.pop(layer, []):
            weight.data = data

    with ExitStack() as stack:
        for layer in module.modules():
            if halves(layer):
                stack.callback(restore, layer)
                stack.enter_context(layer.register_forward_pre_hook(widen))
                stack.enter_context(layer.register_forward_hook(restore))
        yield
