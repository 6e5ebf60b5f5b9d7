"""Models that the user hands over already loaded."""

from typing import TYPE_CHECKING, Any

import torch
import xxhash

from pandora_audit.errors import InputError
from pandora_audit.support.files import digest

if TYPE_CHECKING:
    from pandora_audit.models.model import Model

_QUICK_VALUES = 1000
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")


def live_digest(module: Any, *, quick: bool = False) -> str:
    """Covers the weights, and the switches by which peft changes a model's output without touching them.

    `quick` reads a sample of each tensor, which is enough to notice further training.
    """
    hasher = xxhash.xxh3_128()
    # Not `state_dict()`: on a CPU, bitsandbytes requantises there, which would change the model.
    buffers = [(name, buffer) for name, buffer in module.named_buffers() if "inv_freq" not in name]  # follows the input
    for name, tensor in [*module.named_parameters(), *buffers]:
        if tensor.is_meta:
            raise InputError("The live model is partly offloaded, so its weights cannot be read. Give its folder.")
        hasher.update(name.encode())
        state = getattr(tensor, "quant_state", None)
        scales = [getattr(tensor, "SCB", None), getattr(state, "absmax", None), getattr(state, "offset", None)]
        for part in (part for part in (tensor.data, *scales) if isinstance(part, torch.Tensor)):
            values = part.reshape(-1)[:: part.numel() // _QUICK_VALUES + 1 if quick else 1]
            hasher.update(values.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    switches = [
        [getattr(layer, key, None) for key in _ADAPTER_STATE] for layer in module.modules() if is_adapted(layer)
    ]
    active = module.active_adapters if hasattr(module, "active_peft_config") else None
    return digest(hasher.hexdigest(), module.config.to_dict() | {"use_cache": None}, switches, active)


def refuse_shared(target: "Model", base: "Model") -> None:
    """peft writes its layers into the object that it is given, so that object is no longer the base."""
    changed = not hasattr(base.source, "active_peft_config") and any(map(is_adapted, base.source.modules()))
    if target.is_live and not changed:
        ours = {weight.data_ptr() for weight in target.source.parameters()}
        changed = any(weight.data_ptr() in ours for weight in base.source.parameters())
    if changed:
        raise InputError(
            "The live base shares its weights with the target or has adapter layers in it, so it would score like the "
            "target and hide every leak. Give the base's folder or hub name, or load it a second time."
        )


def is_adapted(layer: torch.nn.Module) -> bool:
    return "base_layer" in layer._modules or "original_module" in layer._modules
