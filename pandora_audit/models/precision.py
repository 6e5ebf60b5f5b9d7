"""Running a half-precision model in fp32, with only one layer widened at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pandora_audit.models import placement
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

    def widen(layer: Any, *_: Any) -> None:
        held[layer] = [(weight, weight.data) for weight in layer.parameters(recurse=False) if weight.dtype in _HALVES]
        for weight, data in held[layer]:
            weight.data = data.float()

    def restore(layer: Any, *_: Any) -> None:
        for weight, data in held.pop(layer, []):
            weight.data = data

    with ExitStack() as stack:
        for layer in module.modules():
            if any(weight.dtype in _HALVES for weight in layer.parameters(recurse=False)):
                stack.callback(restore, layer)
                stack.enter_context(layer.register_forward_pre_hook(widen))
                stack.enter_context(layer.register_forward_hook(restore))
        yield
