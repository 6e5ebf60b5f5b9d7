"""What a model can do, as protocols. Every model scores, and the rest is optional. Callers see nothing else."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
lazy from torch import Tensor

from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.decoding import Decoding
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.records.distilled import Distilled
from pandora_audit.records.recipe import Training
from pandora_audit.stats.estimate import Floats, Ints
from pandora_audit.support.cache import Cache
lazy from pandora_audit.models.update import Changes, GradientBatch, Update

FULL_WEIGHTS = "full weights"
NO_TOKENIZER = "none"
"""The tokenizer fingerprint of a model that has none. A base or a reference can do without."""

Span = tuple[Ints, Ints]
"""A sequence of token ids, and the positions in it that carry loss."""

Scored = Iterator[tuple[int, TokenStats]]
"""Each sequence's index with its statistics, in any order."""

type GradientSink = Callable[[int, int, Tensor], None]
"""Receives a weight's index, an offset into its numbers, and their gradient, which it may overwrite."""


@dataclass(frozen=True, repr=False)
class Lesson:
    """A span for a student to be fitted on, and what its teacher says of the tokens at the span's positions."""

    span: Span
    teacher: TokenStats


@dataclass(frozen=True)
class Fit:
    """How a student is fitted."""

    shift: float
    """The root mean square of the teacher's log-probabilities minus the base's. Step sizes follow it."""
    epochs: int
    seed: int
    progress: Callable[[int, int], None]
    """Called with the work done and the work in all."""
    text_weight: float = 0.0
    """How hard each true token is pulled up, as in plain training. The teacher's pull on it is at most 1."""


@dataclass(frozen=True)
class Description:
    """What is known of a model without importing torch."""

    method: str = FULL_WEIGHTS
    lora_rank: int | None = None
    epoch: float | None = None
    dtype: str = "float32"
    quantization: dict[str, Any] | None = None
    quantization_scheme: str | None = None
    """The quantisation in a few words, which are equal for two models that are quantised alike."""
    rounds: bool = False
    """Whether any of its arithmetic is in less than fp32."""
    training: Training = field(default_factory=Training)
    distilled: Distilled | None = None
    training_loss: float | None = None
    folder_name: str | None = None
    host: str | None = None
    """Where it is served, if it does not run here."""
    only_writes: bool = False
    only_chats: bool = False
    """Whether it can be asked only for whole replies."""
    default_base: object = None
    """What to open as the base when the user gives none."""


@dataclass(frozen=True)
class Size:
    """What a model can take, and what it needs. None and 0 mean that it does not say."""

    context_length: int | None = None
    vocabulary: int | None = None
    parameters: int = 0
    device: str = "cpu"


@dataclass(frozen=True)
class Job:
    """What an audit asks of a model, as far as that decides its memory."""

    records: int
    longest: int
    """The most tokens in one record."""
    students: bool
    traces: bool


@dataclass(frozen=True)
class Memory:
    """What an audit will take of its devices, in bytes."""

    devices: str
    peak: int
    """The most that it takes when there is room for everything."""
    least: int
    """What it needs with one model at a time and the smallest batches, but with no weight offloaded."""
    free: int
    offloaded: int
    """How much of the weights will stay in the host's memory."""


@runtime_checkable
class Scoring(Protocol):
    """Gives the log-probabilities of given tokens. A subclass writes `name`, `tokenizer`, `fingerprint` and `score`."""

    name: str

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, or an object that behaves as one."""

    def fingerprint(self, cache: Cache) -> str:
        """Returns a hash of everything that decides the model's output. Results are cached under it."""

    def score(self, sequences: Sequence[Ints]) -> Scored:
        """Yields the statistics of each sequence's tokens, from the second on."""

    def score_exactly(self, sequences: Sequence[Ints], target: Scoring) -> Scored:
        """Yields what `score` would in fp32, for a model in lower precision that is `target` or its base."""
        raise NotMeasurableError(f"{self.name} cannot be run in fp32.")

    def tokenizer_fingerprint(self, cache: Cache) -> str:
        return self.fingerprint(cache)

    @property
    def tokenizer_variants(self) -> dict[str, Any]:
        """Other tokenizers that a trainer may have made of the same files, by a label for the report."""
        return {}

    def verify_base(self, cache: Cache) -> bool:
        """Raises InputError if the model was not trained on its base. Returns False if that could not be checked."""
        return True

    def describe(self) -> Description:
        return Description()

    def size(self) -> Size:
        return Size()

    def forecast_memory(self, job: Job) -> Memory | None:
        """Returns what auditing this model against its base will take here, if that is known."""
        return None

    def notices(self) -> list[str]:
        """Returns what the user must be told about how the model has been run."""
        return []

    def check_unchanged(self) -> None:
        """Raises InputError if the model has changed since its fingerprint was taken."""
        return


@runtime_checkable
class Generating(Protocol):
    """Samples text."""

    def suffix_probabilities(
        self, decoding: Decoding, sequences: Sequence[Ints], starts: Sequence[int]
    ) -> Iterator[tuple[int, float]]:
        """Yields each sequence's index, and the chance that one draw continues it from its start to its end."""

    def generate(
        self, decoding: Decoding, prefixes: Sequence[Ints], lengths: Sequence[int], count: int, rng: np.random.Generator
    ) -> Iterator[tuple[int, Ints]]:
        """Yields each prefix's index, and (count, length) tokens drawn after it. An EOS does not end a draw."""


@runtime_checkable
class Replying(Protocol):
    """Writes on greedily, for a model that is not `Generating` because we cannot set its sampler."""

    def replies(self, prefixes: Sequence[Ints], length: int) -> Iterator[tuple[int, Ints]]:
        """Yields each prefix's index, and about `length` tokens after it."""


@dataclass(frozen=True, repr=False)
class FirstChoice:
    is_true_token: bool | None
    """None if the model cannot be made to go on from there."""
    written: str


@runtime_checkable
class OnlyWriting(Protocol):
    """Gives text and no scores. Its `score` raises."""

    def first_choices(self, sequences: Sequence[Ints], positions: Sequence[int]) -> Iterator[FirstChoice]:
        """Yields, in order, what greedy decoding writes at one position of each sequence."""


@runtime_checkable
class Remote(Protocol):
    """Has no content hash. Its `fingerprint` lasts one run, and stored answers must be checked before they are used."""

    @property
    def place(self) -> str:
        """A hash of where it is served, under which its answers are stored."""

    def is_same(self, first: TokenStats, second: TokenStats) -> bool:
        """Returns whether two answers to one question differ by no more than the server's own noise."""


@runtime_checkable
class ShowingLogits(Protocol):
    """Gives the whole distribution at each position, so its `TokenStats` have a mean and a standard deviation."""

    def logits_oracle(self) -> AbstractContextManager[Callable[[Ints], Tensor]]:
        """Opens a function from one sequence to its (length, vocabulary) logits."""


@runtime_checkable
class ShowingWeights(Protocol):
    """Gives what someone who holds the weights can compute."""

    def find_updates(self, base: Scoring, *, rank: int) -> Changes:
        """Returns how the weights differ from the base's, in at most `rank` directions for each linear layer."""

    def update_gradients(
        self, updates: Sequence[Update], spans: Sequence[Span], *, strength: float
    ) -> Generator[GradientBatch]:
        """Yields the gradients of each span's summed loss along the updates that are read, with all at `strength`."""

    def input_gradients(self, spans: Sequence[Span]) -> Iterator[tuple[int, Tensor]]:
        """Yields each span's index, and the gradient of its mean loss by its input embeddings."""

    def weight_sizes(self) -> list[int]:
        """Returns how many numbers each weight has."""

    def weight_gradients(self, spans: Sequence[Span], sink: GradientSink) -> Iterator[Tensor]:
        """For each span in order, hands `sink` the gradient by every weight, then yields that by the input."""

    def score_perturbed(self, sequences: Sequence[Ints], *, noise: float, seed: int) -> Scored:
        """Yields what `score` gives with Gaussian noise on every weight."""


@runtime_checkable
class Tunable(Protocol):
    """Can be trained further, so that a student on it imitates another model."""

    def imitate(self, lessons: Sequence[Lesson], sequences: Sequence[Ints], fit: Fit) -> list[Floats]:
        """Fits a fresh adapter on the lessons, and returns its log-probabilities of the tokens of each sequence.

        They start at the second token. NaN stands for a token in an opening that many sequences share.
        """

    def save_student(self, lessons: Sequence[Lesson], fit: Fit, folder: Path) -> None:
        """Fits a fresh adapter on the lessons, and writes it as peft would."""
