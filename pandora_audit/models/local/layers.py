"""Finds a model's layers beneath whatever peft has wrapped around them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from pandora_audit.models.local.held import HeldWeight

_NARROWEST_EXPERT = 8  # the filters of a convolution have three axes too, but one of them is short
_NOT_FOR_TEXT = re.compile(r"\.(\w+_)?(vision|visual|audio|multi_modal)(_\w+)?$")


@dataclass(frozen=True, repr=False)
class FusedExperts:
    """One matrix of every expert in a block, stored as a single weight."""

    owner: Any
    name: str
    adapters: list[Any]
    """peft's wrappers that add to this weight."""

    @property
    def weight(self) -> torch.nn.Parameter:
        return getattr(self.owner, self.name)  # type: ignore[no-any-return]

    def oriented(self, numbers: Tensor) -> Tensor:
        """Returns a view of the weight, or of anything of its shape, as (experts, out, in)."""
        return numbers.mT if getattr(self.owner, "is_transposed", False) else numbers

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
        if layer is head or name.endswith("original_module") or _NOT_FOR_TEXT.search(name):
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
            inner, name, [each for each in layer.modules() if getattr(each, "parameter_name", None) == name]
        )
        for name, weight in inner.named_parameters(recurse=False)
        if is_float(weight) and not weight.is_meta and _holds_experts(weight)
    }


def _holds_experts(weight: Tensor) -> bool:
    return weight.ndim == 3 and len(weight) > 1 and min(weight.shape[1:]) >= _NARROWEST_EXPERT


def is_float(weight: Tensor) -> bool:
    """Returns False for a quantised weight, which can have no gradient."""
    return type(weight) in (torch.nn.Parameter, HeldWeight) and weight.is_floating_point()


def is_matrix(layer: Any, name: str, weight: Tensor) -> bool:
    """Returns whether a weight is of the kinds that make up nearly all of a model's size."""
    is_table = name == "weight" and isinstance(layer, torch.nn.Linear | torch.nn.Embedding | Conv1D)
    return is_float(weight) and (is_table or _holds_experts(weight))


def matrix_weights(module: Any) -> Iterator[tuple[Any, str, Tensor]]:
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if is_matrix(layer, name, weight):
                yield layer, name, weight


def innermost(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def widths(layer: Any) -> tuple[int, int]:
    """Returns a linear layer's numbers of inputs and of outputs."""
    inner = innermost(layer)
    return tuple(inner.weight.shape) if isinstance(inner, Conv1D) else (inner.in_features, inner.out_features)
