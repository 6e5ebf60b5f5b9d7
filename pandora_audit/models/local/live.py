"""A model that the user hands over already loaded."""

from dataclasses import dataclass
from typing import Any

import xxhash
lazy import torch

from pandora_audit.errors import InputError
from pandora_audit.records.recipe import Training
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest

_SAMPLED_VALUES = 1000
_ADAPTER_STATE = ("scaling", "active_adapters", "disable_adapters", "merged_adapters")


@dataclass(frozen=True, repr=False)
class Live:
    """A transformers or peft module. It answers the same questions as a `Checkpoint`."""

    module: Any
    epoch = training_loss = distilled = None
    training = Training()

    @property
    def name(self) -> str:
        return f"a live {type(self.module).__name__}"

    @property
    def dtype(self) -> str:
        return str(self.module.dtype).removeprefix("torch.")

    stored_dtype = dtype

    @property
    def mixed_precision(self) -> bool:
        """Whether part of it computes in half precision, by its weights or because a Trainer has wrapped it."""
        wrapped = has_autocast_wrapper(self.module)
        return wrapped or any(weight.is_floating_point() and weight.itemsize < 4 for weight in self.module.parameters())

    @property
    def adapter_config(self) -> dict[str, Any]:
        return next((config.to_dict() for config in getattr(self.module, "peft_config", {}).values()), {})

    @property
    def is_multimodal(self) -> bool:
        return self.module.config.get_text_config() is not self.module.config

    @property
    def quantization(self) -> dict[str, Any] | None:
        saved = getattr(self.module.config, "quantization_config", None)
        return saved if isinstance(saved, dict | None) else saved.to_dict()

    def digest(self, cache: Cache) -> str:
        return self._hash(sampled=False)

    def stamp(self) -> object:
        """Returns a hash of a sample of each tensor, which is enough to notice further training."""
        return self._hash(sampled=True)

    def _hash(self, *, sampled: bool) -> str:
        """Covers the weights, and the switches by which peft changes a model's output without touching them."""
        module, hasher = self.module, xxhash.xxh3_128()
        # Not `state_dict()`: on a CPU, bitsandbytes requantises there, which would change the model.
        buffers = [each for each in module.named_buffers() if "inv_freq" not in each[0]]  # that one follows the input
        for name, tensor in [*module.named_parameters(), *buffers]:
            if tensor.is_meta:
                raise InputError("The live model is partly offloaded, so its weights cannot be read. Give its folder.")
            if sampled and type(tensor).__name__ in ("Params4bit", "Int8Params"):
                continue  # bitsandbytes repacks these as it runs, and nothing trains them
            hasher.update(name.encode())
            state = getattr(tensor, "quant_state", None)
            scales = [getattr(tensor, "SCB", None), getattr(state, "absmax", None), getattr(state, "offset", None)]
            for part in (part for part in (tensor.data, *scales) if isinstance(part, torch.Tensor)):
                values = part.reshape(-1)[:: part.numel() // _SAMPLED_VALUES + 1 if sampled else 1]
                hasher.update(values.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
        adapted = filter(is_adapted, module.modules())
        switches = [[getattr(layer, key, None) for key in _ADAPTER_STATE] for layer in adapted]
        active = module.active_adapters if hasattr(module, "active_peft_config") else None
        return digest(
            hasher.hexdigest(), module.config.to_dict() | {"use_cache": None}, switches, active, self.mixed_precision
        )

    def refuse_as_base_of(self, target: object) -> None:
        """Raises if this is no longer the base: peft writes its layers into the object that it is given."""
        changed = not hasattr(self.module, "active_peft_config") and any(map(is_adapted, self.module.modules()))
        if isinstance(target, Live) and not changed:
            theirs = {weight.data_ptr() for weight in target.module.parameters()}
            changed = any(weight.data_ptr() in theirs for weight in self.module.parameters())
        if changed:
            raise InputError(
                "The live base shares its weights with the target or has adapter layers in it, so it would score like "
                "the target and hide every leak. Give the base's folder or hub name, or load it a second time."
            )


def has_autocast_wrapper(module: Any) -> bool:
    """Returns whether Accelerate has wrapped the model for mixed precision."""
    return any("_original_forward" in vars(layer) for layer in module.modules())


def is_adapted(layer: Any) -> bool:
    """Returns whether peft has wrapped this layer."""
    return any(name in ("base_layer", "original_module") for name, _ in layer.named_children())
