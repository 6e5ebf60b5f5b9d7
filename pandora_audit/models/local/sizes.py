"""How large a model is, read from its files' headers and its configuration."""

import math
from collections import Counter
from typing import Any

import torch
from transformers import AutoConfig

from pandora_audit.errors import InputError
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.gguf_file import GgufFile
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec

LARGE = 150_000_000
"""Up to so many weights, a copy in fp32 with its adapter merged is faster, and takes little memory."""

HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
_BYTES_OF_4_BITS = 0.57  # with the scales


def config_of(spec: ModelSpec) -> Any:
    """Returns the transformers configuration of the full model, which for an adapter is its base's."""
    source = (spec.beneath or spec).source
    if isinstance(source, Live):
        return source.module.config
    if source.is_adapter:
        raise InputError(f"The adapter {source.name} has no full model beneath it. Set `base` to one.")
    try:
        return AutoConfig.from_pretrained(**source.location, trust_remote_code=spec.options.trust_remote_code)
    except Exception as error:
        raise InputError(f"Cannot read the configuration of {source.name}: {error}") from None


def parameter_count(spec: ModelSpec) -> int:
    if isinstance(spec.source, Live):
        return sum(weight.numel() for weight in spec.source.module.parameters())
    return _counts_by_type(spec.source).total() + (parameter_count(spec.beneath) if spec.beneath else 0)


def _counts_by_type(checkpoint: Checkpoint) -> Counter[str]:
    """Returns how many weights are stored in each type. A quantiser packs several into one integer."""
    quantization, counts = checkpoint.quantization or {}, Counter[str]()
    bits = quantization.get("bits") or (8 if quantization.get("load_in_8bit") else 4)
    packed = {"U8": 8 // bits, "I32": 32 // bits} if quantization else {}
    for name, (kind, shape) in checkpoint.tensors.items():
        is_mask = len(shape) == 4 and shape[:2] == [1, 1]
        if not is_mask and not name.endswith(("_scales", ".absmax", ".qzeros")):
            counts[kind] += math.prod(shape) * packed.get(kind, 1)
    return counts


def is_large(spec: ModelSpec) -> bool:
    return parameter_count(spec) > LARGE


def storage_type(spec: ModelSpec) -> torch.dtype:
    """Returns the type in which a checkpoint's matrices can be held with no more rounding than `dtype` brings."""
    full, wanted = spec.beneath or spec, getattr(torch, spec.dtype)
    if isinstance(full.source, Live) or wanted != torch.float32:
        return wanted  # type: ignore[no-any-return]
    if full.is_unpacked and not isinstance(full.source, GgufFile):
        return torch.bfloat16
    return HALVES.get(max(counts := _counts_by_type(full.source), key=counts.__getitem__), torch.float32)


def can_be_held(spec: ModelSpec) -> bool:
    """Returns whether its matrices can become `HeldWeight`s."""
    is_saved = isinstance((spec.beneath or spec).source, Checkpoint)
    stays_packed = spec.quantization and not spec.is_unpacked
    return is_saved and spec.options.fast_kernels and not stays_packed and not spec.source_rewrites_its_base


def weight_bytes(spec: ModelSpec, *, held: bool) -> int:
    """Returns the memory that the weights take once they are loaded."""
    count, itemsize = parameter_count(spec), (storage_type(spec) if held else getattr(torch, spec.dtype)).itemsize
    if not spec.quantization or spec.is_unpacked:
        return int(count * itemsize)
    config = config_of(spec).get_text_config()
    ends = config.vocab_size * config.hidden_size * (1 if getattr(config, "tie_word_embeddings", False) else 2)
    each = 1 if spec.quantization.get("load_in_8bit") or spec.quantization.get("bits") == 8 else _BYTES_OF_4_BITS
    return int(ends * itemsize + max(count - ends, 0) * each)
