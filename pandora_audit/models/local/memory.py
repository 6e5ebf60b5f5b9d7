"""A local model's size, and how much memory an audit of it will take."""

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Job, Memory, Size
from pandora_audit.models.local import placement, sizes
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec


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


def forecast(spec: ModelSpec, job: Job) -> Memory:
    raise NotImplementedError
