"""Puts a saved adapter onto its base, which stays as it was."""

import copy
import re
from typing import Any

import torch
lazy from peft import PeftModel

from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.network import agree, probe_ids
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.models.local.strictness import refuse_mismatch


def twin_of(base: Any, adapter: Checkpoint) -> Any:
    """Returns a second module on the base's own matrices. Whatever the adapter's file will overwrite is copied."""
    ends = _saved_ends(base, adapter)
    overwritten = {id(weight) for end in ends for weight in end.parameters()}
    memo: dict[int, Any] = {}
    for weight in base.parameters():
        if type(weight) is not torch.nn.Parameter:  # held or quantised
            memo[id(weight)] = weight
        elif weight.ndim > 1:
            memo[id(weight)] = torch.nn.Parameter(weight.data, requires_grad=False)
    for layer in base.modules():  # bitsandbytes keeps a layer's scales, and for int8 its weights, in these
        memo |= {id(state): state for name in ("quant_state", "state") if (state := vars(layer).get(name))}
    return copy.deepcopy(base, {key: value for key, value in memo.items() if key not in overwritten})


def adapted(base: Any, spec: ModelSpec, checkpoint: Checkpoint) -> Any:
    """Returns `base`, which is used up, with the adapter on it."""
    rows = max(_saved_ends(base, checkpoint).values(), default=0)
    if rows and rows != base.get_input_embeddings().weight.shape[0]:  # training added tokens
        for end in (base.get_input_embeddings(), base.get_output_embeddings()):
            end.weight = end.weight.own_copy() if isinstance(end.weight, HeldWeight) else end.weight
        base.resize_token_embeddings(rows, mean_resizing=False)
    folder = str(checkpoint.folder)
    module = PeftModel.from_pretrained(base, folder, torch_device="cpu")
    # `from_pretrained` does not say which keys it left out.
    report = module.load_adapter(folder, "default", torch_device="cpu")
    # With resized embeddings, peft saves a second copy of each module in `modules_to_save`.
    stray = [key for key in report.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", key)]
    refuse_mismatch(spec, report.missing_keys, stray)
    return module.eval()


@torch.no_grad()
def merged(module: Any, spec: ModelSpec) -> Any | None:
    """Returns the module with its adapter merged where that is exact, or None if a failed merge has spoilt it.

    Merging is only for speed. It would round the update away in low precision, and corrupt tied weights.
    """
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    assert spec.base
    if (
        spec.base.dtype != "float32"
        or getattr(module, "is_quantized", False)
        or module.active_peft_config.is_prompt_learning
        or spec.source.adapter_config.get("layer_replication")
        or any(type(end) not in (torch.nn.Embedding, torch.nn.Linear) for end in ends)
    ):
        return module
    ids = probe_ids(module)
    before = module(input_ids=ids).logits
    try:
        plain = module.merge_and_unload()
    except NotImplementedError, ValueError:
        return None
    return plain if agree(plain(input_ids=ids).logits, before) else None


def _saved_ends(base: Any, adapter: Checkpoint) -> dict[Any, int]:
    """Returns the embedding table and the head if the adapter's file has tensors for them, with their rows there."""
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    return {
        layer: shape[1] if "lora_embedding_A" in key else shape[0]
        for name, layer in base.named_modules()
        if any(layer is end for end in ends)
        for key, (_, shape) in adapter.tensors.items()
        if re.search(
            rf"\.{re.escape(name)}\.((.*base_layer\.|modules_to_save\.|lora_B\.)?weight|lora_embedding_A)$", key
        )
    }
