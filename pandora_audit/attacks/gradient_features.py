"""Norms and sketches of each record's gradient, reduced as the backward pass goes so that no gradient is kept."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import ShowingWeights
from pandora_audit.stats.estimate import Floats

BALANCED_CHUNKS = 2000
JL_PARTS, JL_SIZE = 8, 512
_BLOCK = 1 << 18  # numbers that stay in the processor's cache through the three reductions


def feature_set(evidence: Evidence, name: str) -> Floats:
    """Returns one row of features a record. Norms are given as logarithms, as they span orders of magnitude."""
    if name == "input":
        return logarithms(input_norms(evidence))
    found = weight_features(evidence, name if name in ("balanced", "jl") else None)
    if name == "jl":
        return found["jl"]
    return logarithms(np.hstack([found[key] for key in (("layers", "weights", "input") if name == "all" else [name])]))


def input_norms(evidence: Evidence) -> Floats:
    """Returns the 1-, 2- and inf-norm of each record's gradient by its input embeddings, as (records, 3)."""

    def compute() -> Floats:
        norms = {}
        assert isinstance(evidence.models.target, ShowingWeights)
        for place, gradient in evidence.models.target.input_gradients(evidence.spans):
            norms[place] = norms_of(gradient)
            evidence.models.workspace.progress("Input gradients", len(norms), len(evidence.spans))
        return _table([norms[place] for place in range(len(norms))])

    return evidence.once("input norms", compute)


def weight_features(evidence: Evidence, extra: str | None = None) -> dict[str, Floats]:
    """Returns tables by name: `layers`, `weights` and `input` norms, and `balanced` or `jl` if asked for."""

    def compute() -> dict[str, Floats]:
        rows, models = defaultdict(list), evidence.models
        device = models.target.size().device
        assert isinstance(models.target, ShowingWeights)
        reducer = _Reducer(models.target.weight_sizes(), device, extra, models.seed)
        for done, by_input in enumerate(models.target.weight_gradients(evidence.spans, reducer.take), 1):
            for name, row in (reducer.features() | {"input": norms_of(by_input)}).items():
                rows[name].append(row.flatten())
            reducer.reset()
            models.workspace.progress("Weight gradients", done, len(evidence.spans))
        return {name: _table(table) for name, table in rows.items()}

    return evidence.once(("weight features", extra), compute)


def _table(rows: list[Tensor]) -> Floats:
    """Rows stay on their device until here, so that a GPU is not waited for after each record."""
    return torch.stack(rows).cpu().double().numpy()


def norms_of(values: Tensor) -> Tensor:
    """Returns the 1-, 2- and inf-norm, and overwrites `values`."""
    blocks = values.reshape(-1).split(_BLOCK if values.is_cpu else values.numel() or 1)
    return joined(torch.stack([_row_norms(block.abs_()) for block in blocks]))


def _row_norms(sizes: Tensor) -> Tensor:
    """Returns the three norms along the last dimension of numbers that are not negative."""
    squares = sizes.dot(sizes) if sizes.dim() == 1 else torch.linalg.vecdot(sizes, sizes)
    return torch.stack([sizes.sum(-1), squares.sqrt(), sizes.amax(-1)], -1)


def joined(norms: Tensor) -> Tensor:
    """Returns the three norms of a whole, from (parts, ..., 3) norms of its parts."""
    return torch.stack([norms[..., 0].sum(0), norms[..., 1].norm(dim=0), norms[..., 2].amax(0)], -1)


class _Reducer:
    def __init__(self, sizes: list[int], device: str, extra: str | None, seed: int) -> None:
        self._starts = np.cumsum([0, *sizes]).tolist()
        self._zeros = partial(torch.zeros, device=device)
        self._extra, self._seed = extra, seed
        self._signs: dict[int, Tensor] = {}
        self.reset()

    def reset(self) -> None:
        self._layers = self._zeros(len(self._starts) - 1, 3)
        self._chunks = self._zeros(BALANCED_CHUNKS, 3)
        self._sketch = self._zeros(JL_PARTS, JL_SIZE)

    def take(self, index: int, within: int, gradient: Tensor) -> None:
        flat, start = gradient.reshape(-1), self._starts[index] + within
        if self._extra == "jl":
            for part, offset, piece in self._pieces(flat, start):
                self._sketch[part] += self._sketched(piece, offset).to(self._sketch)
        if self._extra == "balanced":
            self._add_to_chunks(flat.abs_(), start)
        self._layers[index] = joined(torch.stack([self._layers[index], norms_of(flat).to(self._layers)]))

    def _add_to_chunks(self, sizes: Tensor, start: int) -> None:
        """Takes the rest of the chunk that is open, then all whole chunks at once, then the start of the next."""
        width = -(-self._starts[-1] // BALANCED_CHUNKS)
        first = min(-start % width, len(sizes))
        last = len(sizes) - (len(sizes) - first) % width
        pieces = sizes[None, :first], sizes[first:last].view(-1, width), sizes[None, last:]
        for at, rows in zip((0, first, last), pieces, strict=True):
            if rows.numel():
                own = self._chunks[(start + at) // width :][: len(rows)]
                own.copy_(joined(torch.stack([own, _row_norms(rows).to(own)])))

    def features(self) -> dict[str, Tensor]:
        extras = {"balanced": self._chunks, "jl": self._sketch}
        return {"layers": self._layers, "weights": joined(self._layers)} | {
            name: table for name, table in extras.items() if name == self._extra
        }

    def _pieces(self, flat: Tensor, start: int) -> list[tuple[int, int, Tensor]]:
        """Cuts a tensor where it falls among the equal parts that are sketched, into (part, offset, piece)."""
        size = -(-self._starts[-1] // JL_PARTS)
        touched = range(start // size, (start + len(flat) - 1) // size + 1)
        offsets = [max(part * size, start) for part in touched]
        return [
            (part, offset, flat[offset - start : (part + 1) * size - start])
            for part, offset in zip(touched, offsets, strict=True)
        ]

    def _sketched(self, piece: Tensor, offset: int) -> Tensor:
        """Applies a sparse Johnson-Lindenstrauss map: a dense one would be 512 times the size of the model."""
        rows = functional.pad(piece, (0, -len(piece) % JL_SIZE)).view(-1, JL_SIZE)
        if offset not in self._signs:
            signs = np.random.default_rng([self._seed, offset]).choice([-1.0, 1.0], len(rows))
            self._signs[offset] = torch.tensor(signs).to(rows)
        return self._signs[offset] @ rows


def logarithms(norms: Floats) -> Floats:
    return np.asarray(np.log(norms + 1e-12))
