"""What fine-tuning changed in a model's weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

GradientBatch = tuple[list[int], list[tuple[Tensor, Tensor]]]
"""The indices of some records, and for each update their (records, rank, width) gradients by both of its `sides`."""


@dataclass(frozen=True, repr=False)
class Changes:
    """How a target differs from its base."""

    updates: "list[Update]"
    """The changed linear layers, in the model's order."""
    changed_weights: int
    """How many numbers lie in all the weights that changed, linear layers or not."""


@dataclass(frozen=True, repr=False)
class Update:
    """A layer's change within a few input directions: (target - base) @ basis = change."""

    layer: str
    basis: Tensor  # (in, rank), orthonormal
    change: Tensor  # (out, rank)

    @property
    def size(self) -> int:
        return len(self.basis) * len(self.change)

    @cached_property
    def outputs(self) -> Tensor:
        """The output directions that changed: (out, rank), orthonormal."""
        return torch.linalg.qr(self.change)[0]  # type: ignore[no-any-return]

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The change as LoRA's B and as its A would hold it: (rank, out) and (rank, in)."""
        return self.change.T, self.outputs.T @ self.change @ self.basis.T
