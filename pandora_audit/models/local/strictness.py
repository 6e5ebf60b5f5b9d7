"""transformers and peft only log a weight that did not load, and such a model hides its leaks. We refuse it."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from safetensors import safe_open

from pandora_audit.errors import InputError
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.records.recipe import RECIPE_FILE

_HARMLESS = re.compile(r"(attn|attention)\.(masked_)?bias$|inv_freq$|vision|visual|audio|(^|\.)mtp\.")


def check_loading(spec: ModelSpec, report: dict[str, Any]) -> None:
    """Weights of another head (a value head, a vision tower) do no harm. Adapter weights left in a full model do."""
    missing, unexpected = report["missing_keys"], report["unexpected_keys"]
    stray = [key for key in unexpected if missing or re.search(r"lora_|\.(h|layers)\.\d", key)]
    refuse_mismatch(spec, missing, [key for key in stray if not _HARMLESS.search(key)])


def refuse_stale_recipe(checkpoint: Checkpoint) -> None:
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


def refuse_mismatch(spec: ModelSpec, missing: Iterable[str], unexpected: Iterable[str]) -> None:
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
