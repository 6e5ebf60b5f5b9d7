"""Opens a URL. That asks the server what it serves, and sends it nothing else."""

import os
from dataclasses import replace
from typing import Any

lazy from transformers import AutoTokenizer

from pandora_audit.errors import InputError
from pandora_audit.models.folders import is_url
from pandora_audit.models.interface import Remote, Scoring
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.workspace import Workspace
lazy from pandora_audit.models.served.address import Address
lazy from pandora_audit.models.served.client import Client
lazy from pandora_audit.models.served.model import Endpoint, Served, ServedModel, TextModel
lazy from pandora_audit.models.served.server import find_model


def open_served(
    source: Any,
    workspace: Workspace,
    *,
    options: ModelOptions | None,
    tokenizer: Any,
    base: Scoring | None,
    compared_with: Scoring | None,
) -> Scoring | None:
    """Returns the workspace's one model for these arguments, or None if `source` is not served."""
    if is_url(source):
        endpoint = _endpoint(source, workspace, options or ModelOptions(), compared_with)
    elif isinstance(source, Remote) and isinstance(source, Served):
        if tokenizer is None and base in (None, source.endpoint.base):
            return source
        endpoint = source.endpoint
    else:
        return None
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = workspace.once(("tokenizer", tokenizer), lambda: _load_tokenizer(tokenizer, endpoint.options))
    endpoint = replace(endpoint, tokenizer=endpoint.tokenizer if tokenizer is None else tokenizer, base=base)
    key = "served", id(endpoint.server), id(endpoint.tokenizer), base
    return workspace.once(key, lambda: ServedModel(endpoint))


def as_text_model(model: Scoring, workspace: Workspace) -> Scoring:
    """Returns a served model as someone sees it who gets only text. Any other model stays as it is."""
    if isinstance(model, Remote) and isinstance(model, ServedModel):
        return workspace.once(("text", model), lambda: TextModel(model.endpoint))
    return model


def _endpoint(url: str, workspace: Workspace, options: ModelOptions, target: Scoring | None) -> Endpoint:
    address = Address.parsed(url)
    client = workspace.once(("client", address, options.model_dump_json()), lambda: Client(address, options))
    name, setting, bare, tokenizer = options.name, "name", False, None
    if target is not None:
        name, setting = options.base_name, "base_name"
        if isinstance(target, Served):
            tokenizer = target.endpoint.tokenizer
            if bare := target.endpoint.server.client.address == address:
                name = name or target.endpoint.server.parent
        else:
            tokenizer = target.tokenizer
    server = workspace.once(("server", client, name, bare), lambda: find_model(client, name, setting, bare=bare))
    return Endpoint(server, options, workspace.progress, tokenizer)


def _load_tokenizer(location: str | os.PathLike[str], options: ModelOptions) -> Any:
    try:
        return AutoTokenizer.from_pretrained(location, trust_remote_code=options.trust_remote_code)
    except Exception as error:
        raise InputError(f"Cannot load the tokenizer at {location}: {error}") from None
