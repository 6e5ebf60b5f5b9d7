"""Writes a student as a LoRA adapter that peft loads."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D
lazy from peft import LoraConfig

from pandora_audit.models.local.network import Network
from pandora_audit.models.local.student import RANK, Adapter


def save_adapter(network: Network, adapters: Mapping[str, Adapter], folder: Path, base: str) -> None:
    """Each layer's scale goes into its B, so peft's own scale is 1."""
    tensors = {}
    for name, adapter in adapters.items():
        tensors[f"base_model.model{name}.lora_A.weight"] = adapter.a.detach().cpu()
        tensors[f"base_model.model{name}.lora_B.weight"] = (adapter.b.detach() * adapter.scale).cpu()
    LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=[name.lstrip(".") for name in adapters],
        fan_in_fan_out=any(isinstance(network.layers[name], Conv1D) for name in adapters),
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    ).save_pretrained(str(folder))
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
