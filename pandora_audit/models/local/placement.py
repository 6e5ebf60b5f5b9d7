"""Which devices a model's weights go on."""

import os
from contextlib import suppress
from typing import Any

import psutil
import torch

from pandora_audit.errors import InputError
from pandora_audit.models.local import sizes
from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.layers import matrix_weights
from pandora_audit.models.local.spec import ModelSpec

_WORKING_SHARE = 0.4  # of the weights' size: about what a backward pass over 512 tokens keeps
_WORKING_BYTES = 1 << 30
_MOST_KEPT_FREE = 0.25  # of a device


def devices_for(spec: ModelSpec) -> list[torch.device]:
    """Returns the device that computes, and then any others that are this process's to fill with weights."""
    wanted = spec.options.device
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, index = wanted.partition(":")
    if kind != "cpu" and (
        not getattr(torch, kind).is_available() or int(index or 0) >= getattr(torch, kind).device_count()
    ):
        raise InputError(f"`model.device` is {wanted}, but torch finds no such device.")
    if wanted != "cuda":
        return [torch.device("mps:0" if wanted == "mps" else wanted)]
    count = torch.cuda.device_count()
    rank, ranks = (int(os.environ.get(name, default)) for name, default in (("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1)))
    return [torch.device("cuda", index) for index in range(rank % count, count, max(ranks, rank + 1))]


def memory_of(device: torch.device) -> tuple[int, int]:
    """Returns the bytes that are free, and the bytes in all."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return total - torch.mps.current_allocated_memory(), total
    machine, own = psutil.virtual_memory(), psutil.Process().memory_info()
    # In a container, the machine's figure may be far above what this process is allowed.
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        limit = int(file.read())
        return min(machine.available, limit - own.rss + own.shared), min(machine.total, limit)
    return int(machine.available), int(machine.total)


def room_for_weights(devices: list[torch.device], weight_bytes: int) -> dict[torch.device, int]:
    """Returns how many bytes of weights each device can take. The first keeps room for activations."""
    room = {}
    for device in devices:
        free, total = memory_of(device)
        working = _WORKING_BYTES + _WORKING_SHARE * weight_bytes * (device == devices[0])
        room[device] = max(0, int(free - min(working, _MOST_KEPT_FREE * total)))
    return room


def has_room(devices: list[torch.device], weight_bytes: int) -> bool:
    return weight_bytes <= sum(room_for_weights(devices, weight_bytes).values())


def should_hold(spec: ModelSpec) -> bool:
    """Returns whether its matrices should stay as they are stored, rather than be copied in the arithmetic's type."""
    if not sizes.can_be_held(spec):
        return False
    devices = devices_for(spec)[:1]
    differs = devices[0].type != "cpu" or sizes.storage_type(spec) != getattr(torch, spec.dtype)
    return (differs and sizes.is_large(spec)) or not has_room(devices, 2 * sizes.weight_bytes(spec, held=False))


def device_map(spec: ModelSpec) -> dict[str, Any]:
    """Returns where `from_pretrained` should put a model whose weights are not held.

    One that fits a device goes by way of the CPU, because converting weights as they load onto MPS can crash.
    """
    devices, needed = devices_for(spec), sizes.weight_bytes(spec, held=False)
    if devices[0].type != "cuda" or has_room(devices[:1], needed):
        return {"device_map": {"": devices[0] if spec.quantization and not spec.is_unpacked else "cpu"}}
    room = room_for_weights(devices, needed)
    if sum(room.values()) < needed:
        raise InputError(
            f"{spec.name} needs {needed / 1e9:.1f} GB for its weights, and there is room for "
            f"{sum(room.values()) / 1e9:.1f} GB on {', '.join(map(str, devices))}. Weights are offloaded only if they "
            "are not quantised, `model.fast_kernels` is on, and no adapter rewrites them, as PiSSA does. Use more "
            'GPUs, or set `model.device = "cpu"`.'
        )
    return {"device_map": "auto", "max_memory": {device.index: free for device, free in room.items()}}


def return_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


class Placement:
    """The held weights of one checkpoint, which its adapters share.

    Each has a home in the host's memory, which is usually the checkpoint's own file, mapped. So a model can give its
    device up to another and return without being loaded again.
    """

    def __init__(self, module: Any, spec: ModelSpec) -> None:
        """Turns the matrices of a module on the CPU into `HeldWeight`s, and moves the rest of it to its device."""
        self._name, self._devices, dtype = spec.name, devices_for(spec), getattr(torch, spec.dtype)
        self._homes: list[tuple[HeldWeight, torch.Tensor]] = []
        self.is_parked = True
        self.notice: str | None = None
        """What the user must be told about where the weights are."""
        owners, held = list(matrix_weights(module)), dict[int, Any]()
        for layer, name, weight in owners:
            if id(weight) not in held:
                held[id(weight)] = torch.nn.Parameter(HeldWeight(weight.data, dtype, self._devices[0]), False)
                self._homes.append((held[id(weight)], weight.data))
            setattr(layer, name, None)
        module.to(self._devices[0])
        for layer, name, weight in owners:
            setattr(layer, name, held[id(weight)])
        self._bytes = sum(home.nbytes for _, home in self._homes)
        # Experts are joined into one tensor as they load, so their home is no file that the system could page out.
        self.costs_nothing_parked = self._devices[0].type != "cpu" or all(home.ndim == 2 for _, home in self._homes)

    def has_room(self) -> bool:
        return has_room(self._devices, self._bytes)

    def park(self) -> None:
        for weight, home in self._homes:
            weight.numbers = home
        self.is_parked = True

    def settle(self) -> None:
        """Fills the devices in order. What is left over stays at home, and is copied in each time that it is used."""
        self.is_parked, left_over = False, 0
        if self._devices[0].type == "cpu":
            return
        room = room_for_weights(self._devices, self._bytes)
        for weight, home in self._homes:
            if device := next((each for each in room if room[each] >= home.nbytes), None):
                weight.numbers, room[device] = home.to(device), room[device] - home.nbytes
            else:
                left_over += home.nbytes
        if left_over and not self.notice:
            self.notice = (
                f"{self._name} does not fit on {', '.join(map(str, room))}, so {left_over / self._bytes:.0%} of its "
                f"{self._bytes / 1e9:.1f} GB of weights were offloaded to the CPU's memory. That is slower, and "
                "changes no figure."
            )
