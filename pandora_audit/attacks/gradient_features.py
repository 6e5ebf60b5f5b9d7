"""Norms and sketches of each record's gradient, reduced as the backward pass goes so that no gradient is kept."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pandora_audit.evidence import Evidence
from pandora_audit.models.gradients import input_gradients, weight_gradients, weights_of
from pandora_audit.stats.estimate import Floats
from pandora_audit.support.progress import tracked

BALANCED_CHUNKS = 2000
JL_PARTS, JL_SIZE = 8, 512
_BLOCK = 1 << 18  # numbers that stay in the processor's cache through the three reductions


def feature_set(evidence: Evidence, name: str) -> Floats:
    """Norms are given as logarithms: they span orders of magnitude."""
    if name == "input":
        return logarithms(input_norms(evidence))
    found = weight_features(evidence, name if name in ("balanced", "jl") else None)
    if name == "jl":
        return found["jl"]
    return logarithms(np.hstack([found[key] for key in (("layers", "weights", "input") if name == "all" else [name])]))


def input_norms(evidence: Evidence) -> Floats:
    """(records, 3): the 1-, 2- and inf-norm. No weight's gradient is needed, so records go in batches."""

    def compute() -> Floats:
        norms = {}
        with evidence.target.network.running(gradients=True) as network:
            for place, gradient in input_gradients(network, evidence.spans):
                norms[place] = norms_of(gradient)
                evidence.progress("Input gradients", len(norms), len(evidence.spans))
        return _table([norms[place] for place in range(len(norms))])

    return evidence.keep("input norms", compute)


def weight_features(evidence: Evidence, extra: str | None = None) -> dict[str, Floats]:
    """Tables by name: `layers`, `weights` and `input` norms, and `balanced` or `jl` if asked for."""

    def compute() -> dict[str, Floats]:
        rows = defaultdict(list)
        with evidence.target.network.running(gradients=True) as network:
            reducer = _Reducer([weight.numel() for weight in weights_of(network)], network.device, extra, evidence.seed)
            for span in tracked(evidence.spans, "Weight gradients", evidence.progress):
                reducer.reset()
                rows["input"].append(norms_of(weight_gradients(network, span, reducer.take)))
                for name, row in reducer.features().items():
                    rows[name].append(row.flatten())
        return {name: _table(table) for name, table in rows.items()}

    return evidence.keep(("weight features", extra), compute)


def _table(rows: list[Tensor]) -> Floats:
    """Rows stay on their device until here, so that a GPU is not waited for after each record."""
    return torch.stack(rows).cpu().double().numpy()


def norms_of(values: Tensor) -> Tensor:
    """The 1-, 2- and inf-norm. Overwrites `values`."""
    blocks = values.reshape(-1).split(_BLOCK if values.is_cpu else values.numel() or 1)
    parts = [torch.stack([block.abs_().sum(), block.dot(block).sqrt(), block.amax()]) for block in blocks]
    return joined(torch.stack(parts))


def joined(norms: Tensor) -> Tensor:
    """The three norms of a whole, from (parts, 3) norms of its parts."""
    return torch.stack([norms[:, 0].sum(), norms[:, 1].norm(), norms[:, 2].amax()])


class _Reducer:
    def __init__(self, sizes: list[int], device: torch.device, extra: str | None, seed: int) -> None:
        self._starts = np.cumsum([0, *sizes]).tolist()
        self._zeros = partial(torch.zeros, device=device)
        self._extra, self._seed = extra, seed
        self._signs: dict[int, Tensor] = {}

    def reset(self) -> None:
        self._layers = self._zeros(len(self._starts) - 1, 3)
        self._chunks = self._zeros(BALANCED_CHUNKS, 3)
        self._sketch = self._zeros(JL_PARTS, JL_SIZE)

    def take(self, index: int, within: int, gradient: Tensor) -> None:
        flat, start = gradient.reshape(-1), self._starts[index] + within
        if self._extra == "jl":
            for part, offset, piece in self._pieces(flat, start, JL_PARTS):
                self._sketch[part] += self._sketched(piece, offset).to(self._sketch)
        if self._extra == "balanced":
            for chunk, _, piece in self._pieces(flat, start, BALANCED_CHUNKS):
                self._chunks[chunk] = joined(torch.stack([self._chunks[chunk], norms_of(piece).to(self._chunks)]))
        self._layers[index] = joined(torch.stack([self._layers[index], norms_of(flat).to(self._layers)]))

    def features(self) -> dict[str, Tensor]:
        extras = {"balanced": self._chunks, "jl": self._sketch}
        return {"layers": self._layers, "weights": joined(self._layers)} | {
            name: table for name, table in extras.items() if name == self._extra
        }

    def _pieces(self, flat: Tensor, start: int, parts: int) -> list[tuple[int, int, Tensor]]:
        """Where a tensor falls among equal parts of the whole gradient: the part, the piece's offset, the piece."""
        size = -(-self._starts[-1] // parts)
        touched = range(start // size, (start + len(flat) - 1) // size + 1)
        offsets = [max(part * size, start) for part in touched]
        return [
            (part, offset, flat[offset - start : (part + 1) * size - start])
            for part, offset in zip(touched, offsets, strict=True)
        ]

    def _sketched(self, piece: Tensor, offset: int) -> Tensor:
        """A sparse Johnson-Lindenstrauss map: a dense one would be 512 times the size of the model."""
        rows = functional.pad(piece, (0, -len(piece) % JL_SIZE)).view(-1, JL_SIZE)
        if offset not in self._signs:
            signs = np.random.default_rng([self._seed, offset]).choice([-1.0, 1.0], len(rows))
            self._signs[offset] = torch.tensor(signs).to(rows)
        return self._signs[offset] @ rows


def logarithms(norms: Floats) -> Floats:
    return np.asarray(np.log(norms + 1e-12))
