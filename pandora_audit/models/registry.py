"""Turns whatever a user gives for a model into one that scores."""

import os
from collections.abc import Callable
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.models.folders import is_url
from pandora_audit.models.interface import Remote, Scoring
from pandora_audit.models.local.opening import open_local
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.served.address import Address
from pandora_audit.models.served.opening import as_text_model, open_served
from pandora_audit.models.workspace import Workspace

KINDS: tuple[Callable[..., Scoring | None], ...] = (open_served, open_local)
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
    raise InputError(f"A model is a folder, a hub name, a URL or a transformers model, not a {type(source).__name__}.")


def open_beside(target: Scoring, source: Any, workspace: Workspace, options: ModelOptions | None) -> Scoring:
    """Opens a base or a reference. A local one takes its options from a local target, and any other gets `options`."""
    is_named = isinstance(source, str | os.PathLike)
    if options and is_named and (is_url(source) or isinstance(target, Remote)):
        options = options.model_copy(update={"revision": options.base_revision})
        return open_model(source, workspace, options=options, compared_with=target)
    return open_model(source, workspace, compared_with=target)


def open_pair(
    target: Any,
    base: Any,
    workspace: Workspace,
    options: ModelOptions | None,
    tokenizer: Any = None,
    *,
    only_text: bool = False,
) -> tuple[Scoring, Scoring | None]:
    """Returns a target and its base: the one given, or else the one that the target names."""
    alone = open_model(target, workspace, options=options, tokenizer=tokenizer)
    source = alone.describe().default_base if base is None else base
    try:
        beneath = None if source is None else open_beside(alone, source, workspace, options)
    except InputError as error:
        if base is not None:
            raise
        raise InputError(f"{alone.name} names a base that cannot be opened. {error} Set `base` to a copy.") from None
    paired = open_model(alone, workspace, base=beneath)
    return as_text_model(paired, workspace) if only_text else paired, beneath


def check_url(url: str) -> None:
    """Raises if a URL could never be a target. Nothing is sent to it."""
    Address.parsed(url)
