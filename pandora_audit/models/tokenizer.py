"""Finding a model's tokenizer, and what the configuration says about the tokens that the model can take."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from pandora_audit.errors import InputError
from pandora_audit.models.checkpoint import Checkpoint
from pandora_audit.stats.estimate import Ints

if TYPE_CHECKING:
    from pandora_audit.models.model import Model

_PROBE = "the patient was seen at noon"


def find_tokenizer(model: "Model", given: Any) -> Any:
    """The one given, or else the model's own, or else its base's."""
    if given is not None and not isinstance(given, str | os.PathLike):
        return given
    if given is not None:
        return _load(os.fspath(given), model)
    if model.checkpoint and model.checkpoint.has_tokenizer:
        return _load(str(model.checkpoint.folder), model)
    origin = model.source.name_or_path if model.is_live else None
    if origin and (model.base is None or os.path.isdir(origin)):
        checkpoint = Checkpoint.find(origin)
        if checkpoint.has_tokenizer:
            return _load(str(checkpoint.folder), model)
    if model.base is None:
        raise InputError(f"{model.name} has no tokenizer. Save the one used in training beside it, or set `base`.")
    return model.base.tokenizer


def _load(location: str, model: "Model") -> Any:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=model.options.trust_remote_code)
        restored = tokenizer.decode(tokenizer.encode(_PROBE), skip_special_tokens=True)
    except Exception as error:
        raise InputError(f"Cannot load the tokenizer of {model.name}: {error}") from None
    # A tokenizer with a closed vocabulary may not know these words, but an empty one knows none at all.
    if restored.split() != _PROBE.split() and len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(f"The tokenizer of {model.name} is empty. Save the one used in training beside the model.")
    return tokenizer


def config_of(model: "Model") -> Any:
    if model.checkpoint is None:
        return model.source.config.get_text_config()
    if model.checkpoint.is_adapter and model.base:
        return config_of(model.base)
    try:
        config = AutoConfig.from_pretrained(model.checkpoint.folder, trust_remote_code=model.options.trust_remote_code)
    except Exception as error:
        raise InputError(f"Cannot read the configuration of {model.name}: {error}") from None
    return config.get_text_config()


def context_length(model: "Model") -> int | None:
    length = getattr(config_of(model), "max_position_embeddings", None)
    return length and int(length) - int(model.adapter_config.get("num_virtual_tokens") or 0)


def foreign_ids(target: "Model", other: "Model") -> Ints:
    """The target's tokens that `other` lacks, such as chat markers added for fine-tuning."""
    ours = target.tokenizer
    beyond = np.arange(config_of(other).vocab_size, len(ours))
    try:
        theirs = other.tokenizer
    except InputError:
        theirs = ours
    if theirs is ours:
        return beyond
    vocabulary, known = ours.get_vocab(), theirs.get_vocab()
    changed = [token for piece, token in vocabulary.items() if known.get(piece) != token]
    if len(vocabulary) - len(changed) < 0.9 * len(known):
        raise InputError(
            f"{target.name} and {other.name} have different tokenizers, so their losses cannot be compared token by "
            "token. Give the model that the target was fine-tuned from."
        )
    return np.union1d(beyond, np.array(changed, np.int64))
