"""Where `update_trace` keeps every record's gradient between folds."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pandora_audit.errors import AuditError
from pandora_audit.stats.estimate import Ints

SLAB_ROWS = 1024
BLOCK_RECORDS = 128  # worked on at a time, so that no second copy of a slab is made


class GradientStore:
    """Gradients in an unnamed temporary file, cut into slabs of a layer's width that are read one at a time.

    Memory then follows records x slab, and not records x parameters.
    """

    BYTES_A_NUMBER = 2

    def __init__(self, changes: Sequence[Tensor], records: int) -> None:
        """`changes` are (rank, width), one a layer."""
        self.changes = [slab for change in changes for slab in _slabs_of(change)]
        self._starts = np.cumsum([0] + [self.BYTES_A_NUMBER * records * slab.numel() for slab in self.changes]).tolist()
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
            self._file.seek(self._starts[index] + self.BYTES_A_NUMBER * rows.start * slab[0].numel())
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

    def read(self, places: Ints, device: torch.device | str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each slab's (places, rank, width) gradients, which the next overwrites, and its change."""
        rows, largest = self._rows[places].to(device), max(change.numel() for change in self.changes)
        stored = torch.empty(len(self._rows) * largest, dtype=torch.half)
        widened = torch.empty(len(rows) * largest, device=device)
        for index, change in enumerate(self.changes):
            slab = stored[: len(self._rows) * change.numel()].view(-1, *change.shape)
            self._file.seek(self._starts[index])
            self._file.readinto(slab.numpy().data)
            slab, scales = slab.to(device), self._scales[index].to(device)
            gradients = widened[: len(rows) * change.numel()].view(-1, *change.shape)
            for block, own in zip(gradients.split(BLOCK_RECORDS), rows.split(BLOCK_RECORDS), strict=True):
                block.copy_(slab[own]).mul_(scales[own, None, None])
            yield gradients, change.to(device)


def _slabs_of(layer: Tensor) -> Sequence[Tensor]:
    return layer.tensor_split(-(-layer.shape[-1] // SLAB_ROWS), -1) if layer.shape[-1] else []
