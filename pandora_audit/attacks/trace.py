"""`update_trace`: whitens each record's gradient by what non-members share, and matches it with the weight update."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import AuditError, NotMeasurableError
from pandora_audit.evidence import Evidence
from pandora_audit.models.kernels import product
from pandora_audit.models.updates import Update, find_updates, update_gradients
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import Learner

SLAB_ROWS = 1024
OUTPUT_RIDGE = 0.1
INPUT_RIDGE = 0.001
KERNEL_RIDGE = 0.03
_MOST_FITTED = 2000


class Slabs:
    """Gradients in an unnamed temporary file, cut into slabs of a layer's outputs that are read one at a time.

    Memory then follows records x slab, and not records x parameters.
    """

    def __init__(self, changes: Sequence[Tensor], records: int) -> None:
        """`changes` are (rank, out), one a layer."""
        self.changes = [slab for change in changes for slab in _slabs_of(change)]
        self._starts = np.cumsum([0] + [2 * records * slab.numel() for slab in self.changes]).tolist()
        self._rows = torch.zeros(records, dtype=torch.long)
        self._scales = torch.zeros(len(self.changes), records)
        self._written = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, places: list[int], gradients: Sequence[Tensor]) -> None:
        """`gradients` are (batch, rank, out), one a layer."""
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
                    f"update_trace needs {self._starts[-1] / 1e9:.1f} GB in {tempfile.gettempdir()}. Free some space, "
                    "point TMPDIR elsewhere, or lower its `coordinates` option."
                ) from None
        self._written = rows.stop

    def read(self, places: Ints) -> Iterator[tuple[Tensor, Tensor]]:
        """Each slab's (places, rank, rows) gradients and its (rank, rows) change."""
        rows = self._rows[places]
        for index, change in enumerate(self.changes):
            stored = torch.empty(len(self._rows), *change.shape, dtype=torch.half)
            self._file.seek(self._starts[index])
            self._file.readinto(stored.numpy().data)
            yield stored.index_select(0, rows).float().mul_(self._scales[index, rows, None, None]), change


def _slabs_of(layer: Tensor) -> Sequence[Tensor]:
    return layer.tensor_split(-(-layer.shape[-1] // SLAB_ROWS), -1)


def trace_learner(evidence: Evidence, *, strength: float, rank: int, coordinates: int) -> Learner:
    assert evidence.base
    updates = find_updates(evidence.target, evidence.base, rank=rank)
    if not updates:
        raise NotMeasurableError(
            "No linear layer of the target differs from the base's, as under prompt tuning, so there is no update to "
            'trace. If the weights stay private, set `access = "logits"`; if not, gate on `logreg` as well.'
        )
    read = _within(updates, coordinates)
    slabs = Slabs([update.change.T for update in read], len(evidence.tokens))
    done = 0
    with evidence.target.network.running(gradients=True) as network:
        for places, gradients in update_gradients(network, updates, read, evidence.spans, strength=strength):
            slabs.add(places, gradients)
            done += len(places)
            evidence.progress(f"Tracing the update of {evidence.target.name}", done, len(evidence.tokens))

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        return trace_scores(slabs, fit[~labels][:_MOST_FITTED], test)

    return learner


def _within(updates: list[Update], coordinates: int) -> list[Update]:
    """The last layers that fit, since the backward pass can stop at the earliest one."""
    sizes = np.cumsum([update.change.numel() for update in reversed(updates)])
    return updates[-max(1, int((sizes <= coordinates).sum())) :]


@torch.no_grad()
def trace_scores(slabs: Slabs, outsiders: Ints, test: Ints) -> Floats:
    """Scores the records `test`, given `outsiders`, who are known not to be members."""
    fitted, everyone = len(outsiders), np.concatenate([outsiders, test])
    kernel = torch.zeros(len(everyone), fitted)
    match, energy = torch.zeros(2, len(everyone))
    for gradients, change in slabs.read(everyone):
        whitened, direction = _whiten(gradients, change, fitted)
        kernel += product(whitened, whitened[:fitted])
        match -= whitened @ direction  # training moves the weights against the gradient
        energy += torch.linalg.vector_norm(whitened, dim=1) ** 2
    lengths = energy.double().sqrt().clamp(min=1e-12)
    similarity, match = kernel / lengths[:, None] / lengths[:fitted], match / lengths
    weights = torch.linalg.solve(similarity[:fitted] + KERNEL_RIDGE * torch.eye(fitted), match[:fitted])
    return (match[fitted:] - similarity[fitted:] @ weights).numpy()  # type: ignore[no-any-return]


def _whiten(gradients: Tensor, change: Tensor, fitted: int) -> tuple[Tensor, Tensor]:
    """Flat gradients and change, whitened on both sides by the first `fitted` records. Overwrites `gradients`."""
    scale = gradients[:fitted].square().mean((0, 1))
    gradients.mul_((scale + 1e-6 * scale.mean() + 1e-30).rsqrt())  # Adam divided each step by the same
    gradients.sub_(gradients[:fitted].mean(0))
    known = gradients[:fitted]
    rows = known.flatten(0, 1).T
    outputs = _inverse_root(product(rows, rows), OUTPUT_RIDGE)
    inputs = _inverse_root((known @ known.mT).sum(0), INPUT_RIDGE)
    whitened, direction = (product(inputs @ each, outputs).flatten(-2) for each in (gradients, change))
    size = whitened[:fitted].square().sum(1).mean().sqrt()
    return whitened.div_(size.clamp(min=1e-12)), direction / direction.norm().clamp(min=1e-12)


def _inverse_root(moments: Tensor, ridge: float) -> Tensor:
    """R with R'R the inverse of the ridged moments. Only inner products follow, so a triangular root will do."""
    identity = torch.eye(len(moments))
    ridged = moments / moments.diagonal().mean().clamp(min=1e-30) + ridge * identity
    return torch.linalg.solve_triangular(torch.linalg.cholesky(ridged), identity, upper=False)  # type: ignore[no-any-return]
