"""Strict loading. transformers and peft only log a weight that did not load, and such a model hides its leaks."""

import copy
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging
lazy from peft import PeftModel

from pandora_audit.errors import AuditError, InputError
from pandora_audit.models.local import placement
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.layers import innermost, linear_layers
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.network import agree, probe_ids
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.records.recipe import RECIPE_FILE

_OLD_BUFFERS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$")


def load(spec: ModelSpec) -> Any:
    """Returns a fresh module that nothing else holds."""
    source = spec.source
    if isinstance(source, Live):
        return copy.deepcopy(source.module)
    try:
        with torch.random.fork_rng(devices=[]), _no_progress_bars():
            torch.default_generator.manual_seed(0)
            _refuse_stale_recipe(source)
            return _adapted(spec, source) if source.is_adapter else _full(spec, source)
    except AuditError, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:  # no record is in play yet, so the library's own words are safe to show
        raise InputError(f"Cannot load {spec.name}: {type(error).__name__}: {str(error)[:600]}") from None


def _full(spec: ModelSpec, checkpoint: Checkpoint) -> Any:
    options: dict[str, Any] = {}
    quantization = spec.quantization or {}
    if bitsandbytes := quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        if find_spec("bitsandbytes") is None:
            raise InputError(f"{spec.name} is quantised, which needs bitsandbytes: install the `qlora` extra.")
        if not checkpoint.quantization:
            options["quantization_config"] = BitsAndBytesConfig.from_dict(dict(quantization))
    module, report = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder,
        dtype=getattr(torch, spec.dtype),
        device_map=placement.device_map(spec),
        use_safetensors=True,
        trust_remote_code=spec.options.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    # Weights of another head (a value head, a vision tower) do no harm; adapter weights left in a full model do.
    stray = [
        key for key in report["unexpected_keys"] if report["missing_keys"] or re.search(r"lora_|\.(h|layers)\.\d", key)
    ]
    multimodal = "vision_config" in checkpoint.config
    _refuse_mismatch(
        spec, report["missing_keys"], [] if multimodal else [k for k in stray if not _OLD_BUFFERS.search(k)]
    )
    if bitsandbytes:  # transformers leaves the rest of a pre-quantised model in the precision that it was saved in
        for weight in module.parameters():
            if type(weight) is torch.nn.Parameter and weight.dtype in (torch.bfloat16, torch.float16):
                weight.data = weight.data.to(getattr(torch, spec.dtype))
    if spec.frozen_from:
        _take_quantized_layers(module, spec.frozen_from.module)
    return module.eval()


def _take_quantized_layers(base: Any, target: Any) -> None:
    """Gives `base` the very layers that lie beneath the target's adapter."""
    for name, layer in linear_layers(target).items():
        if getattr(layer, "merged", False):
            raise InputError("The live adapter is merged into its quantised base. Call `unmerge_adapter()` first.")
        if type(frozen := innermost(layer)) not in (torch.nn.Linear, Conv1D):
            base.set_submodule(name.lstrip("."), frozen)


def _adapted(spec: ModelSpec, checkpoint: Checkpoint, *, merge: bool = True) -> Any:
    assert spec.base
    if spec.base.source.adapter_config:
        raise InputError(f"The base of the adapter {spec.name} is itself an adapter. Merge that one first.")
    base = load(spec.base)
    _resize_embeddings(base, spec)
    folder = str(checkpoint.folder)
    module = PeftModel.from_pretrained(base, folder)
    report = module.load_adapter(folder, "default")  # `from_pretrained` does not say which keys it left out
    # With resized embeddings, peft saves a second copy of each module in `modules_to_save`.
    stray = [key for key in report.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", key)]
    _refuse_mismatch(spec, report.missing_keys, stray)
    module.eval()
    if not merge or not _mergeable(module, spec):
        return module
    with torch.no_grad():
        ids = probe_ids(module)
        before = module(input_ids=ids).logits
        try:
            merged = module.merge_and_unload()
            if agree(merged(input_ids=ids).logits, before):
                return merged
        except NotImplementedError, ValueError:
            pass
    merged = module = base = None
    return _adapted(spec, checkpoint, merge=False)


def _mergeable(module: Any, spec: ModelSpec) -> bool:
    """Merging is only for speed. It would round the update away in low precision, and corrupt shared weights."""
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    assert spec.base
    return (
        spec.base.dtype == "float32"
        and not getattr(module, "is_quantized", False)
        and not module.active_peft_config.is_prompt_learning
        and not spec.source.adapter_config.get("layer_replication")
        and all(type(end) in (torch.nn.Embedding, torch.nn.Linear) for end in ends)
    )


def _resize_embeddings(base: Any, spec: ModelSpec) -> None:
    """Training may have added tokens, and then the saved tensors have more rows than the base."""
    ends = (base.get_input_embeddings(), base.get_output_embeddings())
    names = [name for name, layer in base.named_modules() if any(layer is end for end in ends)]
    sizes = [
        shape[1] if "lora_embedding_A" in key else shape[0]
        for key, shape in placement.saved_shapes(spec).items()
        for name in names
        if re.search(
            rf"\.{re.escape(name)}\.((.*base_layer\.|modules_to_save\.|lora_B\.)?weight|lora_embedding_A)$", key
        )
    ]
    if sizes and max(sizes) != ends[0].weight.shape[0]:
        base.resize_token_embeddings(max(sizes), mean_resizing=False)


def _refuse_stale_recipe(checkpoint: Checkpoint) -> None:
    """A later run may save its weights over an earlier one's and leave the recipe. A merged adapter cannot be told."""
    if (mark := checkpoint.training.mark) is None:
        return
    starts = []
    for path in checkpoint.weights:
        with safe_open(path, "pt") as file:
            matrices = [file.get_slice(key) for key in file.keys()]  # noqa: SIM118
            starts += [each[0, : len(mark.values)] for each in matrices if each.get_shape() == mark.shape]
    starts = [start for start in starts if start.is_floating_point()]
    if starts and not any(torch.equal(start, torch.tensor(mark.values).to(start)) for start in starts):
        raise InputError(
            f"{RECIPE_FILE} in {checkpoint.name} comes from another training run than its weights, so the audit would "
            "score the wrong tokens. Delete that file, or train again with `watch_training`."
        )


def _refuse_mismatch(spec: ModelSpec, missing: Iterable[str], unexpected: Iterable[str]) -> None:
    found = [
        f"{len(keys)} {kind}, such as {keys[0]}"
        for kind, keys in [("are missing", sorted(missing)), ("belong nowhere", sorted(unexpected))]
        if keys
    ]
    if found:
        raise InputError(
            f"The weights of {spec.name} do not fit the model: {'; '.join(found)}. Loaded like that it would not be "
            "what was trained, and would hide its leaks. Save it again from the unwrapped model, and check `base`."
        )


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
