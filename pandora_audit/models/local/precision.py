"""Keeps rounding out of a model's arithmetic, with only one layer widened to fp32 at a time."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.local.live import has_autocast_wrapper, is_adapted

_HALVES = (torch.bfloat16, torch.float16)
_READABLE_WEIGHTS = ("Parameter", "HeldWeight", "Params4bit", "Int8Params")


def can_widen(module: Any) -> bool:
    """Returns False for offloaded weights, and for those of a quantiser other than bitsandbytes."""
    quantizer = getattr(getattr(module, "config", None), "quantization_config", None)
    method = quantizer.get("quant_method") if isinstance(quantizer, dict) else getattr(quantizer, "quant_method", None)
    readable = all(type(each).__name__ in _READABLE_WEIGHTS and not each.is_meta for each in module.parameters())
    return readable and method in (None, "bitsandbytes")


@contextmanager
def _set(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes if hasattr(owner, name)}
    try:
        for name in before:
            setattr(owner, name, attributes[name])
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def exact_4bit(module: Any) -> Iterator[None]:
    """Makes 4-bit layers compute in the precision of their input, and leaves them as they were found.

    Left alone, they use the precision of training, and on some CPUs repack themselves for a bf16 kernel.
    """
    with ExitStack() as stack:
        for layer in module.modules():
            if hasattr(layer, "compute_dtype") and (state := getattr(layer.weight, "quant_state", None)):
                stack.enter_context(
                    _set(layer, compute_dtype=None, compute_type_is_set=True, support_avx512bf16_for_cpu=False)
                )
                if getattr(state, "packing_format_for_cpu", False):
                    stack.enter_context(_set(layer.weight, data=layer.weight.data, quant_state=copy.copy(state)))
                    _unpack(layer)
        yield


def _unpack(layer: Any) -> None:
    """Undoes the packing for a CPU. `state_dict` restores the weights, but would quantise the scales once more."""
    state = layer.weight.quant_state
    scales, state.original_nested = state.absmax.T.reshape(-1).float(), False
    layer.state_dict()
    layer.weight.quant_state.absmax = scales


@contextmanager
def widened(module: Any) -> Iterator[None]:
    """Makes the module compute in fp32, and leaves it as it was found."""
    if not can_widen(module):
        raise NotMeasurableError("The model is offloaded, or quantised in a way that we cannot run in fp32.")
    held: dict[Any, list[tuple[torch.nn.Parameter, torch.Tensor]]] = {}

    # Blocks and adapted layers go whole, because they read the weights and types of their parts before calling them.
    blocks = {each for layer in module.modules() if isinstance(layer, torch.nn.ModuleList) for each in layer}

    def halves(layer: Any) -> list[torch.nn.Parameter]:
        weights = layer.parameters(layer in blocks or is_adapted(layer))
        return [each for each in weights if each.dtype in _HALVES and type(each) is torch.nn.Parameter]

    def widen(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        held[layer] = [(weight, weight.data) for weight in halves(layer)]
        for weight, data in held[layer]:
            weight.data = data.float()
        return tuple(each.float() if getattr(each, "dtype", None) in _HALVES else each for each in inputs)

    def restore(layer: Any, *_: Any) -> None:
        for weight, data in held.pop(layer, []):
            weight.data = data

    # A Trainer leaves autocast around the model's `forward`, so it is turned off again inside each layer.
    wrapped, suspended = has_autocast_wrapper(module), list[ExitStack]()

    def suspend_autocast(*_: Any) -> None:
        suspended.append(ExitStack())
        suspended[-1].enter_context(torch.autocast(next(module.parameters()).device.type, enabled=False))

    with ExitStack() as stack:
        for layer in module.modules():
            if type(getattr(layer, "weight", None)).__name__ == "Int8Params" and not is_adapted(layer):
                stack.enter_context(layer.register_forward_hook(_exact_int8))
            if wrapped:
                stack.enter_context(layer.register_forward_pre_hook(suspend_autocast))
                stack.enter_context(layer.register_forward_hook(lambda *_: suspended.pop().close(), always_call=True))
            if halves(layer):
                stack.callback(restore, layer)
                stack.enter_context(layer.register_forward_pre_hook(widen))
                stack.enter_context(layer.register_forward_hook(restore))
        yield


def _exact_int8(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    """Returns an 8-bit layer's output without the rounding of its input to 8 bits."""
    weight = layer.weight.data.float() * layer.state.SCB[:, None] / 127
    return torch.nn.functional.linear(inputs[0].float(), weight, None if layer.bias is None else layer.bias.float())
