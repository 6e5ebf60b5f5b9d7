"""Which parts of the update `update_trace` reads, within a fixed number of coordinates for each record."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pandora_audit.attacks.gradient_store import GradientStore
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.update import Update

_LARGE_SHIFT = 3.0  # nats
_WEIGHTS_A_COORDINATE = 2000
_DISK_BYTES = 16 * 10**9
_FEWEST_LAYERS = 8
_FEWEST_OUTPUTS = 1024  # whitening needs many outputs of a layer at once, so fewer layers beat thinner ones

_Read = tuple[Update, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Reach:
    """The options of `update_trace`, with defaults for a slight update of a small model."""

    strength: float = 0.35
    rank: int = 32
    depth: float = 1 / 3
    coordinates: int = 750_000
    whole_layers: bool = False

    @classmethod
    def suiting(cls, evidence: Evidence) -> Reach:
        """Returns the reach for this model and update. The update is judged by its outputs, and by no label.

        A large update spends its leading directions and last layers on what all records share, such as a template.
        Single records then show in weaker directions and earlier layers, and only near the trained weights.
        """
        reach = cls(strength=0.7, rank=128, depth=1) if evidence.shift > _LARGE_SHIFT else cls()
        wanted = evidence.models.target.size().parameters // _WEIGHTS_A_COORDINATE
        affordable = _DISK_BYTES // (GradientStore.BYTES_A_NUMBER * len(evidence.tokens))
        return replace(reach, coordinates=max(reach.coordinates, min(wanted, affordable)))

    def marked(self, updates: list[Update]) -> list[Update]:
        """Returns the updates with `read` set. The trace is clearest in the last, and the backward pass ends sooner."""
        last = updates[-max(_FEWEST_LAYERS, round(self.depth * len(updates))) :]
        sizes = np.cumsum([update.change.numel() + update.basis.numel() for update in reversed(last)])
        fitting = max(1, int((sizes <= self.coordinates).sum()))
        whole = self.whole_layers or sizes[-1] <= self.coordinates
        read = dict(map(_whole, last[-fitting:]) if whole else self._thinned(last))
        return [replace(update, read=read.get(update, update.read)) for update in updates]

    def _thinned(self, updates: list[Update]) -> Iterator[_Read]:
        """Yields some outputs of the layers, and spends on their inputs, which say less, only what is left."""
        most = self._most_outputs(updates)
        # A layer with a wide input, such as an MLP's second, shows the least for its coordinates.
        usual = np.median([len(update.basis) for update in updates])
        chosen: dict[Update, Tensor] = {}
        left = self.coordinates
        last_first = updates[::-1]
        for update in sorted(last_first, key=lambda each: len(each.basis) > usual):
            outputs, rank = update.change.shape
            count = min(outputs, most, left // rank if chosen else max(rank, left // rank))
            if count >= min(outputs, rank):
                chosen[update], left = _quietest(update, count), left - count * rank
        for update, outputs_read in chosen.items():
            inputs = len(update.basis) if update.basis.numel() <= left else 0
            left -= inputs * update.basis.shape[1]
            yield update, (outputs_read, torch.arange(inputs))

    def _most_outputs(self, updates: list[Update]) -> int:
        """Returns the most outputs that every layer can have read."""
        outputs, ranks = np.array([update.change.shape for update in updates]).T
        counts = np.arange(_FEWEST_OUTPUTS, outputs.max() + _FEWEST_OUTPUTS, 64)
        fits = np.minimum(counts[:, None], outputs) @ ranks <= self.coordinates
        return int(counts[fits].max(initial=_FEWEST_OUTPUTS))


def _whole(update: Update) -> _Read:
    return update, (torch.arange(len(update.change)), torch.arange(len(update.basis)))


def _quietest(update: Update, count: int) -> Tensor:
    """Returns the outputs that changed least. Those that changed most hold what all records share."""
    return torch.sort(update.change.norm(dim=1).argsort()[:count]).values
