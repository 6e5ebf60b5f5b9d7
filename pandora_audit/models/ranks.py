"""Rank 0 has the other ranks take their share of the update's gradients.

A gradient can give a record's text away, so these go through torch.distributed and never into the cache.
"""

import datetime
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, distributed

from pandora_audit.errors import AuditError
from pandora_audit.models.interface import ShowingWeights, Span
from pandora_audit.models.update import GradientBatch, Update

_LONGEST_WAIT = datetime.timedelta(hours=12)


class Ranks:
    """The processes that torchrun started. Use it in a `with` block."""

    def __enter__(self) -> Ranks:
        distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._others = range(1, self.size)
        return self

    def __exit__(self, *_: object) -> None:
        distributed.destroy_process_group()

    def wait_for_all(self) -> None:
        with _every_rank_alive():
            distributed.barrier()

    def update_gradients(
        self, target: Any, updates: Sequence[Update], spans: Sequence[Span], *, strength: float
    ) -> Generator[GradientBatch]:
        """On rank 0, yields what `target.update_gradients` would, with every rank working on its share."""
        order, size = np.argsort([places[-1] for _, places in spans], kind="stable"), self.size
        shares = [order[rank::size] for rank in range(size)]
        job = {"model": target.name, "layers": [(each.layer, each.expert) for each in updates], "strength": strength}
        changes = [pair for each in updates for pair in ((each.basis, each.change), each.read)]
        for rank in self._others:
            own = [(torch.tensor(spans[place][0]), torch.tensor(spans[place][1])) for place in shares[rank]]
            _send(rank, job, changes + own)
        streams = {rank: _messages_from(rank) for rank in self._others}
        streams[0] = target.update_gradients(updates, [spans[place] for place in shares[0]], strength=strength)
        while streams:
            for rank in sorted(streams):
                if batch := next(streams[rank], None):
                    yield shares[rank][batch[0]].tolist(), batch[1]
                else:
                    del streams[rank]

    def serve(self, models: Mapping[str, ShowingWeights]) -> None:
        """On the other ranks, takes gradients of the model that rank 0 names, until it calls `dismiss`."""
        for job, pairs in _messages_from(0):
            parts = zip(job["layers"], pairs[::2], pairs[1::2], strict=False)
            updates = [Update(layer, expert, basis, change, read) for (layer, expert), (basis, change), read in parts]
            spans = [(ids.numpy(), places.numpy()) for ids, places in pairs[2 * len(updates) :]]
            model = models[job["model"]]
            for places, gradients in model.update_gradients(updates, spans, strength=job["strength"]):
                _send(0, places, gradients)
            _send(0, None, [])

    def dismiss(self) -> None:
        for rank in self._others:
            with suppress(AuditError):  # it owes us nothing by now
                _send(rank, None, [])


@contextmanager
def _every_rank_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise AuditError("Another rank stopped, so there is no verdict. Run again: what was scored is kept.") from None


def _send(rank: int, header: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Sends JSON and safetensors, since torch's own object messages are pickles. A header of None ends a stream."""
    tensors = {
        f"{index}.{side}": pair[side].contiguous().clone() for index, pair in enumerate(pairs) for side in (0, 1)
    }
    parts = [json.dumps(header).encode(), save(tensors)]
    with _every_rank_alive():
        distributed.send(torch.tensor([len(part) for part in parts]), rank)
        distributed.send(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), rank)


def _messages_from(rank: int) -> Iterator[tuple[Any, list[tuple[Tensor, Tensor]]]]:
    while True:
        with _every_rank_alive():
            distributed.recv(sizes := torch.zeros(2, dtype=torch.long), rank)
            distributed.recv(content := torch.empty(int(sizes.sum()), dtype=torch.uint8), rank)
        header, body = (part.numpy().tobytes() for part in content.split(sizes.tolist()))
        if header == b"null":
            return
        tensors = load(body)
        yield json.loads(header), [(tensors[f"{n}.0"], tensors[f"{n}.1"]) for n in range(len(tensors) // 2)]
