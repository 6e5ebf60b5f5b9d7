"""Loads a checkpoint with the class that its trainer used, from local files alone."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig, GgufConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from pandora_audit.errors import AuditError, InputError
from pandora_audit.models.local import adapters, placement, sizes
from pandora_audit.models.local.batching import is_out_of_memory
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.gguf_file import GgufFile
from pandora_audit.models.local.hub_kernels import hub_kernels_refused
from pandora_audit.models.local.layers import innermost, is_matrix, linear_layers
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.models.local.strictness import check_loading, refuse_stale_recipe


@contextmanager
def guarded_loading(spec: ModelSpec) -> Iterator[None]:
    """Keeps loading quiet, repeatable and free of downloaded code, and explains what goes wrong in it."""
    no_downloads = nullcontext() if spec.options.trust_remote_code else hub_kernels_refused()
    try:
        with torch.random.fork_rng(devices=[]), _no_progress_bars(spec), no_downloads:
            torch.default_generator.manual_seed(0)
            if isinstance(spec.source, Checkpoint):
                refuse_stale_recipe(spec.source)
            yield
    except AuditError:
        raise
    except Exception as error:  # no record is in play yet, so the library's own words are safe to show
        if is_out_of_memory(error):
            raise AuditError(
                f"Out of memory while loading {spec.name}. Stop what else uses the device, or choose another with "
                "`model.device`. `pandora-audit plan` says how much the audit needs."
            ) from None
        raise InputError(f"Cannot load {spec.name}: {type(error).__name__}: {str(error)[:600]}") from None


def load(spec: ModelSpec) -> Any:
    """Returns a fresh module with ordinary weights, which nothing else holds."""
    source = spec.source
    if isinstance(source, Live):
        return copy.deepcopy(source.module)
    if beneath := spec.beneath:
        return onto(lambda: load(beneath), spec)
    where = placement.device_map(spec)
    module = _from_pretrained(spec, source, where)
    return module.to(placement.devices_for(spec)[0]) if where["device_map"] == {"": "cpu"} else module


def load_held(spec: ModelSpec) -> tuple[Any, placement.Placement]:
    """Returns a full model whose matrices are held as they are stored, and still parked."""
    assert isinstance(spec.source, Checkpoint)
    with _matrices_in(sizes.storage_type(spec), spec.source):
        module = _from_pretrained(spec, spec.source, {"device_map": {"": "cpu"}})
    return module, placement.Placement(module, spec)


def onto(fresh_base: Callable[[], Any], spec: ModelSpec) -> Any:
    """Returns a saved adapter on a base that it may change, merged where that is exact."""
    assert isinstance(spec.source, Checkpoint)
    module = adapters.merged(adapters.adapted(fresh_base(), spec, spec.source), spec)
    return adapters.adapted(fresh_base(), spec, spec.source) if module is None else module


def _from_pretrained(spec: ModelSpec, checkpoint: Checkpoint, options: dict[str, Any]) -> Any:
    config, quantization, options = sizes.config_of(spec), spec.quantization or {}, dict(options)
    config._attn_implementation = config._experts_implementation = None  # either can name a kernel on the hub
    if bitsandbytes := quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        if find_spec("bitsandbytes") is None:
            raise InputError(f"{spec.name} is quantised, which needs bitsandbytes: install the `qlora` extra.")
        if not checkpoint.quantization:
            options["quantization_config"] = BitsAndBytesConfig.from_dict(dict(quantization))
    if isinstance(checkpoint, GgufFile):
        options["quantization_config"] = GgufConfig(dequantize=True)
    elif spec.is_unpacked:
        config.quantization_config = quantization | {"dequantize": True}
    module, report = _model_class(spec, config).from_pretrained(
        **checkpoint.location,
        config=config if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not checkpoint.config.get("auto_map") else None,
        dtype=getattr(torch, spec.dtype),
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=spec.options.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    check_loading(spec, report)
    if bitsandbytes:  # transformers leaves the rest of a pre-quantised model in the precision that it was saved in
        for weight in module.parameters():
            if type(weight) is torch.nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16):
                weight.data = weight.data.to(getattr(torch, spec.dtype))
    if spec.frozen_from:
        _take_quantized_layers(module, spec.frozen_from.module)
    return module.eval()


def _model_class(spec: ModelSpec, config: Any) -> Any:
    """Returns a multimodal checkpoint's own class, as TRL does, unless training used its language model alone."""
    own = getattr(transformers, (config.architectures or [""])[0], None)
    has_text_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if own and config.get_text_config() is not config and not (spec.text_only and has_text_class):
        return own
    return AutoModelForCausalLM


def _matrices_in(dtype: torch.dtype, checkpoint: Checkpoint) -> AbstractContextManager[Any]:
    """Builds the empty model with its matrices in `dtype`. transformers loads each weight in the type that it finds.

    Everything else is built as for a model in the arithmetic's type, so no constant and no fp32 weight is rounded.
    """
    others = {"F32", *sizes.HALVES} - {kind for kind, half in sizes.HALVES.items() if half == dtype}
    finer = {name: shape for name, (kind, shape) in checkpoint.tensors.items() if kind in others and len(shape) > 1}
    kept = {frozenset(shape) for name, shape in finer.items() if not name.endswith("_scale_inv")}
    keeps_experts = any(".experts." in name and not name.endswith("_scale_inv") for name in finer)

    def narrow(layer: Any, name: str, weight: torch.nn.Parameter) -> None:
        if weight.is_meta and weight.dtype == torch.float32 and is_matrix(layer, name, weight):
            stays = frozenset(weight.shape) in kept or (weight.ndim == 3 and keeps_experts)
            weight.data = weight.data if stays else weight.data.to(dtype)

    return register_module_parameter_registration_hook(narrow)


def _take_quantized_layers(base: Any, target: Any) -> None:
    """Gives `base` the very layers that lie beneath the target's adapter."""
    for name, layer in linear_layers(target).items():
        if getattr(layer, "merged", False):
            raise InputError("The live adapter is merged into its quantised base. Call `unmerge_adapter()` first.")
        if type(frozen := innermost(layer)) not in (torch.nn.Linear, Conv1D):
            base.set_submodule(name.lstrip("."), frozen)


@contextmanager
def _no_progress_bars(spec: ModelSpec) -> Iterator[None]:
    """transformers' switch does not reach the bar of its GGUF reader."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with redirect_stderr(io.StringIO()) if isinstance(spec.source, GgufFile) else nullcontext():
            yield
    finally:
        if shown:
            logging.enable_progress_bar()
