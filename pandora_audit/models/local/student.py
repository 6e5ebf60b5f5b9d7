"""Fits a low-rank adapter so that a base gives the log-probabilities that a teacher gave.

The adapter lives in forward hooks, so the base is neither copied nor changed, and may be quantised. Each layer's part
is scaled by the size of its inputs and by its effect on the output, so that one learning rate suits every model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.interface import Fit, Lesson, Span
from pandora_audit.models.local.batching import batch_tokens, by_opening, in_batches
from pandora_audit.models.local.gradients import Pull, forward, forward_with_slope
from pandora_audit.models.local.layers import FusedExperts, widths
from pandora_audit.models.local.network import Network
from pandora_audit.models.local.scoring import true_log_probs
from pandora_audit.stats.estimate import Floats, Ints

RANK = 16
STEP_TOKENS = 256
_FEWEST_STEPS = 100  # where there are so many records
_HUBER_REACH = 2.0  # as a multiple of the mean error
_FIRST_CHOICE_WEIGHT = 0.5
_BETAS = (0.7, 0.99)
_LOWEST_RATE = 20.0  # It is divided by the roots of the number of steps and of the number of B's weights.
_MOST_BOOST = 15.0
_STEADY_RATE = 0.02  # Above it the fit turns chaotic: a rounding error in the teacher gives another student.
_SMALL_ERROR = 0.12  # as a share of the teacher's shift from the base
_WARM_UP, _SETTLING = 0.02, 0.25  # as shares of the steps
_GAUGE_STEPS = 4
_LEAST_EFFECT = 0.01  # as a share of the median layer's, so that no step on an idle layer is huge
_SHARED_TOKENS = 12
_OPENINGS_HELD = 4


@dataclass(frozen=True, repr=False, eq=False)
class _Opening:
    """Tokens that many sequences start with. The base reads them once, and the student goes on from there."""

    length: int = 0
    past: Any = None

    def after(self, span: Span) -> Span:
        ids, places = span
        return ids[self.length :], places[places > self.length] - self.length


@dataclass(frozen=True, repr=False)
class _Step:
    opening: _Opening
    spans: list[Span]
    wanted: list[Tensor]
    """For each span, the teacher's (tokens, 2) log-probabilities of the true token and of its first choice."""


@dataclass(frozen=True, repr=False)
class Adapter:
    """Adds `scale * B A x` to a layer's output."""

    a: Tensor
    b: Tensor
    scale: float

    def __call__(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        narrow = inputs[0].flatten(0, -2).to(output) @ self.a.to(output).T
        return torch.addmm(output.flatten(0, -2), narrow, self.b.to(output).T, alpha=self.scale).view(output.shape)


def imitate(network: Network, lessons: Sequence[Lesson], sequences: Sequence[Ints], fit: Fit) -> list[Floats]:
    """Returns the fitted student's log-probabilities of each sequence. Call it inside `network.running`."""
    taught = [ids[: places[-1] + 1] for ids, places in (each.span for each in lessons)]
    openings = _openings(network, [*taught, *sequences])
    fitting = 2 * len(lessons) * fit.epochs  # a lesson goes forward and backward
    fit_with_scoring = replace(fit, progress=lambda done, _: fit.progress(done, fitting + len(sequences)))
    found = {}
    with _applied(network, fitted(network, lessons, fit_with_scoring, openings[: len(lessons)])):
        for index, log_probs in _scored(network, sequences, openings[len(lessons) :]):
            found[index] = log_probs
            fit.progress(fitting + len(found), fitting + len(sequences))
    return [found[index] for index in range(len(sequences))]


def fitted(
    network: Network, lessons: Sequence[Lesson], fit: Fit, openings: Sequence[_Opening] = ()
) -> dict[str, Adapter]:
    """Returns the student's adapters by layer. With no `openings`, they are fitted to act on every token."""
    rng, openings = np.random.default_rng(fit.seed), openings or [_Opening()] * len(lessons)
    steps = [step for _ in range(fit.epochs) for step in _steps(network, lessons, openings, rng)]
    adapters, done = _new_adapters(network, steps[:_GAUGE_STEPS], fit), 0
    with _applied(network, adapters):
        for step in _fitting(network, list(adapters.values()), steps, fit):
            fit.progress(done := done + 2 * len(step.spans), 2 * len(lessons) * fit.epochs)
    return adapters


@contextmanager
def _applied(network: Network, adapters: dict[str, Adapter]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, adapter in adapters.items():
            stack.enter_context(network.layers[name].register_forward_hook(adapter))
        yield


@torch.no_grad()
def _openings(network: Network, sequences: Sequence[Ints]) -> list[_Opening]:
    """Returns each sequence's opening. Only the commonest few are held, and the other sequences get an empty one."""
    found = [_Opening()] * len(sequences)
    shared = [(length, members) for length, members in by_opening(network, sequences, _SHARED_TOKENS) if length]
    for length, members in sorted(shared, key=lambda each: -each[0] * len(each[1]))[:_OPENINGS_HELD]:
        opening = _Opening(length, network.resume(torch.tensor(sequences[members[0]][None, :length]))[1])
        for index in members:
            found[index] = opening
    return found


def _steps(
    network: Network, lessons: Sequence[Lesson], openings: Sequence[_Opening], rng: np.random.Generator
) -> list[_Step]:
    """Returns one epoch in random order. A step holds lessons of one opening and of about one length."""
    steps: list[_Step] = []
    size = min(STEP_TOKENS, sum(int(lesson.span[1][-1]) for lesson in lessons) // _FEWEST_STEPS)
    for opening in dict.fromkeys(openings):
        own = [lesson for lesson, its in zip(lessons, openings, strict=True) if its is opening]
        own = [own[index] for index in rng.permutation(len(own))]
        spans = [opening.after(lesson.span) for lesson in own]
        tables = [np.stack([each.teacher.logp, each.teacher.top_logp], 1) for each in own]
        wanted = [torch.tensor(table[-len(places) :]) for table, (_, places) in zip(tables, spans, strict=True)]
        for batch, _ in in_batches([int(places[-1]) for _, places in spans], size, len, network.length_switch):
            steps.append(_Step(opening, [spans[index] for index in batch], [wanted[index] for index in batch]))
    return [steps[index] for index in rng.permutation(len(steps))]


def _new_adapters(network: Network, steps: Sequence[_Step], fit: Fit) -> dict[str, Adapter]:
    """Returns adapters that add nothing yet, scaled so that a random B of size 1 would shift the output by `shift`."""
    generator = torch.Generator().manual_seed(fit.seed % 2**32)  # A is published, so it gets only part of a long seed

    def at_random(rows: slice, found: Tensor, choices: Tensor) -> Tensor:
        signs = torch.randint(2, (len(found), 1), generator=generator) * 2 - 1
        return (signs * torch.tensor([1, 0])).to(found)

    with _gauging(network) as squares:
        for step in steps:
            _in_pieces(network, step, lambda _: at_random)
    tokens = sum(len(each) for step in steps for each in step.wanted)
    sizes = {name: float(inputs / max(rows, 1) * slopes / tokens) for name, (inputs, rows, slopes) in squares.items()}
    sizes = {name: size for name, size in sizes.items() if size > 0}
    if not sizes:
        raise NotMeasurableError(f"{network.name} has no linear layer that a student could adapt.")
    adapters, least = {}, _LEAST_EFFECT * float(np.median(list(sizes.values())))
    for name, size in sizes.items():
        (inputs, outputs), device = widths(network.layers[name]), squares[name][0].device
        a = torch.randn(RANK, inputs, generator=generator).to(device).requires_grad_()
        b = torch.zeros(outputs, RANK, device=device, requires_grad=True)
        adapters[name] = Adapter(a, b, fit.shift / (max(size, least) * RANK * len(sizes)) ** 0.5)
    return adapters


@contextmanager
def _gauging(network: Network) -> Iterator[dict[str, list[Any]]]:
    """Sums, for each linear layer, its inputs' squares, their number of rows, and the squares of its output's slope."""
    squares: dict[str, list[Any]] = {}

    def gauge(name: str, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        sums = squares.setdefault(name, [0.0, 0, 0.0])
        sums[0] += inputs[0].detach().float().square().sum()
        sums[1] += inputs[0].shape[:-1].numel()

        def add_slope(slope: Tensor) -> None:
            sums[2] += slope.float().square().sum()

        output.requires_grad_().register_hook(add_slope)
        return output.clone()  # some models write to a layer's output in place

    with ExitStack() as stack:
        for name, layer in network.layers.items():
            if not isinstance(layer, FusedExperts):
                stack.enter_context(layer.register_forward_hook(partial(gauge, name)))
        yield squares


def _fitting(network: Network, adapters: list[Adapter], steps: Sequence[_Step], fit: Fit) -> Iterator[_Step]:
    """Yields each step once Adam has taken it."""
    weights = [weight for each in adapters for weight in (each.a, each.b)]
    optimizer = torch.optim.Adam(weights, betas=_BETAS, eps=1e-20, fused=True)
    lowest = _LOWEST_RATE / (len(steps) * sum(each.b.numel() for each in adapters)) ** 0.5
    early_errors: list[Tensor] = []
    boost = None
    for done, step in enumerate(steps):
        progress, error = (done + 0.5) / len(steps), _backward(network, step, fit.text_weight)
        if progress < _SETTLING or not early_errors:
            early_errors.append(error)
        elif boost is None:
            boost = _boost(np.array(torch.stack(early_errors).tolist()) / fit.shift)
        optimizer.param_groups[0]["lr"] = min(lowest * _rate(progress, boost or 1), _STEADY_RATE)
        optimizer.step()
        optimizer.zero_grad()
        yield step


def _boost(early_errors: Floats) -> float:
    """Returns by how much the rate is raised after the early steps, from their errors as a share of the shift.

    A high rate leaves noise in the student that no later step removes, and a low one never reaches a distant teacher.
    So it starts low, and is raised only if the error is still large at the end of the early steps.
    """
    settled = np.mean(early_errors[len(early_errors) * 4 // 5 :])
    return float(np.clip((settled / _SMALL_ERROR) ** 2.5, 1, _MOST_BOOST))


def _rate(progress: float, boost: float) -> float:
    """Returns the learning rate as a multiple of the lowest. It falls to zero by the last step."""
    raised = np.clip((progress - _SETTLING) / _WARM_UP, 0, 1)
    return float(boost**raised * min(progress / _WARM_UP, 1 - progress))


def _backward(network: Network, step: _Step, text_weight: float) -> Tensor:
    """Backpropagates the Huber loss of the student's errors and the text's own loss. Returns the errors' mean size."""
    sizes = []

    def pull(wanted: Tensor, rows: slice, found: Tensor, choices: Tensor) -> Tensor:
        errors = wanted[rows].to(found) - found
        sizes.append(errors[:, 0].abs().mean())
        pulls = (errors / (_HUBER_REACH * sizes[-1])).clamp(-1, 1).nan_to_num()
        pulls[:, 0] += text_weight
        pulls[:, 1] *= _FIRST_CHOICE_WEIGHT * (choices[:, 0] != choices[:, 1])
        return pulls

    _in_pieces(network, step, lambda wanted: partial(pull, wanted))
    return torch.stack(sizes).mean()


def _in_pieces(network: Network, step: _Step, pull_for: Callable[[Tensor], Pull]) -> None:
    """Backpropagates a step: in one piece, unless memory runs out. `pull_for` is given what a piece wants."""

    def work(batch: list[int]) -> None:
        spans, wanted = [step.spans[index] for index in batch], torch.cat([step.wanted[index] for index in batch])
        hidden, slope = forward_with_slope(network, spans, step.opening.past, pull_for(wanted))
        hidden.backward(slope)

    list(in_batches([int(places[-1]) for _, places in step.spans], 4 * STEP_TOKENS, work))


def _scored(network: Network, sequences: Sequence[Ints], openings: Sequence[_Opening]) -> Iterator[tuple[int, Floats]]:
    @torch.no_grad()
    def work(spans: list[Span], past: Any, batch: list[int]) -> list[Tensor]:
        hidden, scored, targets = forward(network, [spans[place] for place in batch], past)
        log_probs = true_log_probs(network, hidden[scored], targets)
        if not log_probs.isfinite().all():
            raise NotMeasurableError(f'The student on {network.name} diverged. Try `model.dtype = "float32"`.')
        return list(log_probs.split([len(spans[place][1]) for place in batch]))

    for opening in dict.fromkeys(openings):
        own = [index for index, its in enumerate(openings) if its is opening]
        spans = [opening.after((sequences[index], np.arange(1, len(sequences[index])))) for index in own]
        sizes = [len(ids) + opening.length // 8 for ids, _ in spans]
        budget, unread = batch_tokens(network.device), np.full(opening.length, np.nan, np.float32)
        for batch, found in in_batches(sizes, budget, partial(work, spans, opening.past), network.length_switch):
            for place, log_probs in zip(batch, found, strict=True):
                yield own[place], np.concatenate([unread, log_probs.numpy()])
