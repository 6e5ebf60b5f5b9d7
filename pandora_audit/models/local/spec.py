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
    base: "ModelSpec | None" = None

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def beneath(self) -> "ModelSpec | None":
        """The base, if this is a saved adapter, which loads on top of it."""
        return self.base if isinstance(self.source, Checkpoint) and self.source.adapter_config else None

    @property
    def dtype(self) -> str:
        return self.source.dtype or self.options.dtype

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The bitsandbytes settings that the weights are held in."""
        if saved := self.source.quantization:
            return saved if saved.get("quant_method") == "bitsandbytes" else None
        if self.options.quantization == "int8":
            return {"load_in_8bit": True}
        if self.options.quantization:
            return {"load_in_4bit": True, "bnb_4bit_quant_type": self.options.quantization}
        return None
