"""Running a half-precision model in fp32, with only one layer widened at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pandora_audit.models import placement
from pandora_audit.models.live import is_adapted
from pandora_audit.models.model import Model

_HALVES = (torch.bfloat16, torch.float16)


def unrounded(target: Model, base: Model) -> list[Model]:
    """Loading a full checkpoint in half precision may itself round the update away, so it is read again if it fits."""
    models = [target, base]
    if any(model.is_live or model.adapter_config or model.quantization for model in models):
        return models
    exact = [model.replace(options=model.options.model_copy(update={"dtype": "float32"})) for model in models]
    return exact if all(map(placement.has_room, exact)) else models


def can_widen(module: Any) -> bool:
    """Quantised and offloaded weights are not ours to convert."""
    return all(type(weight) is torch.nn.Parameter and not weight.is_meta for weight in module.parameters())


@contextmanager
def widened(module: Any) -> Iterator[None]:
    """The module is left as it was found."""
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
