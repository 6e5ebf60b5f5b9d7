"""A local model's size, and how much memory an audit of it will take."""

from dataclasses import dataclass

import numpy as np
import psutil
import torch

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Job, Memory, Size
from pandora_audit.models.kernels import PACKED_BYTES, onednn_is_faster
from pandora_audit.models.local import placement, sizes
from pandora_audit.models.local.batching import batch_tokens
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.loaded import shares_its_base
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.models.local.student import RANK, STEP_TOKENS

_HOST_BYTES = 500_000_000  # for the libraries that load later, and for what the allocator keeps
_DEVICE_BYTES = 300_000_000
_TRACED_RANK = 32
_TRACED_SHARE = 0.6  # a third of the layers, with a copy of each one's input, output and slope


def size_of(spec: ModelSpec) -> Size:
    whole = sizes.config_of(spec)
    if getattr(whole, "is_encoder_decoder", False):
        raise InputError(
            f"{spec.name} is an encoder-decoder model ({whole.model_type}). Only causal language models can be audited."
        )
    config = whole.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    context = positions and int(positions) - int(spec.source.adapter_config.get("num_virtual_tokens") or 0)
    device = spec.source.module.device if isinstance(spec.source, Live) else placement.devices_for(spec)[0]
    return Size(context, config.vocab_size, sizes.parameter_count(spec), str(device))


def forecast(spec: ModelSpec, job: Job) -> Memory | None:
    """Adds the weights to the largest of the audit's phases. A live model has taken its memory already."""
    full = spec.beneath or spec
    if isinstance(spec.source, Live) or isinstance(full.source, Live):
        return None
    devices, held = placement.devices_for(spec), not spec.source_rewrites_its_base and placement.should_hold(full)
    device, one = devices[0], sizes.weight_bytes(full, held=held)
    shared = bool(spec.beneath) and shares_its_base(spec, base_is_held=held)
    adapter_bytes = 4 * (sizes.parameter_count(spec) - sizes.parameter_count(full))
    weights = adapter_bytes + one * (1 if shared or not spec.base else 2)
    shape = _Shape.of(spec)
    phases: list[float] = [shape.forward_bytes(max(batch_tokens(device), job.longest))]
    if job.students:
        phases.append(shape.student_bytes + shape.backward_bytes(max(STEP_TOKENS, job.longest)))
    if job.traces:
        rank = min(spec.source.adapter_config.get("r") or _TRACED_RANK, _TRACED_RANK)
        phases.append(shape.backward_bytes(max(batch_tokens(device), job.longest)) * _TRACED_SHARE)
        phases.append(job.records * (6 * rank * min(shape.inner, 1024) + 24 * min(job.records, 2000)))
    if device.type == "cpu":
        packs = spec.options.fast_kernels and not held and not spec.quantization and onednn_is_faster()
        overhead = _HOST_BYTES + packs * min(PACKED_BYTES, one * (1 + job.students))
        overhead += (spec.options.fast_kernels and not held and job.students) * min(one // 4, PACKED_BYTES)  # 8 bits
    else:
        overhead = _DEVICE_BYTES
    own = psutil.Process().memory_info().rss * (device.type == "cpu")
    least = own + adapter_bytes + one + overhead + shape.forward_bytes(job.longest) + job.students * shape.student_bytes
    free = own + sum(placement.memory_of(each)[0] for each in devices)
    offloaded = max(0, one - sum(placement.room_for_weights(devices, one).values())) * (device.type != "cpu")
    peak = own + weights + overhead + max(phases)
    return Memory(", ".join(map(str, devices)), int(peak), int(least), free, offloaded * held)


@dataclass(frozen=True)
class _Shape:
    width: int
    inner: int
    layers: int
    itemsize: int

    @classmethod
    def of(cls, spec: ModelSpec) -> _Shape:
        config = sizes.config_of(spec).get_text_config()
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        if per_expert := getattr(config, "moe_intermediate_size", None):
            inner = per_expert * (getattr(config, "num_experts_per_tok", None) or 1)
        layers = getattr(config, "num_hidden_layers", 1)
        return cls(config.hidden_size, int(np.max(inner)), layers, getattr(torch, spec.dtype).itemsize)

    def forward_bytes(self, tokens: int) -> int:
        """Only one layer's activations are alive at a time."""
        return tokens * self.itemsize * (6 * self.width + 4 * self.inner)

    def backward_bytes(self, tokens: int) -> int:
        return tokens * self.itemsize * self.layers * (10 * self.width + 4 * self.inner)

    @property
    def student_bytes(self) -> int:
        """Its weights in fp32, their gradients, and Adam's two moments."""
        return 16 * RANK * self.layers * (9 * self.width + 3 * self.inner)
