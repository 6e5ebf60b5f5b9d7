"""A handle on a model that loads on first use."""

import gc
import os
import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pandora_audit.errors import InputError
from pandora_audit.models.checkpoint import Checkpoint
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.token_stats import StatsStore
from pandora_audit.records.recipe import Training
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest

if TYPE_CHECKING:
    from pandora_audit.models.network import Network

_loaded: "weakref.WeakSet[Model]" = weakref.WeakSet()


class Model:
    """A folder, a hub name, or a live transformers or peft model with its tokenizer."""

    def __init__(
        self, source: Any, tokenizer: Any = None, *, options: ModelOptions | None = None, base: "Model | None" = None
    ) -> None:
        if isinstance(source, tuple) and len(source) == 2:
            source, tokenizer = source
        self.is_live = not isinstance(source, str | os.PathLike)
        if self.is_live and not hasattr(source, "get_output_embeddings"):
            raise InputError(f"A model is a folder, a hub name or a transformers model, not a {type(source).__name__}.")
        self.source = source if self.is_live else os.fspath(source)
        self.name: str = f"a live {type(source).__name__}" if self.is_live else self.source
        self.options = options or ModelOptions()
        self.base = base
        self._tokenizer = tokenizer
        self._network: Network | None = None
        self._digest: str | None = None
        self._stamp: object = None
        self._stores: dict[object, StatsStore] = {}

    def __repr__(self) -> str:
        return f"<Model {self.name}>"

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        return None if self.is_live else Checkpoint.find(self.source, self.options.revision)

    @property
    def adapter_config(self) -> dict[str, Any]:
        """Empty for a full model."""
        if self.checkpoint:
            return self.checkpoint.config if self.checkpoint.is_adapter else {}
        configs = getattr(self.source, "peft_config", {})
        return next((config.to_dict() for config in configs.values()), {})

    @property
    def training(self) -> Training:
        return self.checkpoint.training if self.checkpoint else Training()

    @property
    def quantization(self) -> dict[str, Any] | None:
        """The bitsandbytes settings that the weights are held in."""
        if self.checkpoint:
            saved = self.checkpoint.config.get("quantization_config")
        else:
            saved = getattr(self.source.config, "quantization_config", None)
            saved = saved.to_dict() if saved is not None and not isinstance(saved, dict) else saved
        if saved:
            return dict(saved) if saved.get("quant_method") == "bitsandbytes" else None
        if self.options.quantization == "int8":
            return {"load_in_8bit": True}
        if self.options.quantization:
            return {"load_in_4bit": True, "bnb_4bit_quant_type": self.options.quantization}
        return None

    @property
    def dtype(self) -> str:
        return str(self.source.dtype).removeprefix("torch.") if self.is_live else self.options.dtype

    def digest(self, cache: Cache) -> str:
        """Names everything that decides this model's output."""
        if self._digest is None:
            if self.checkpoint:
                self._stamp = self.checkpoint.stamp()
                content = self.checkpoint.digest(cache)
            else:
                from pandora_audit.models.live import live_digest

                content, self._stamp = live_digest(self.source), live_digest(self.source, quick=True)
            beneath = self.base.digest(cache) if self.base and self.checkpoint and self.checkpoint.is_adapter else None
            self._digest = digest(content, beneath, self.dtype, self.quantization)
        return self._digest

    def check_unchanged(self) -> None:
        """Otherwise one model's scores would be kept under another's digest."""
        if self._stamp is None or (self.is_live and self.quantization):  # bitsandbytes repacks weights as it runs
            return
        from pandora_audit.models.live import live_digest

        if self._stamp != (self.checkpoint.stamp() if self.checkpoint else live_digest(self.source, quick=True)):
            raise InputError(f"{self.name} changed during the audit. Start a new one once training has finished.")

    def tokenizer_digest(self, cache: Cache) -> str:
        if self._tokenizer is None and not self.is_live:
            own = self.checkpoint and self.checkpoint.has_tokenizer
            return self.digest(cache) if own or not self.base else self.base.tokenizer_digest(cache)
        try:
            tokenizer = self.tokenizer
        except InputError:
            return "none"
        backend = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        return digest(backend, tokenizer.chat_template, tokenizer.special_tokens_map)

    @cached_property
    def tokenizer(self) -> Any:
        from pandora_audit.models.tokenizer import find_tokenizer

        return find_tokenizer(self, self._tokenizer)

    def stats(self, cache: Cache) -> StatsStore:
        if cache.folder not in self._stores:
            self._stores[cache.folder] = StatsStore(cache, self.digest(cache))
        return self._stores[cache.folder]

    @property
    def network(self) -> "Network":
        """Do not keep this while using another model: it is let go when memory is short."""
        if self._network is None:
            from pandora_audit.models import loading, placement
            from pandora_audit.models.network import Network

            if not self.is_live and not placement.has_room(self):
                for other in list(_loaded):
                    other.release()
            network = Network(self.source if self.is_live else loading.load(self), self.name)
            for model in filter(None, (self, self.base)):
                if not model.is_live:
                    model.check_unchanged()
            self._network = network
            _loaded.add(self)
        return self._network

    @property
    def module(self) -> Any:
        """The transformers model."""
        return self.network.module

    def release(self) -> None:
        if self._network is not None:
            from pandora_audit.models.placement import return_memory

            self._network = None
            _loaded.discard(self)
            gc.collect()
            return_memory()

    def replace(self, **changes: Any) -> "Model":
        current = {"tokenizer": self._tokenizer, "options": self.options, "base": self.base}
        return (
            self
            if all(current[key] == value for key, value in changes.items())
            else Model(self.source, **current | changes)
        )


def base_of(target: Model, base: Any) -> Model | None:
    """The base as given, or else as the adapter names it, in the target's precision."""
    if base is None:
        base = target.base or target.adapter_config.get("base_model_name_or_path") or None
    if base is None:
        if target.adapter_config and not target.is_live:
            raise InputError(f"The adapter {target.name} does not name its base. Set `base`.")
        return None
    revision = target.options.base_revision or target.adapter_config.get("revision")
    model = (
        base
        if isinstance(base, Model)
        else Model(base, options=target.options.model_copy(update={"revision": revision}))
    )
    if model.is_live:
        from pandora_audit.models.live import refuse_shared

        refuse_shared(target, model)
        return model
    if model.adapter_config:
        model = model.replace(base=base_of(model, None))
    bits = target.quantization
    quantization = bits and ("int8" if bits.get("load_in_8bit") else bits["bnb_4bit_quant_type"])
    precision = {"dtype": target.dtype, "quantization": quantization or model.options.quantization}
    return model.replace(options=model.options.model_copy(update=precision))


def pair(target: Any, base: Any, options: ModelOptions | None, tokenizer: Any = None) -> tuple[Model, Model | None]:
    """Handles on a target and its base, from whatever a user may give for them."""
    model = target if isinstance(target, Model) else Model(target)
    model = model.replace(options=options or model.options, **({} if tokenizer is None else {"tokenizer": tokenizer}))
    beneath = base_of(model, base)
    return model.replace(base=beneath), beneath
