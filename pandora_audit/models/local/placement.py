"""How large a model is, which device it goes on, and whether it fits."""

import math
import os

import psutil
import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Size
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec

_HEADROOM = 1.4  # for activations, and for the copy that converting a checkpoint's precision makes


def device_for(spec: ModelSpec) -> torch.device:
    wanted = spec.options.device
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if wanted != "cpu" and not getattr(torch, wanted.partition(":")[0]).is_available():
        raise InputError(f"`model.device` is {wanted}, but torch finds no such device.")
    if wanted == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(wanted)


def saved_shapes(spec: ModelSpec) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in [] if isinstance(spec.source, Live) else spec.source.weights:
        try:
            with safe_open(path, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path.name} of {spec.name} is damaged or incomplete: {error}.") from None
    return shapes


def size_of(spec: ModelSpec) -> Size:
    source = (spec.beneath or spec).source
    if isinstance(source, Live):
        config = source.module.config
    elif source.is_adapter:
        raise InputError(f"The adapter {source.name} has no full model beneath it. Set `base` to one.")
    else:
        try:
            config = AutoConfig.from_pretrained(source.folder, trust_remote_code=spec.options.trust_remote_code)
        except Exception as error:
            raise InputError(f"Cannot read the configuration of {source.name}: {error}") from None
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    context = positions and int(positions) - int(spec.source.adapter_config.get("num_virtual_tokens") or 0)
    device = spec.source.module.device if isinstance(spec.source, Live) else device_for(spec)
    return Size(context, config.vocab_size, _parameter_count(spec), _weight_bytes(spec), str(device))


def _parameter_count(spec: ModelSpec) -> int:
    if isinstance(spec.source, Live):
        return sum(weight.numel() for weight in spec.source.module.parameters())
    own = sum(math.prod(shape) for shape in saved_shapes(spec).values() if len(shape) < 4)
    return own + (_parameter_count(spec.beneath) if spec.beneath else 0)


def _weight_bytes(spec: ModelSpec) -> int:
    return _parameter_count(spec) * (1 if spec.quantization else int(getattr(torch, spec.dtype).itemsize))


def has_room(spec: ModelSpec) -> bool:
    device = device_for(spec)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_memory()
    return _HEADROOM * _weight_bytes(spec) < free


def device_map(spec: ModelSpec) -> str | dict[str, torch.device]:
    """Returns one device where the model fits, and otherwise Accelerate's spread over all of them."""
    device = device_for(spec)
    return "auto" if device.type == "cuda" and not has_room(spec) else {"": device}


def return_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _free_memory() -> int:
    """In a container, the machine's figure may be far above what this process is allowed."""
    free = int(psutil.virtual_memory().available)
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(free, int(limit.read()) - int(psutil.Process().memory_info().rss))
    except OSError, ValueError:
        return free
