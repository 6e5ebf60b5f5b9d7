"""GPUs that are not there. Tensors live on the CPU, and their storage carries the name of a device.

Real transformers, peft and Accelerate run on them. Mixing devices raises, as does float64 on MPS, and each time that
the host would have to wait for a device is counted.
"""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pandora_audit.models.local import held
from pandora_audit.models.local.held import HeldWeight

aten = torch.ops.aten
CPU = torch.device("cpu")
_ANYWHERE = None  # for what torch makes inside an operation, on the device that it believes the operands to be on
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SIZED_BY_CONTENT = (aten.nonzero, aten._local_scalar_dense, aten.bincount, aten.equal)
_real = {name: getattr(Tensor, name) for name in ("cpu", "to")}


def place_of(tensor):
    if isinstance(tensor, HeldWeight):
        return tensor.simulated_device
    with torch._C.DisableTorchFunction():
        if tensor.is_meta or tensor.is_sparse:
            return tensor.device if tensor.is_meta else _ANYWHERE
        return getattr(tensor.untyped_storage(), "place", CPU)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


class Simulation:
    def __init__(self, capacity):
        self.capacity, self.used, self.waits = capacity, Counter(), 0

    def put(self, tensor, place):
        with torch._C.DisableTorchFunction():
            if tensor.is_meta or tensor.is_sparse:
                return tensor
            storage, is_double = tensor.untyped_storage(), tensor.dtype == torch.float64
        if place and place.type == "mps" and is_double:
            raise TypeError("MPS has no float64.")
        if release := getattr(storage, "release", None):
            release()
        storage.place, storage.release = place, None
        if place in self.capacity:
            self.used[place] += storage.nbytes()
            storage.release = weakref.finalize(storage, self.used.subtract, {place: storage.nbytes()})
        return tensor

    def moved(self, tensor, place, dtype=None):
        origin = place_of(tensor)
        if place.type == "meta" or origin == torch.device("meta"):
            return _real["to"](tensor, "meta", dtype)
        if origin in (place, _ANYWHERE):
            return _real["to"](tensor, dtype or tensor.dtype)
        self.waits += place == CPU
        return _Transfer.apply(tensor, self, origin, place, dtype)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, simulation, origin, place, dtype):
        ctx.back = simulation, origin, tensor.dtype
        tensor = tensor.numbers.to(tensor.dtype) if isinstance(tensor, HeldWeight) else tensor
        return simulation.put(_real["to"](tensor, dtype or tensor.dtype, copy=True), place)

    @staticmethod
    def backward(ctx, slope):
        simulation, origin, dtype = ctx.back
        return simulation.put(_real["to"](slope, dtype, copy=True), origin), None, None, None, None


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and turns each request for a device into a name on the result."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_function__(self, func, types, args=(), kwargs=None):
        simulation, kwargs, name = self.simulation, dict(kwargs or {}), getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", None) if name == "__get__" else None
        if attribute in ("device", "is_cpu", "is_cuda"):
            place = place_of(args[0]) or next(iter(simulation.capacity))
            return place if attribute == "device" else attribute == f"is_{place.type}"
        if name in ("cpu", "cuda"):
            return simulation.moved(args[0], _named(name))
        if name == "to":
            given = [*args[1:], *(kwargs.get(key) for key in ("device", "dtype"))]
            like = next((each for each in given if isinstance(each, Tensor)), None)
            dtype = next((each for each in given if isinstance(each, torch.dtype)), getattr(like, "dtype", None))
            wanted = next((_named(each) for each in given if type(each) in (str, int, torch.device)), None)
            if place := wanted if like is None else place_of(like):
                found = simulation.moved(args[0], place, dtype)
                return found.clone() if kwargs.get("copy") else found
        if name in ("numpy", "__array__") and place_of(args[0]) not in (CPU, _ANYWHERE):
            raise TypeError("A tensor on a device cannot become an array.")
        simulation.waits += name == "tolist" and place_of(args[0]) != CPU
        if kwargs.get("device") is not None and name != "_parse_to" and _named(kwargs["device"]).type != "meta":
            place = _named(kwargs.pop("device"))
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return simulation.moved(func(*args, **kwargs), place)
            return simulation.put(func(*args, **kwargs, device=CPU), place)
        found = func(*args, **kwargs)
        if isinstance(found, Tensor) and place_of(found) is _ANYWHERE:
            operands = _tensors((args, kwargs))
            simulation.put(found, place_of(operands[0]) if operands else CPU)
        return found


class _Operations(TorchDispatchMode):
    """Checks the operands of each operation, in the backward pass too, and passes their device on."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operation = kwargs or {}, func.overloadpacket
        operands = _tensors((args, kwargs))
        if any(isinstance(each, HeldWeight) for each in operands):
            with torch._C._EnableTorchFunction(), _Calls(self.simulation), _Operations(self.simulation):
                return HeldWeight.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            indices = _tensors(args[1]) if operation in _INDEXING else []
            exempt = {
                id(each) for each in [*indices, *(each for each in operands if not each.ndim)] if place_of(each) == CPU
            }
            checked = operands[:1] if operation is aten.copy_ else [each for each in operands if id(each) not in exempt]
            places = {place_of(each) for each in checked} - {_ANYWHERE}
            if len(places) > 1 and operation is not aten._has_compatible_shallow_copy_type:
                raise RuntimeError(f"{func} was given tensors on {sorted(map(str, places))}.")
            place = places.pop() if places else CPU if operands and not checked else _ANYWHERE
            waits = operation in _SIZED_BY_CONTENT or any(
                each.dtype == torch.bool and place_of(each) != CPU for each in indices
            )
            self.simulation.waits += waits and place in self.simulation.capacity
            found = func(*args, **kwargs)
            for each in _tensors(found):
                if not each.is_sparse and not any(
                    each.untyped_storage() is old.untyped_storage() for old in operands if not old.is_sparse
                ):
                    self.simulation.put(each, place)
            return found


@contextmanager
def simulated(kind, *sizes):
    """Opens devices of one kind, "cuda" or "mps", with so many bytes each."""
    simulation = Simulation({torch.device(kind, index): size for index, size in enumerate(sizes)})
    make_held = HeldWeight.__new__

    def held_weight(cls, numbers, dtype, device):
        weight = make_held(cls, numbers, dtype, CPU)
        weight.simulated_device = device
        return weight

    def free_and_total(device=0):
        return simulation.capacity[_named(device)] - simulation.used[_named(device)], simulation.capacity[
            _named(device)
        ]

    answers = {"is_available": lambda: True, "device_count": lambda: len(sizes)}
    if kind == "cuda":
        answers |= {"mem_get_info": free_and_total, "memory_reserved": lambda _: 0, "memory_allocated": lambda _: 0}
        answers |= {"is_current_stream_capturing": lambda: False, "is_bf16_supported": lambda *_, **__: True}
    else:
        answers |= {"recommended_max_memory": lambda: sizes[0], "current_allocated_memory": simulation.used.total}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(getattr(torch, kind), **answers))
        stack.enter_context(mock.patch.object(torch.backends.mps, "is_available", return_value=kind == "mps"))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", return_value=None))
        stack.enter_context(mock.patch.object(HeldWeight, "__new__", held_weight))
        stack.enter_context(mock.patch.object(held, "_has_bf16_cores", return_value=False))
        stack.enter_context(_Calls(simulation))
        stack.enter_context(_Operations(simulation))
        yield simulation
