"""A loaded model, split into body and head so that no logits tensor need exist for a whole batch.

Nothing here knows an architecture. The body's output is caught on its way into the head, and each shortcut is checked
against the model's own forward pass before it is used.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.models.kernels import accelerated, matrix_product
from pandora_audit.models.local.layers import linear_layers, matrix_layers
from pandora_audit.models.local.precision import exact_4bit

TILE_TOKENS = 1024
_CPU_TILE_WORDS = 1024  # a tile of logits then stays in the processor's cache
_GPU_TILE_WORDS = 16_384
_REPLAY_LOGITS = 1 << 24
_PAST = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"  # renamed within 5.x


def probe_ids(module: Any) -> Tensor:
    embeddings = next(module.get_input_embeddings().parameters())
    size = int(module.config.get_text_config().vocab_size)
    device = "cpu" if embeddings.is_meta else embeddings.device  # an offloaded layer moves its input itself
    return (torch.arange(3, 15, device=device)[None] * 37) % size


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether the two are equal up to rounding."""
    tolerance = 2e-4 if theirs.dtype == torch.float32 else 4e-2
    ours, theirs = ours.float().nan_to_num(neginf=0), theirs.float().nan_to_num(neginf=0)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


class Network:
    def __init__(self, module: Any, name: str, *, fast_kernels: bool = True) -> None:
        self.module, self.name, self._fast_kernels = module, name, fast_kernels
        self.product = matrix_product(fast=fast_kernels)
        self.head = module.get_output_embeddings()
        if self.head is None or getattr(module.config, "is_encoder_decoder", False):
            raise InputError(f"{name} is not a causal language model, and only those can be audited.")
        self._probe = probe_ids(module)
        self.device = self._probe.device
        # Both paths get one batch and the same kernels: some models, such as Pythia, magnify any change in rounding.
        two_endings = torch.cat([self._probe, torch.cat([self._probe[:, :6], self._probe[:, 6:].flip(1)], 1)])
        with self.running():
            expected = module(input_ids=two_endings, use_cache=False).logits[0, -self._probe.shape[1] :]
        if expected.isnan().any():
            raise InputError(f"{name} gives NaN. Its training diverged, or `model.dtype` is too narrow for it.")
        self.vocabulary = int(expected.shape[-1])
        with self.running():
            self._hidden, other = self.hidden(two_endings)
            if not agree(other[:6], self._hidden[:6]):
                raise InputError(f"{name} is not a causal language model: its output depends on later tokens.")
            # A soft cap is invisible on small logits, hence the magnified copy.
            states = torch.cat([self._hidden, self._hidden * 1000])
            replayed = self._replay(states).chunk(2)
            if not agree(replayed[0], expected):
                raise InputError(f"{name} does not compute its logits through its output layer, so we cannot score it.")
            self.plain_head = type(self.head) is torch.nn.Linear and all(
                map(agree, self.head(states).chunk(2), replayed, strict=True)
            )

    @contextmanager
    def running(self, *, gradients: bool = False) -> Iterator[Network]:
        """Makes the model ready for the methods below, and leaves a live model as it was found."""
        kernels = accelerated(self.module, frozen=True) if self._fast_kernels else nullcontext()
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with self._evaluating(), exact_4bit(self.module), kernels, no_autocast, torch.set_grad_enabled(gradients):
            yield self

    @property
    def weights(self) -> list[torch.nn.Parameter]:
        """The weights that can have a gradient, which quantised ones cannot."""
        weights = [
            each for each in self.module.parameters() if type(each) is torch.nn.Parameter and each.is_floating_point()
        ]
        if any(weight.is_meta for weight in weights):
            raise NotMeasurableError(
                f"{self.name} is partly offloaded, so not all its weights can be reached. Use a larger device."
            )
        return weights

    @cached_property
    def layers(self) -> dict[str, Any]:
        """The linear layers and `FusedExperts` by name. A router that returns its choices as well is left out."""
        found = matrix_layers(self.module).items()
        return {name: layer for name, layer in found if self._output_shapes.get(name, ()) is not None}

    def keeps_records_apart(self, name: str) -> bool:
        """Returns whether a layer sees a batch record by record. An expert sees the tokens all mixed."""
        return (self._output_shapes.get(name) or ())[:-2] == (2,)

    @cached_property
    def _output_shapes(self) -> dict[str, tuple[int, ...] | None]:
        """The shape that each linear layer gives on a batch of two, or None if it gives no single tensor."""
        shapes = {}

        def note(name: str, layer: Any, inputs: Any, output: Any) -> None:
            shapes[name] = tuple(output.shape) if isinstance(output, Tensor) else None

        with self._evaluating(), exact_4bit(self.module), torch.no_grad(), ExitStack() as stack:
            for name, layer in linear_layers(self.module).items():
                stack.enter_context(layer.register_forward_hook(partial(note, name)))
            self.hidden(self._probe.repeat(2, 1))
        return shapes

    @property
    def is_activated_lora(self) -> bool:
        """Whether its adapter switches on by what it finds in the input, as aLoRA does."""
        return bool(getattr(getattr(self.module, "active_peft_config", None), "alora_invocation_tokens", None))

    @cached_property
    def length_switch(self) -> int | None:
        """The length past which the model encodes every position differently, as Phi-3 does."""
        config = self.module.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") != "longrope":
            return None
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)

    @contextmanager
    def perturbed(self, noise: float, *, seed: int) -> Iterator[None]:
        """Adds Gaussian noise to every weight. The true ones are set aside, as subtracting would not restore them."""
        generator = torch.Generator().manual_seed(seed)
        originals = []
        try:
            for weight in self.weights:
                originals.append((weight, weight.data.cpu()))
                weight.data = torch.randn(weight.shape, generator=generator).mul_(noise).to(weight).add_(weight.data)
            yield
        finally:
            for weight, data in originals:
                weight.data = data.to(weight.device)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [layer for layer in self.module.modules() if layer.training]
        trainable = [weight for weight in self.module.parameters() if weight.requires_grad]
        self.module.eval().requires_grad_(False)
        try:
            yield
        finally:
            for layer in training:
                layer.training = True
            for weight in trainable:
                weight.requires_grad_(True)

    def hidden(self, ids: Tensor) -> Tensor:
        """Returns (batch, length, width) hidden states. Padding on the right needs no mask, as nothing looks ahead."""
        return self._body(ids, use_cache=False)[0]

    def resume(self, ids: Tensor, past: Any = None) -> tuple[Tensor, Any]:
        """Returns the hidden states and the key-value cache, going on from the cache `past`, which is used up."""
        return self._body(ids, use_cache=True, **{_PAST: past})

    @staticmethod
    def branch(past: Any, copies: int) -> Any:
        past = copy.deepcopy(past)
        past.batch_repeat_interleave(copies)
        return past

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns (tokens, vocabulary) logits in fp32, from (tokens, width) hidden states."""
        return (self.head(hidden) if self.plain_head else self._replay(hidden)).float()

    @property
    def tiled(self) -> bool:
        return self.plain_head and not self.head.weight.is_meta

    @property
    def chunk_tokens(self) -> int:
        """How many positions to give `logit_tiles` at a time."""
        return 2 * TILE_TOKENS if self.tiled else max(1, _REPLAY_LOGITS // self.vocabulary)

    @property
    def word_tiles(self) -> list[slice]:
        width = _CPU_TILE_WORDS if self.device.type == "cpu" else _GPU_TILE_WORDS
        return [slice(start, start + width) for start in range(0, self.vocabulary, width)]

    def logit_tiles(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields the logits, a stretch of the vocabulary at a time. Each tile may be overwritten."""
        whole = None if self.tiled else self.logits(hidden).clamp(min=-1e9)
        for words in self.word_tiles:
            if whole is not None:
                yield words, whole[:, words]
            else:
                weight, bias = self.head.weight, self.head.bias
                hidden = hidden.to(weight.device, torch.promote_types(hidden.dtype, weight.dtype))
                bias = bias if bias is None else bias[words].to(hidden)
                yield words, self.product(hidden, weight[words].to(hidden), bias).float()

    def _body(self, ids: Tensor, **options: Any) -> tuple[Tensor, Any]:
        caught = []

        def catch(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            caught.append(inputs[0])
            return (inputs[0][:, :0],)

        with self.head.register_forward_pre_hook(catch):
            output = self.module(input_ids=ids.to(self.device), **options)
        # Prompt tuning adds positions at the front.
        return caught[0][:, -ids.shape[1] :], getattr(output, _PAST, None)

    def _replay(self, hidden: Tensor) -> Tensor:
        """Returns logits from the model's own head and what follows it: a bias, a scale, a soft cap, an adapter."""
        with self.head.register_forward_pre_hook(lambda *_: (hidden[None],)):
            return self.module(input_ids=self._probe[:, :1], use_cache=False).logits[0]  # type: ignore[no-any-return]

    @cached_property
    def resumes(self) -> bool:
        """Whether `resume` and `branch` work on this model."""
        adapter = getattr(self.module, "active_peft_config", None)
        if self.length_switch or self.is_activated_lora or getattr(adapter, "is_prompt_learning", None):
            return False
        try:
            with torch.no_grad():
                past = self.branch(self.resume(self._probe[:, :6])[1], 2)
                return agree(self.resume(self._probe[:, 6:].repeat(2, 1), past)[0][1], self._hidden[6:])
        except Exception:  # not every kind of cache can be branched
            return False
