"""Finds a model's layers beneath whatever peft has wrapped around them."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D


def without_wrapper(module: Any) -> Any:
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def linear_layers(module: Any) -> dict[str, Any]:
    """Returns the linear layers of the body, under their names in the base, whatever wraps them."""
    head, found = module.get_output_embeddings(), {}

    def visit(name: str, layer: torch.nn.Module) -> None:
        if layer is head or name.endswith("original_module"):
            return
        if isinstance(innermost(layer), torch.nn.Linear | Conv1D):
            found[re.sub(r"\.modules_to_save\.[^.]+", "", name)] = layer
        else:
            for child_name, child in layer.named_children():
                visit(f"{name}.{child_name}", child)

    visit("", without_wrapper(module))
    return found


def innermost(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
