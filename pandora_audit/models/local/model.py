"""A local model behind every protocol of the interface. torch is imported only by the methods that run it."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor

from pandora_audit.errors import InputError, NotMeasurableError, printable
from pandora_audit.models.decoding import Decoding
from pandora_audit.models.interface import (
    FULL_WEIGHTS,
    Description,
    Fit,
    GradientSink,
    Job,
    Lesson,
    Memory,
    Scored,
    Scoring,
    Size,
    Span,
)
from pandora_audit.models.local import tokenizer as tokenizers
from pandora_audit.models.local.checkpoint import Checkpoint
from pandora_audit.models.local.gguf_file import GgufFile
from pandora_audit.models.local.lineage import verify_base
from pandora_audit.models.local.live import Live
from pandora_audit.models.local.spec import ModelSpec
from pandora_audit.models.options import ModelOptions
from pandora_audit.stats.estimate import Floats, Ints
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
lazy from pandora_audit.models.local import (
    generation,
    gradients,
    memory,
    placement,
    precision,
    scoring,
    sizes,
    student,
    student_files,
    update_gradients,
)
lazy from pandora_audit.models.local import updates as differences
lazy from pandora_audit.models.local.loaded import Loaded
lazy from pandora_audit.models.local.network import Network
lazy from pandora_audit.models.update import Changes, GradientBatch, Update


class Model(Scoring):
    """A folder, a hub name, or a live transformers or peft model with its tokenizer. It loads on first use."""

    def __init__(self, source: Any, tokenizer: Any = None, *, options: ModelOptions | None = None) -> None:
        options = options or ModelOptions()
        if isinstance(source, tuple) and len(source) == 2:
            source, tokenizer = source
        if isinstance(source, str | os.PathLike):
            saved = GgufFile.found_at(os.fspath(source)) or Checkpoint.find(os.fspath(source), options.revision)
            source = ModelSpec(saved, options, tokenizer)
        elif hasattr(source, "get_output_embeddings"):
            source = ModelSpec(Live(source), options, tokenizer)
        if not isinstance(source, ModelSpec):
            raise InputError(f"A model is a folder, a hub name or a transformers model, not a {type(source).__name__}.")
        self.spec, self.name = source, printable(source.name)
        self.beneath: Model | None = None
        """The base of a saved adapter, whose loaded weights it starts from."""
        self._loaded: Loaded | None = None
        self._identity: tuple[str, object] | None = None  # the fingerprint, and the stamp that was taken with it

    def __repr__(self) -> str:
        return f"<Model {self.name}>"

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizers.load_tokenizer(self.spec)

    @cached_property
    def tokenizer_variants(self) -> dict[str, Any]:
        return tokenizers.load_variants(self.spec, self.tokenizer)

    @property
    def module(self) -> Any:
        """The transformers model."""
        return self.network.module

    @property
    def network(self) -> Network:
        """The loaded model. Do not keep it while using another: it is let go when memory is short."""
        return self._in_memory().network

    def _in_memory(self) -> Loaded:
        if self._loaded is None or self._loaded.is_let_go:
            if self.spec.beneath and self.beneath is None:
                self.beneath = Model(self.spec.beneath)
            self._loaded = Loaded.of(self.spec, self.beneath._in_memory if self.beneath else None)
            self.check_unchanged()
        return self._loaded

    def notices(self) -> list[str]:
        held = self._loaded and self._loaded.placement
        return [held.notice] if held and held.notice else []

    def fingerprint(self, cache: Cache) -> str:
        if self._identity is None:
            stamp, spec = self._stamp(), self.spec
            contents = [each.source.digest(cache) for each in (spec, spec.beneath) if each]
            contents += [spec.frozen_from.digest(cache)] if spec.frozen_from else []
            self._identity = digest(contents, spec.dtype, spec.quantization, _reduced_matmuls()), stamp
        return self._identity[0]

    def _stamp(self) -> object:
        return [each.source.stamp() for each in (self.spec, self.spec.beneath) if each], _reduced_matmuls()

    def check_unchanged(self) -> None:
        if self._identity and self._identity[1] != self._stamp():
            raise InputError(f"{self.name} changed during the audit. Start a new one once training has finished.")

    def tokenizer_fingerprint(self, cache: Cache) -> str:
        return tokenizers.tokenizer_digest(self.spec, cache)

    def verify_base(self, cache: Cache) -> bool:
        return verify_base(self.spec, cache)

    def describe(self) -> Description:
        spec, adapter = self.spec, self.spec.source.adapter_config
        kind = str(getattr(adapter.get("peft_type"), "value", adapter.get("peft_type")))
        rank = adapter.get("r") if kind == "LORA" else None
        return Description(
            method=f"LoRA, rank {rank}" if rank else f"{kind} adapter" if adapter else FULL_WEIGHTS,
            lora_rank=rank,
            epoch=spec.source.epoch,
            dtype=spec.dtype,
            quantization=spec.quantization,
            quantization_scheme=spec.quantization_scheme,
            rounds=self._rounds(),
            training=spec.source.training,
            distilled=spec.source.distilled,
            training_loss=spec.source.training_loss,
            folder_name=PurePath(self.name).name or self.name if isinstance(spec.source, Checkpoint) else None,
            default_base=spec.base or adapter.get("base_model_name_or_path") or None,
        )

    def _rounds(self) -> bool:
        spec = self.spec
        coarse = spec.quantization_scheme and not ((spec.quantization or {}).get("load_in_4bit") or spec.is_unpacked)
        half = spec.dtype != "float32" or (spec.beneath or spec).source.mixed_precision
        return bool(coarse) or half or self._has_reduced_matmuls()

    def _has_reduced_matmuls(self) -> bool:
        return any(self.size().device.startswith(device) for device in _reduced_matmuls())

    def size(self) -> Size:
        return self._size

    @cached_property
    def _size(self) -> Size:
        return memory.size_of(self.spec)

    def forecast_memory(self, job: Job) -> Memory | None:
        return memory.forecast(self.spec, job)

    def score(self, sequences: Sequence[Ints]) -> Scored:
        with self.network.running() as network:
            yield from scoring.score(network, sequences)

    def score_exactly(self, sequences: Sequence[Ints], target: Scoring) -> Scored:
        if self._has_reduced_matmuls():
            raise NotMeasurableError(
                "This process has TF32 or bf16 matrix products turned on, as training scripts often do. Call "
                '`torch.set_float32_matmul_precision("highest")` before the audit.'
            )
        # Loading a full fine-tune in half precision may itself round the update away, so both are read again.
        pair = [target.spec, target.spec.base] if isinstance(target, Model) else [None]
        saved = all(each and isinstance(each.source, Checkpoint) and not each.beneath for each in pair)
        exact = replace(self.spec, options=self.spec.options.model_copy(update={"dtype": "float32"}))
        reread = saved and not exact.quantization and self.spec.dtype not in ("float32", self.spec.source.stored_dtype)
        if self._in_memory().placement:  # held weights take no more room when the arithmetic is wider
            reread, exact = True, replace(exact, base=exact.base and replace(exact.base, options=exact.options))
        elif reread and not placement.has_room(placement.devices_for(exact), sizes.weight_bytes(exact, held=False)):
            raise NotMeasurableError(f"{self.name} is rounded as it loads, and an fp32 copy does not fit in memory.")
        model = Model(exact) if reread else self
        with model.network.running() as network, precision.widened(network.module):
            yield from scoring.score(network, sequences)

    def suffix_probabilities(
        self, decoding: Decoding, sequences: Sequence[Ints], starts: Sequence[int]
    ) -> Iterator[tuple[int, float]]:
        with self.network.running() as network:
            yield from generation.suffix_probabilities(network, decoding, sequences, starts)

    def generate(
        self, decoding: Decoding, prefixes: Sequence[Ints], lengths: Sequence[int], count: int, rng: np.random.Generator
    ) -> Iterator[tuple[int, Ints]]:
        with self.network.running() as network:
            yield from generation.generate(network, decoding, prefixes, lengths, count, rng)

    @contextmanager
    def logits_oracle(self) -> Iterator[Callable[[Ints], Tensor]]:
        with self.network.running() as network:
            yield lambda ids: network.head.logits(network.hidden(torch.tensor(ids[None]))[0])

    def find_updates(self, base: Scoring, *, rank: int) -> Changes:
        if not isinstance(base, Model):
            raise NotMeasurableError(f"The weights of {base.name} are not at hand, so the update cannot be read.")
        return differences.find_updates(lambda: self.network, lambda: base.network, rank=rank)

    def update_gradients(
        self, updates: Sequence[Update], spans: Sequence[Span], *, strength: float
    ) -> Generator[GradientBatch]:
        return update_gradients.update_gradients(self.network, updates, spans, strength=strength)

    def input_gradients(self, spans: Sequence[Span]) -> Iterator[tuple[int, Tensor]]:
        with self.network.running(gradients=True) as network:
            yield from gradients.input_gradients(network, spans)

    def weight_sizes(self) -> list[int]:
        return [weight.numel() for weight in self.network.weights]

    def weight_gradients(self, spans: Sequence[Span], sink: GradientSink) -> Iterator[Tensor]:
        with self.network.running(gradients=True) as network:
            yield from (gradients.weight_gradients(network, span, sink) for span in spans)

    def score_perturbed(self, sequences: Sequence[Ints], *, noise: float, seed: int) -> Scored:
        with self.network.perturbed(noise, seed=seed):
            yield from self.score(sequences)

    def imitate(self, lessons: Sequence[Lesson], sequences: Sequence[Ints], fit: Fit) -> list[Floats]:
        with self.network.running(gradients=True, rough=True) as network:
            return student.imitate(network, lessons, sequences, fit)

    def save_student(self, lessons: Sequence[Lesson], fit: Fit, folder: Path) -> None:
        name = os.path.abspath(self.spec.name) if os.path.exists(self.spec.name) else self.spec.name
        with self.network.running(gradients=True) as network:
            student_files.save_adapter(network, student.fitted(network, lessons, fit), folder, name)


def _reduced_matmuls() -> list[str]:
    """Returns the kinds of device on which this process has traded the precision of fp32 products for speed."""
    reduced = {"cuda"} if os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1" else set()
    if torch := sys.modules.get("torch"):  # until it is imported, nobody can have changed its defaults
        backends = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
        reduced |= {device for device, each in backends.items() if each.matmul.fp32_precision not in ("none", "ieee")}
    return sorted(reduced)
