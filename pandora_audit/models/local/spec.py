"""Everything that decides how a local model loads, as one frozen value."""

from dataclasses import dataclass
from typing import Any

from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.live import Live
from pandora_audit.models.options import ModelOptions


@dataclass(frozen=True, repr=False)
class ModelSpec:
    source: Checkpoint | Live
    options: ModelOptions
    tokenizer: Any = None
    """A tokenizer or its location, if the user gave one."""
    base: ModelSpec | None = None
    quantized_as: Checkpoint | Live | None = None
    """The quantised model that this one is compared with, and whose quantisation it takes on."""
    text_only: bool = False
    """Whether, of a multimodal checkpoint, the model that it is compared with holds only the language model."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def beneath(self) -> ModelSpec | None:
        """The base, if this is a saved adapter, which loads on top of it."""
        return self.base if isinstance(self.source, Checkpoint) and self.source.adapter_config else None

    @property
    def dtype(self) -> str:
        return self.source.dtype or self.options.dtype

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The `quantization_config` that the weights are held in."""
        if saved := (self.beneath or self).source.quantization:
            return saved
        other = self.quantized_as and self.quantized_as.quantization
        if other and other.get("quant_method") == "bitsandbytes":  # the others need calibration, or a GPU
            return other
        if self.options.quantization == "int8":
            return {"load_in_8bit": True}
        if self.options.quantization:
            return {"load_in_4bit": True, "bnb_4bit_quant_type": self.options.quantization}
        return None

    @property
    def frozen_from(self) -> Live | None:
        """The live QLoRA whose quantised layers this base takes over, since quantising again may round otherwise."""
        target = self.quantized_as
        adapter = target.adapter_config if isinstance(target, Live) else {}
        return target if isinstance(target, Live) and adapter and not _rewrites_its_base(adapter) else None

    @property
    def source_rewrites_its_base(self) -> bool:
        return bool(self.beneath) and _rewrites_its_base(self.source.adapter_config)

    @property
    def is_unpacked(self) -> bool:
        """Whether its quantised weights are turned into floats as they load, as their kernels come from the hub."""
        is_saved = isinstance((self.beneath or self).source, Checkpoint)
        return is_saved and (self.quantization or {}).get("quant_method") in ("fp8", "mxfp4", "gguf")

    @property
    def quantization_scheme(self) -> str | None:
        """The quantisation in a few words, which are equal for two models that are quantised alike."""
        if not (config := self.frozen_from.quantization if self.frozen_from else self.quantization):
            return None
        if config.get("load_in_4bit"):
            return f"{config.get('bnb_4bit_quant_type')}" + ", double" * bool(config.get("bnb_4bit_use_double_quant"))
        if (method := config.get("quant_method")) == "gguf":
            return str(config["scheme"])
        return (
            "int8"
            if config.get("load_in_8bit")
            else f"{getattr(method, 'value', method)} {config.get('bits', '')}".strip()
        )


def _rewrites_its_base(adapter: dict[str, Any]) -> bool:
    """Returns whether loading this adapter may change the weights beneath it, as PiSSA, OLoRA and KaSA do."""
    is_plain = adapter.get("init_lora_weights") in (None, True, False, "gaussian", "eva", "orthogonal")
    return not is_plain or bool(adapter.get("kasa_config"))
