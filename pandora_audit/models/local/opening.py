"""Opens a folder, a hub name or a live model, without loading any weights."""

import os
from dataclasses import replace
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Scoring
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.model import Model
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.workspace import Workspace


def open_local(
    source: Any,
    workspace: Workspace,
    *,
    options: ModelOptions | None,
    tokenizer: Any,
    base: Scoring | None,
    compared_with: Scoring | None,
) -> Model | None:
    """Returns the workspace's one `Model` for these arguments, or None if `source` is no local model."""
    if not (
        isinstance(source, Model | ModelSpec | str | os.PathLike | tuple) or hasattr(source, "get_output_embeddings")
    ):
        return None
    target = compared_with.spec if isinstance(compared_with, Model) else None
    model = source if isinstance(source, Model) else Model(source, options=_base_options(target) if target else options)
    spec = replace(model.spec, options=options or model.spec.options)
    spec = spec if tokenizer is None else replace(spec, tokenizer=tokenizer)
    spec = _like(spec, target) if target else spec
    spec = replace(spec, base=base.spec) if isinstance(base, Model) else spec
    opened: Model = workspace.once(spec, lambda: model if spec == model.spec else Model(spec))
    if isinstance(base, Model) and spec.beneath:
        opened.beneath = base
    return opened


def _base_options(target: ModelSpec) -> ModelOptions:
    revision = target.options.base_revision or target.source.adapter_config.get("revision")
    return target.options.model_copy(update={"revision": revision})


def _like(spec: ModelSpec, target: ModelSpec) -> ModelSpec:
    """Returns the spec of a base or a reference, in the precision of its target."""
    if isinstance(spec.source, Live):
        spec.source.refuse_as_base_of(target.source)
        return spec
    precision = {"dtype": target.dtype, "quantization": target.options.quantization or spec.options.quantization}
    quantized_as = target.source if target.source.quantization else target.quantized_as
    spec = replace(spec, options=spec.options.model_copy(update=precision), quantized_as=quantized_as)
    if spec.source.is_multimodal and not target.source.is_multimodal:
        spec = replace(spec, text_only=True)
    if spec.source.adapter_config and not spec.base:
        if not (named := spec.source.adapter_config.get("base_model_name_or_path")):
            raise InputError(f"The adapter {spec.name} does not name its base. Merge it into that base first.")
        spec = replace(spec, base=_like(Model(named, options=_base_options(spec)).spec, spec))
    return spec
