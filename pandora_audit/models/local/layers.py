"""Finds a model's layers beneath whatever peft has wrapped around them."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

_NARROWEST_EXPERT = 8  # the filters of a convolution have three axes too, but one of them is short


@dataclass(frozen=True, repr=False)
class FusedExperts:
    """One matrix of every expert in a block, stored as a single weight."""

    weight: torch.nn.Parameter
    transposed: bool
    adapters: list[Any]
    """peft's wrappers that add to this weight."""

    def oriented(self, numbers: Tensor) -> Tensor:
        """Returns a view of the weight, or of anything of its shape, as (experts, out, in)."""
        return numbers.mT if self.transposed else numbers

    def in_effect(self) -> Tensor:
        """Returns the (experts, out, in) weight with its adapters, in fp32."""
        weight = self.weight.float()
        for wrapper in self.adapters:
            for name in wrapper.active_adapters:
                if name in wrapper.lora_A and not (wrapper.merged or wrapper.disable_adapters):
                    weight = weight + wrapper.get_delta_weight(name)
        return self.oriented(weight)

    def parameters(self) -> list[torch.nn.Parameter]:
        factors = [factor for wrapper in self.adapters for factor in (wrapper.lora_A, wrapper.lora_B)]
        return [self.weight, *(weight for factor in factors for weight in factor.parameters())]


def without_wrapper(module: Any) -> Any:
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def matrix_layers(module: Any) -> dict[str, Any]:
    """Returns the body's linear layers and `FusedExperts` in the model's order, under their names in the base."""
    head = module.get_output_embeddings()
    found: dict[str, Any] = {}

    def visit(name: str, layer: torch.nn.Module) -> None:
        if layer is head or name.endswith("original_module"):
            return
        name, inner = re.sub(r"\.modules_to_save\.[^.]+", "", name), innermost(layer)
        if isinstance(inner, torch.nn.Linear | Conv1D):
            found[name] = layer
            return
        found.update({f"{name}.{key}": experts for key, experts in _fused_experts(layer).items()})
        for child_name, child in inner.named_children():
            visit(f"{name}.{child_name}", child)

    visit("", without_wrapper(module))
    return found


def linear_layers(module: Any) -> dict[str, Any]:
    return {name: layer for name, layer in matrix_layers(module).items() if not isinstance(layer, FusedExperts)}


def _fused_experts(layer: Any) -> dict[str, FusedExperts]:
    inner = innermost(layer)
    return {
        name: FusedExperts(
            weight,
            getattr(inner, "is_transposed", False),
            [each for each in layer.modules() if getattr(each, "parameter_name", None) == name],
        )
        for name, weight in inner.named_parameters(recurse=False)
        if type(weight) is torch.nn.Parameter and weight.is_floating_point() and not weight.is_meta
        if weight.ndim == 3 and len(weight) > 1 and min(weight.shape[1:]) >= _NARROWEST_EXPERT
    }


def innermost(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def widths(layer: Any) -> tuple[int, int]:
    """Returns a linear layer's numbers of inputs and of outputs."""
    inner = innermost(layer)
    return tuple(inner.weight.shape) if isinstance(inner, Conv1D) else (inner.in_features, inner.out_features)
