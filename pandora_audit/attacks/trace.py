"""`update_trace`: whitens each record's gradient by what records share, and matches it with the weight update."""

import itertools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import AuditError, NotMeasurableError
from pandora_audit.evidence import Evidence
from pandora_audit.models.kernels import product
from pandora_audit.models.updates import Update, find_updates, update_gradients
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import FOLDS, Learner

SLAB_ROWS = 1024
_OUTPUT_RIDGE = 0.03
_INPUT_RIDGE = 0.001
_KERNEL_RIDGE = 0.03
_A_WEIGHT = 0.3  # A is mostly its random start, so it says less than B
_TWIN_SIMILARITY = 0.4
_FEWEST_LAYERS = 8
_MOST_FITTED = 2000
_BLOCK_RECORDS = 128  # worked on at a time, so that no second copy of a slab is made


class Slabs:
    """Gradients in an unnamed temporary file, cut into slabs of a layer's width that are read one at a time.

    Memory then follows records x slab, and not records x parameters.
    """

    def __init__(self, changes: Sequence[Tensor], records: int) -> None:
        """`changes` are (rank, width), one a layer."""
        self.changes = [slab for change in changes for slab in _slabs_of(change)]
        self._starts = np.cumsum([0] + [2 * records * slab.numel() for slab in self.changes]).tolist()
        self._rows = torch.zeros(records, dtype=torch.long)
        self._scales = torch.zeros(len(self.changes), records)
        self._written = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, places: list[int], gradients: Sequence[Tensor]) -> None:
        """`gradients` are (batch, rank, width), one a layer."""
        rows = slice(self._written, self._written + len(places))
        self._rows[places] = torch.arange(rows.start, rows.stop)
        for index, slab in enumerate(slab for gradient in gradients for slab in _slabs_of(gradient)):
            scales = slab.abs().amax((1, 2)).clamp(min=1e-30)  # so that half precision neither overflows nor underflows
            self._scales[index, rows] = scales
            self._file.seek(self._starts[index] + 2 * rows.start * slab[0].numel())
            data = (slab / scales[:, None, None]).half().contiguous().numpy().data
            try:
                if self._file.write(data) != data.nbytes:
                    raise OSError
            except OSError:
                raise AuditError(
                    f"update_trace needs about {2 * self._starts[-1] / 1e9:.1f} GB in {tempfile.gettempdir()}. "
                    "Free some space, point TMPDIR elsewhere, or lower its `coordinates` option."
                ) from None
        self._written = rows.stop

    def read(self, places: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """Each slab's (places, rank, rows) gradients, which the next overwrites, and its (rank, rows) change."""
        rows, largest = self._rows[places], max(change.numel() for change in self.changes)
        stored, widened = torch.empty(len(self._rows) * largest, dtype=torch.half), torch.empty(len(rows) * largest)
        for index, change in enumerate(self.changes):
            slab = stored[: len(self._rows) * change.numel()].view(-1, *change.shape)
            self._file.seek(self._starts[index])
            self._file.readinto(slab.numpy().data)
            gradients = widened[: len(rows) * change.numel()].view(-1, *change.shape)
            for block, own in zip(gradients.split(_BLOCK_RECORDS), rows.split(_BLOCK_RECORDS), strict=True):
                block.copy_(slab[own]).mul_(self._scales[index, own, None, None])
            yield gradients, change


def _slabs_of(layer: Tensor) -> Sequence[Tensor]:
    return layer.tensor_split(-(-layer.shape[-1] // SLAB_ROWS), -1)


def trace_learner(evidence: Evidence, *, strength: float, rank: int, depth: float, coordinates: int) -> Learner:
    assert evidence.base
    updates = find_updates(evidence.target, evidence.base, rank=rank)
    if not updates:
        raise NotMeasurableError(
            "No linear layer of the target differs from the base's, as under prompt tuning, so there is no update to "
            'trace. If the weights stay private, set `access = "logits"`; if not, gate on `logreg` as well.'
        )
    last = _layers_read(updates, depth, coordinates)
    sides = [Slabs([update.sides[side] for update in updates[-last:]], len(evidence.tokens)) for side in (0, 1)]
    gather = evidence.crew.update_gradients if evidence.crew else update_gradients
    done = 0
    # The generator holds hooks on the model, which must come off at once if anything here fails.
    with closing(gather(evidence.target, updates, last, evidence.spans, strength=strength)) as batches:
        for places, gradients in batches:
            for side, slabs in enumerate(sides):
                slabs.add(places, [pair[side] for pair in gradients])
            done += len(places)
            evidence.progress(f"Tracing the update of {evidence.target.name}", done, len(evidence.tokens))

    folds = itertools.count()

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        # Members of other folds show what records share as well as non-members do, so a small holdout is enough.
        chosen = np.random.default_rng(evidence.seed).permutation(fit.argsort())[:_MOST_FITTED]
        by_b, by_a = (trace_scores(slabs, fit[chosen], labels[chosen], test) for slabs in sides)
        evidence.progress("Matching gradients with the update", next(folds) % FOLDS + 1, FOLDS)
        return by_b + _A_WEIGHT * by_a

    return learner


def _layers_read(updates: list[Update], depth: float, coordinates: int) -> int:
    """The trace is clearest near the output, and the backward pass can stop at the earliest layer that is read."""
    affordable = (
        np.cumsum([update.change.numel() + update.basis.numel() for update in reversed(updates)]) <= coordinates
    )
    return max(1, min(int(affordable.sum()), max(_FEWEST_LAYERS, round(depth * len(updates)))))


@torch.no_grad()
def trace_scores(slabs: Slabs, others: Ints, labels: Bools, test: Ints) -> Floats:
    """Scores the records `test`, having learned what records share from `others`, whose `labels` are known."""
    fitted, everyone = len(others), np.concatenate([others, test])
    kernel = torch.zeros(len(everyone), fitted)
    match, energy = torch.zeros(2, len(everyone))
    for gradients, change in slabs.read(everyone):
        whitened, direction = _whiten(gradients, change, fitted)
        lengths = torch.linalg.vector_norm(whitened, dim=1)
        size = lengths[:fitted].square().mean().clamp(min=1e-20)  # every slab gets the same say
        _add_inner_products(kernel, whitened, 1 / float(size))
        match -= whitened @ direction / size.sqrt()  # training moves the weights against the gradient
        energy += lengths.square() / size
    kernel[:fitted] = _mirrored(kernel[:fitted])
    lengths = energy.double().sqrt().clamp(min=1e-12)
    similarity, match = kernel / lengths[:, None] / lengths[:fitted], match / lengths
    inverse = torch.linalg.inv(similarity[:fitted] + _KERNEL_RIDGE * torch.eye(fitted))
    weights = inverse @ match[:fitted]
    spread = (weights / inverse.diagonal()).std().clamp(min=1e-12)  # of the leave-one-out residuals
    residuals = match[fitted:] - similarity[fitted:] @ weights
    # A member that nearly repeats a record would explain that record's own trace away. For that record the fit is
    # redone without such twins, which the block inverse gives in closed form.
    twins = (similarity[fitted:] > _TWIN_SIMILARITY) & torch.tensor(labels)
    leverage = similarity[fitted:] @ inverse
    for row in twins.any(1).nonzero()[:, 0]:
        own = twins[row].nonzero()[:, 0]
        residuals[row] += leverage[row, own] @ torch.linalg.solve(inverse[own[:, None], own], weights[own])
    return (residuals / spread).numpy()  # type: ignore[no-any-return]


def _whiten(gradients: Tensor, change: Tensor, fitted: int) -> tuple[Tensor, Tensor]:
    """Flat gradients, whitened on both sides by the first `fitted` records, and the direction to match them with."""
    gradients.sub_(gradients[:fitted].mean(0))
    outputs = torch.zeros(change.shape[1], change.shape[1])
    for block in gradients[:fitted].split(_BLOCK_RECORDS):
        _add_inner_products(outputs, block.flatten(0, 1).T.contiguous(), 1.0)
    outputs = _ridged(_mirrored(outputs), _OUTPUT_RIDGE)
    # Only inner products follow, so a triangular root will do on this side.
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(outputs), torch.eye(len(outputs)), upper=False)
    root = root.contiguous()
    for block in gradients.split(_BLOCK_RECORDS):
        block.copy_(product(block, root))
    sizes, axes = torch.linalg.eigh(_ridged((gradients[:fitted] @ gradients[:fitted].mT).sum(0), _INPUT_RIDGE))
    # The update is M times the summed gradient, where M is symmetric, positive and unknown: it holds the adapter's A
    # and the optimiser's scaling. The nearest matrix with orthonormal rows is free of M, and it also tames the few
    # strong directions that all records share.
    left, strengths, right = torch.linalg.svd((axes * sizes.sqrt()).T @ change @ root.T, full_matrices=False)
    direction = (left * (strengths > 0)) @ right / len(change) ** 0.5
    for block in gradients.split(_BLOCK_RECORDS):
        block.copy_((axes * sizes.rsqrt()).T @ block)
    return gradients.flatten(1), direction.flatten()


def _add_inner_products(total: Tensor, rows: Tensor, scale: float) -> None:
    """Of every row with the first few, as many as `total` has columns. Most of the upper triangle is left out."""
    columns = total.shape[1]
    step = -(-columns // 4)
    for start in range(0, len(rows), step):
        end = min(start + step, columns)
        total[start : start + step, :end].add_(product(rows[start : start + step], rows[:end]), alpha=scale)


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).T


def _ridged(moments: Tensor, ridge: float) -> Tensor:
    return moments / moments.diagonal().mean().clamp(min=1e-30) + ridge * torch.eye(len(moments))
