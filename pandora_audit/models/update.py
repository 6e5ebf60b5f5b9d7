"""What fine-tuning changed in a model's weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_NONE = torch.empty(0, dtype=torch.long)

GradientBatch = tuple[list[int], list[tuple[Tensor, Tensor]]]
"""The indices of some records, and for each update that is read their (records, rank, width) gradients by `sides`."""


@dataclass(frozen=True, repr=False)
class Changes:
    """How a target differs from its base."""

    updates: list[Update]
    """The changed linear layers and experts, in the model's order."""
    changed_weights: int
    """How many numbers lie in all the weights that changed, linear layers or not."""


@dataclass(frozen=True, repr=False, eq=False)
class Update:
    """A layer's change within a few input directions: (target - base) @ basis = change."""

    layer: str
    expert: int | None
    """Which expert this is, if the layer holds them all in one weight."""
    basis: Tensor  # (in, rank), orthonormal
    change: Tensor  # (out, rank)
    read: tuple[Tensor, Tensor] = (_NONE, _NONE)
    """The indices of the outputs and of the inputs at which gradients are wanted."""

    @property
    def weights_read(self) -> int:
        """How many of the layer's weights lead to the outputs that are read."""
        return len(self.basis) * len(self.read[0])

    @property
    def is_read(self) -> bool:
        return any(map(len, self.read))

    @cached_property
    def outputs(self) -> Tensor:
        """The output directions that changed: (out, rank), orthonormal."""
        return torch.linalg.qr(self.change)[0]  # type: ignore[no-any-return]

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The change as LoRA's B and as its A would hold it: (rank, outputs read) and (rank, inputs read)."""
        return self.change[self.read[0]].T, self.outputs.T @ self.change @ self.basis[self.read[1]].T
