"""A loaded model, split into body and head so that no logits tensor need exist for a whole batch.

Nothing here knows an architecture. The body's output is caught on its way into the head, and each shortcut is checked
against the model's own forward pass before it is used.
"""

import copy
import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.models import int8
from pandora_audit.models.kernels import PACKED_BYTES, accelerated, matrix_product
from pandora_audit.models.local.head import Finish, Head
from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.layers import is_float, linear_layers, matrix_layers, without_wrapper
from pandora_audit.models.local.precision import exact_4bit

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by version of transformers, and by model


def probe_ids(module: Any) -> Tensor:
    embeddings = next(module.get_input_embeddings().parameters())
    size = int(module.config.get_text_config().vocab_size)
    device = "cpu" if embeddings.is_meta else embeddings.device  # an offloaded layer moves its input itself
    return (torch.arange(3, 15, device=device)[None] * 37) % size


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether the two are equal up to rounding."""
    tolerance = 2e-4 if theirs.dtype == torch.float32 else 4e-2
    ours, theirs = ours.to(theirs.device).float().nan_to_num(neginf=0), theirs.float().nan_to_num(neginf=0)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= tolerance * theirs.abs().max())


class Network:
    def __init__(self, module: Any, name: str, *, fast_kernels: bool = True) -> None:
        self.module, self.name, self._fast_kernels = module, name, fast_kernels
        self.product = matrix_product(fast=fast_kernels)
        self._output_layer = module.get_output_embeddings()
        if self._output_layer is None or getattr(module.config, "is_encoder_decoder", False):
            raise InputError(f"{name} is not a causal language model, and only those can be audited.")
        takes = signature(type(without_wrapper(module)).forward).parameters
        self._cache_name = next((each for each in _CACHE_NAMES if each in takes), _CACHE_NAMES[0])
        self._probe = probe_ids(module)
        self.device = self._probe.device
        # Both paths get one batch and the same kernels: some models, such as Pythia, magnify any change in rounding.
        self._two_endings = two_endings = torch.cat(
            [self._probe, torch.cat([self._probe[:, :6], self._probe[:, 6:].flip(1)], 1)]
        )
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
            self.head = self._shortest_head(states, replayed)

    def is_as_loaded(self) -> bool:
        with self.running():
            return agree(self.hidden(self._two_endings)[0], self._hidden)

    def _shortest_head(self, states: Tensor, expected: tuple[Tensor, ...]) -> Head:
        layer = self._output_layer
        if list(saved := getattr(layer, "modules_to_save", {})) == getattr(layer, "active_adapters", None):
            layer = saved[layer.active_adapters[0]]
        with suppress(RuntimeError, IndexError):  # the model does something with the logits that we cannot feed
            head = Head(layer, self.vocabulary, self.product, Finish.measured(self._after_output_layer))
            if all(map(agree, head.logits(states).chunk(2), expected, strict=True)):
                return head
        return Head(layer, self.vocabulary, self.product, replay=self._replay)

    def _after_output_layer(self, values: Tensor) -> Tensor:
        """Returns the logits that the model gives if its output layer gives these values."""

        def replace(layer: Any, inputs: Any, output: Tensor) -> Tensor:
            return values.to(output.device)[None, :, None].repeat(1, 1, output.shape[-1])

        with self._output_layer.register_forward_hook(replace):
            return self.module(input_ids=self._probe[:, :1], use_cache=False).logits[0, :, 0]  # type: ignore[no-any-return]

    @contextmanager
    def running(self, *, gradients: bool = False, rough: bool = False) -> Iterator[Network]:
        """Makes the model ready for the methods below, and leaves a live model as it was found.

        With `rough`, gradients may be off by a few percent. The forward pass stays exact.
        """
        kernels = accelerated(self.module, frozen=True, rough=rough) if self._fast_kernels else nullcontext()
        head = self._rough_head() if rough and self._fast_kernels else nullcontext()
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with self._evaluating(), exact_4bit(self.module), kernels, no_autocast, head, torch.set_grad_enabled(gradients):
            yield self

    @contextmanager
    def _rough_head(self) -> Iterator[None]:
        exact = self.head
        if exact.tiled and int8.suits(weight := exact.layer.weight) and weight.numel() <= PACKED_BYTES:
            self.head = dataclasses.replace(exact, rough=int8.Mixer(weight.detach()))
        try:
            yield
        finally:
            self.head = exact

    @property
    def weights(self) -> list[torch.nn.Parameter]:
        """The weights that can have a gradient, which quantised ones cannot."""
        weights = list(filter(is_float, self.module.parameters()))
        if any(weight.is_meta for weight in weights):
            raise NotMeasurableError(
                f"{self.name} is partly offloaded, so not all its weights can be reached. Give its folder."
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
                place = "numbers" if isinstance(weight, HeldWeight) else "data"
                numbers = getattr(weight, place)
                originals.append((weight, place, numbers.cpu(), numbers.device))
                noisy = torch.randn(weight.shape, generator=generator).mul_(noise).to(numbers.device).add_(numbers)
                setattr(weight, place, noisy.to(numbers.dtype))
            yield
        finally:
            for weight, place, numbers, device in originals:
                setattr(weight, place, numbers.to(device))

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
        return self._body(ids, use_cache=True, **{self._cache_name: past})

    @staticmethod
    def branch(past: Any, copies: int, rows: int = 1) -> Any:
        """Returns a new cache that holds each of the rows of `past` so many times."""
        past = copy.deepcopy(past)
        past.reorder_cache(torch.arange(rows).repeat_interleave(copies))
        return past

    def _body(self, ids: Tensor, **options: Any) -> tuple[Tensor, Any]:
        caught = []

        def catch(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            caught.append(inputs[0])
            return (inputs[0][:, :0],)

        with self._output_layer.register_forward_pre_hook(catch):
            output = self.module(input_ids=ids.to(self.device), **options)
        # Prompt tuning adds positions at the front.
        return caught[0][:, -ids.shape[1] :], getattr(output, self._cache_name, None)

    def _replay(self, hidden: Tensor) -> Tensor:
        """Returns logits from the model's own head and what follows it: a bias, a scale, a soft cap, an adapter."""
        with self._output_layer.register_forward_pre_hook(lambda *_: (hidden[None],)):
            return self.module(input_ids=self._probe[:, :1], use_cache=False).logits[0]  # type: ignore[no-any-return]

    @cached_property
    def resumes(self) -> bool:
        """Whether `resume` and `branch` work on this model, for any number of further tokens."""
        return self._goes_on_exactly(step=6)

    @cached_property
    def resumes_by_token(self) -> bool:
        """Whether they work for one token at a time, which is all that some recurrent layers allow."""
        return self.resumes or self._goes_on_exactly(step=1)

    @torch.no_grad()
    def _goes_on_exactly(self, step: int) -> bool:
        adapter = getattr(self.module, "active_peft_config", None)
        if self.length_switch or self.is_activated_lora or getattr(adapter, "is_prompt_learning", None):
            return False
        try:
            past, found = self.branch(self.resume(self._probe[:, :6])[1], 2), []
            for ids in self._probe[:, 6:].repeat(2, 1).split(step, 1):
                hidden, past = self.resume(ids, past)
                found.append(hidden[1])
            return agree(torch.cat(found), self._hidden[6:])
        except Exception:  # not every kind of cache can be branched
            return False
