"""A model in memory. Memory belongs to the whole process, so models make room for each other across audits."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.models.local import adapters, loading, placement, sizes
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.network import Network
from pandora_audit.models.local.placement import Placement
from pandora_audit.models.local.spec import ModelSpec

_LEAVE_MATRICES_ALONE = ("LORA", "ADALORA", "IA3", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")


@dataclass(repr=False, eq=False)
class Loaded:
    _network: Network | None
    """None once it has been let go."""
    placement: Placement | None = None

    @classmethod
    def of(cls, spec: ModelSpec, base: Callable[[], Loaded] | None = None) -> Loaded:
        """Loads a model. A saved adapter starts from its loaded `base`, so that no checkpoint is read twice."""
        if isinstance(spec.source, Live):
            return cls(Network(spec.source.module, spec.name, fast_kernels=spec.options.fast_kernels))
        if spec.beneath and spec.beneath.source.adapter_config:
            raise InputError(f"The base of the adapter {spec.name} is itself an adapter. Merge that one first.")
        beneath = base() if base and spec.beneath and _can_start_from_base(spec) else None
        with loading.guarded_loading(spec):
            module, held = _on_loaded_base(spec, spec.source, beneath) if beneath else _from_files(spec)
            _settle(held)
            return cls(Network(module, spec.name, fast_kernels=spec.options.fast_kernels), held)

    @property
    def is_let_go(self) -> bool:
        return self._network is None

    @property
    def network(self) -> Network:
        assert self._network
        _settle(self.placement)
        return self._network

    def make_way(self) -> None:
        if self.placement and self.placement.costs_nothing_parked:
            self.placement.park()
        else:
            self._network = self.placement = None


def _can_start_from_base(spec: ModelSpec) -> bool:
    """Returns False for a quantiser whose layers we do not know how to copy."""
    quantization = spec.quantization or {}
    is_known = quantization.get("load_in_4bit") or quantization.get("load_in_8bit") or spec.is_unpacked
    return (not quantization or bool(is_known)) and not spec.source_rewrites_its_base


def shares_its_base(spec: ModelSpec, *, base_is_held: bool) -> bool:
    """Returns whether an adapter runs on its base's own matrices. A small model is copied, so that it can merge."""
    is_harmless = spec.source.adapter_config.get("peft_type") in _LEAVE_MATRICES_ALONE and _can_start_from_base(spec)
    return is_harmless and (base_is_held or bool(spec.quantization) or sizes.is_large(spec))


def _on_loaded_base(spec: ModelSpec, adapter: Checkpoint, base: Loaded) -> tuple[Any, Placement | None]:
    module, held = base.network.module, base.placement
    if shares_its_base(spec, base_is_held=bool(held)):
        twin = adapters.adapted(adapters.twin_of(module, adapter), spec, adapter)
        if not base.network.is_as_loaded():
            base._network = base.placement = None
            raise InputError(f"{spec.name} rewrites its base as it loads. Merge the two, and audit that model.")
        return twin, held
    if spec.quantization or sizes.is_large(spec):
        del module
        return _from_files(spec)
    return loading.onto(lambda: copy.deepcopy(module), spec), None


def _from_files(spec: ModelSpec) -> tuple[Any, Placement | None]:
    held = not spec.beneath and placement.should_hold(spec)
    devices = placement.devices_for(spec)
    if (not held or devices[0].type == "cpu") and not placement.has_room(devices, sizes.weight_bytes(spec, held=held)):
        _make_room()
    return loading.load_held(spec) if held else (loading.load(spec), None)


def _settle(held: Placement | None) -> None:
    if held and held.is_parked:
        if not held.has_room():
            _make_room(sparing=held)
        held.settle()


def _make_room(sparing: Placement | None = None) -> None:
    for other in [each for each in gc.get_objects() if type(each) is Loaded]:
        if sparing is None or other.placement is not sparing:
            other.make_way()
    gc.collect()
    placement.return_memory()
