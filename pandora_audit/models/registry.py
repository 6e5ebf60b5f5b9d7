"""Turns whatever a user gives for a model into one that scores."""

from collections.abc import Callable
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Scoring
from pandora_audit.models.local.opening import open_local
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.workspace import Workspace

KINDS: tuple[Callable[..., Scoring | None], ...] = (open_local,)
"""Each takes the arguments of `open_model`, and returns None for a source that is not of its kind."""


def open_model(
    source: Any,
    workspace: Workspace,
    *,
    options: ModelOptions | None = None,
    tokenizer: Any = None,
    base: Scoring | None = None,
    compared_with: Scoring | None = None,
) -> Scoring:
    """Returns a model that has not loaded yet. A base or a reference is `compared_with` its target, and runs alike."""
    for kind in KINDS:
        if model := kind(
            source, workspace, options=options, tokenizer=tokenizer, base=base, compared_with=compared_with
        ):
            return model
    if isinstance(source, Scoring):
        return source
    raise InputError(f"A model is a folder, a hub name or a transformers model, not a {type(source).__name__}.")


def open_pair(
    target: Any, base: Any, workspace: Workspace, options: ModelOptions | None, tokenizer: Any = None
) -> tuple[Scoring, Scoring | None]:
    """Returns a target and its base: the one given, or else the one that the target names."""
    alone = open_model(target, workspace, options=options, tokenizer=tokenizer)
    source = alone.describe().default_base if base is None else base
    try:
        beneath = None if source is None else open_model(source, workspace, compared_with=alone)
    except InputError as error:
        if base is not None:
            raise
        raise InputError(f"{alone.name} names a base that cannot be opened. {error} Set `base` to a copy.") from None
    return open_model(alone, workspace, base=beneath), beneath
