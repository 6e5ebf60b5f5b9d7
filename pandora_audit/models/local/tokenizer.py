"""Finds and loads a local model's tokenizer."""

import os
from typing import Any

lazy from tokenizers import Tokenizer
lazy from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pandora_audit.errors import InputError
from pandora_audit.models.interface import NO_TOKENIZER
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.gguf_file import GgufFile
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest

_SPLITTING = ("normalizer", "pre_tokenizer")
_PROBE = "the patient was seen at noon"


def _locate(spec: ModelSpec) -> Any:
    """Returns the tokenizer given, or else the checkpoint that holds the model's own or its base's, or else None."""
    if spec.tokenizer is not None:
        return spec.tokenizer
    source: Checkpoint | Live | None = spec.source
    if isinstance(source, Live):
        origin = source.module.name_or_path
        source = Checkpoint.find(origin) if origin and (spec.base is None or os.path.isdir(origin)) else None
    return source if source and source.has_tokenizer else spec.base and _locate(spec.base)


def load_tokenizer(spec: ModelSpec) -> Any:
    found = _locate(spec)
    if found is None:
        raise InputError(f"{spec.name} has no tokenizer. Save the one used in training beside it, or set `base`.")
    if not isinstance(found, Checkpoint | str | os.PathLike):
        return found
    location = found.location if isinstance(found, Checkpoint) else {"pretrained_model_name_or_path": found}
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(**location, trust_remote_code=spec.options.trust_remote_code)
        restored = tokenizer.decode(tokenizer.encode(_PROBE), skip_special_tokens=True)
    except Exception as error:
        raise InputError(f"Cannot load the tokenizer of {spec.name}: {error}") from None
    # A tokenizer with a closed vocabulary may not know these words, but an empty one knows none at all.
    if restored.split() != _PROBE.split() and len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"The tokenizer of {spec.name} is empty. Save the one used in training beside the model.")
    tokenizer.chat_template = _own_template(spec, found) or tokenizer.chat_template
    if not tokenizer.chat_template and isinstance(found, Checkpoint):  # a multimodal model's processor may hold it
        tokenizer.chat_template = found.chat_template
    return tokenizer


def _own_template(spec: ModelSpec, found: Any) -> str | dict[str, str] | None:
    """Returns the chat template of a folder that borrows its base's vocabulary."""
    borrows = spec.tokenizer is None and isinstance(spec.source, Checkpoint) and found != spec.source
    return spec.source.chat_template if borrows and isinstance(spec.source, Checkpoint) else None


def load_variants(spec: ModelSpec, usual: Any) -> dict[str, Any]:
    """Returns the tokenizer exactly as tokenizer.json has it, since transformers rebuilds parts of some."""
    found = _locate(spec)
    if isinstance(found, GgufFile):
        return _of_the_base(spec, usual)
    if not isinstance(found, Checkpoint) or not usual.is_fast or not (found.folder / "tokenizer.json").exists():
        return {}
    saved = Tokenizer.from_file(str(found.folder / "tokenizer.json"))
    if all(repr(getattr(saved, step)) == repr(getattr(usual.backend_tokenizer, step)) for step in _SPLITTING):
        return {}
    fast: Any = PreTrainedTokenizerFast
    return {
        "tokenizer.json": fast(tokenizer_object=saved, chat_template=usual.chat_template, **usual.special_tokens_map)
    }


def _of_the_base(spec: ModelSpec, usual: Any) -> dict[str, Any]:
    """A GGUF file holds only a summary of the tokenizer that training used, which the base may still have."""
    if spec.base is None or not isinstance(found := _locate(spec.base), Checkpoint) or isinstance(found, GgufFile):
        return {}
    original = load_tokenizer(spec.base)
    original.chat_template = usual.chat_template
    return {"the base's tokenizer": original} if len(original) == len(usual) else {}


def tokenizer_digest(spec: ModelSpec, cache: Cache) -> str:
    """Returns a hash of the tokenizer. One that lies in a checkpoint need not be loaded for it."""
    try:
        if isinstance(found := _locate(spec), Checkpoint):
            template = _own_template(spec, found)
            return digest(found.digest(cache), template) if template else found.digest(cache)
        tokenizer = load_tokenizer(spec)
    except InputError:
        return NO_TOKENIZER
    backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return digest(backend, tokenizer.chat_template, tokenizer.special_tokens_map)
