"""Which device a model goes on, and whether it fits."""

import math
import os
from typing import TYPE_CHECKING

import psutil
import torch
from safetensors import SafetensorError, safe_open

from pandora_audit.errors import InputError

if TYPE_CHECKING:
    from pandora_audit.models.model import Model

_HEADROOM = 1.4  # for activations, and for the copy that converting a checkpoint's precision makes


def device_for(model: "Model") -> torch.device:
    wanted = model.options.device
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if wanted != "cpu" and not getattr(torch, wanted.partition(":")[0]).is_available():
        raise InputError(f"`model.device` is {wanted}, but torch finds no such device.")
    if wanted == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device(wanted)


def saved_shapes(model: "Model") -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in model.checkpoint.weights if model.checkpoint else []:
        try:
            with safe_open(path, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path.name} of {model.name} is damaged or incomplete: {error}.") from None
    return shapes


def parameter_count(model: "Model") -> int:
    if model.is_live:
        return sum(weight.numel() for weight in model.source.parameters())
    beneath = parameter_count(model.base) if model.base and model.adapter_config else 0
    return beneath + sum(math.prod(shape) for shape in saved_shapes(model).values() if len(shape) < 4)


def weight_bytes(model: "Model") -> int:
    return parameter_count(model) * (1 if model.quantization else int(getattr(torch, model.dtype).itemsize))


def has_room(model: "Model") -> bool:
    device = device_for(model)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_memory()
    return _HEADROOM * weight_bytes(model) < free


def device_map(model: "Model") -> str | dict[str, torch.device]:
    """One device where the model fits, and otherwise Accelerate's spread over all of them."""
    device = device_for(model)
    return "auto" if device.type == "cuda" and not has_room(model) else {"": device}


def return_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _free_memory() -> int:
    """In a container, the machine's figure may be far above what this process is allowed."""
    free = int(psutil.virtual_memory().available)
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            return min(free, int(limit.read()) - int(psutil.Process().memory_info().rss))
    except (OSError, ValueError):
        return free
