"""What fine-tuning changed in one linear layer."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

GradientBatch = tuple[list[int], list[tuple[Tensor, Tensor]]]
"""The indices of some records, and for each update their (records, rank, width) gradients by both of its `sides`."""


@dataclass(frozen=True, repr=False)
class Update:
    """A layer's change within a few input directions: (target - base) @ basis = change."""

    layer: str
    basis: Tensor  # (in, rank), orthonormal
    change: Tensor  # (out, rank)

    @cached_property
    def outputs(self) -> Tensor:
        """The output directions that changed: (out, rank), orthonormal."""
        return torch.linalg.qr(self.change)[0]  # type: ignore[no-any-return]

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The change as LoRA's B and as its A would hold it: (rank, out) and (rank, in)."""
        return self.change.T, self.outputs.T @ self.change @ self.basis.T
