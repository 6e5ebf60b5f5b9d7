"""Where `update_trace` keeps every record's gradient."""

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

    Memory then follows records x slab, and not records x parameters. The file grows a block of records at a time, and
    within a block each slab's rows lie together.
    """

    BYTES_A_NUMBER = 2

    def __init__(self, changes: Sequence[Tensor]) -> None:
        """`changes` are (rank, width), one a layer."""
        self.changes = [slab for change in changes for slab in _slabs_of(change)]
        self._starts = np.cumsum([0] + [self.BYTES_A_NUMBER * slab.numel() for slab in self.changes]).tolist()
        self._scales: list[Tensor] = []  # (slabs, batch) for each batch
        self._rows = 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, gradients: Sequence[Tensor]) -> None:
        """Appends a row for each record. `gradients` are (batch, rank, width), one a layer."""
        rows = np.arange(self._rows, self._rows + len(gradients[0]))
        runs = [run for run in np.split(rows, np.flatnonzero(rows % BLOCK_RECORDS == 0)) if len(run)]
        all_scales = torch.empty(len(self.changes), len(rows))
        for index, slab in enumerate(slab for gradient in gradients for slab in _slabs_of(gradient)):
            # Scaled, so that half precision neither overflows nor underflows.
            scales = all_scales[index] = slab.abs().amax((1, 2)).clamp(min=1e-30)
            halves = (slab / scales[:, None, None]).half().contiguous().numpy()
            for run in runs:
                self._seek(index, int(run[0]))
                self._write(halves[run[0] - rows[0] :][: len(run)].data)
        self._scales.append(all_scales)
        self._rows += len(rows)

    def _seek(self, slab: int, row: int) -> None:
        block, within = divmod(row, BLOCK_RECORDS)
        start, end = self._starts[slab : slab + 2]
        self._file.seek(BLOCK_RECORDS * (block * self._starts[-1] + start) + within * (end - start))

    def _write(self, data: memoryview) -> None:
        try:
            if self._file.write(data) != data.nbytes:
                raise OSError
        except OSError:
            raise AuditError(
                f"update_trace ran out of room in {tempfile.gettempdir()} after {self._rows:,} records, each of which "
                f"takes up to {2 * self._starts[-1] / 1e6:.1f} MB. Free some space, point TMPDIR elsewhere, or lower "
                "its `coordinates` option."
            ) from None

    def read(self, wanted: Ints, device: torch.device | str = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each slab's (rows, rank, width) gradients, which the next overwrites, and its change."""
        rows, largest = torch.tensor(wanted).to(device), max((change.numel() for change in self.changes), default=0)
        stored = torch.empty(self._rows * largest, dtype=torch.half)
        widened, all_scales = torch.empty(len(rows) * largest, device=device), torch.cat(self._scales, 1).to(device)
        for index, (change, scales) in enumerate(zip(self.changes, all_scales, strict=True)):
            slab = stored[: self._rows * change.numel()].view(-1, *change.shape)
            for start in range(0, self._rows, BLOCK_RECORDS):
                self._seek(index, start)
                self._file.readinto(slab[start : start + BLOCK_RECORDS].numpy().data)
            slab = slab.to(device)
            gradients = widened[: len(rows) * change.numel()].view(-1, *change.shape)
            for block, own in zip(gradients.split(BLOCK_RECORDS), rows.split(BLOCK_RECORDS), strict=True):
                block.copy_(slab[own]).mul_(scales[own, None, None])
            yield gradients, change.to(device)


def _slabs_of(layer: Tensor) -> Sequence[Tensor]:
    return layer.tensor_split(-(-layer.shape[-1] // SLAB_ROWS), -1) if layer.shape[-1] else []
