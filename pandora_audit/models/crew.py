"""Rank 0 has the other ranks take their share of the update's gradients.

A gradient can give a record's text away, so these go through torch.distributed and never into the cache.
"""

import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, distributed

from pandora_audit.errors import AuditError
from pandora_audit.models.gradients import Span
from pandora_audit.models.model import Model
from pandora_audit.models.updates import Batch, Update, update_gradients


class Crew:
    """`models` are those that a job may name. Every rank has the same ones."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._others = range(1, distributed.get_world_size())

    def update_gradients(
        self, target: Model, updates: Sequence[Update], last: int, spans: Sequence[Span], *, strength: float
    ) -> Generator[Batch, None, None]:
        """On rank 0. Every rank works through a batch at a time, and hands it in."""
        order, size = np.argsort([places[-1] for _, places in spans], kind="stable"), len(self._others) + 1
        shares = [order[rank::size] for rank in range(size)]
        job = {"model": target.name, "layers": [each.layer for each in updates], "last": last, "strength": strength}
        changes = [(each.basis, each.change) for each in updates]
        for rank in self._others:
            own = [(torch.tensor(spans[place][0]), torch.tensor(spans[place][1])) for place in shares[rank]]
            _send(rank, job, changes + own)
        streams = {rank: _messages_from(rank) for rank in self._others}
        streams[0] = update_gradients(target, updates, last, [spans[place] for place in shares[0]], strength=strength)
        while streams:
            for rank in sorted(streams):
                if batch := next(streams[rank], None):
                    yield shares[rank][batch[0]].tolist(), batch[1]
                else:
                    del streams[rank]

    def serve(self) -> None:
        """On the other ranks, until `dismiss`."""
        for job, pairs in _messages_from(0):
            updates = [Update(layer, *pair) for layer, pair in zip(job["layers"], pairs, strict=False)]
            spans = [(ids.numpy(), places.numpy()) for ids, places in pairs[len(updates) :]]
            model = self._models[job["model"]]
            for places, gradients in update_gradients(model, updates, job["last"], spans, strength=job["strength"]):
                _send(0, places, gradients)
            _send(0, None, [])

    def dismiss(self) -> None:
        for rank in self._others:
            with suppress(AuditError):  # it owes us nothing by now
                _send(rank, None, [])


@contextmanager
def every_rank_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise AuditError("Another rank stopped, so there is no verdict. Run again: what was scored is kept.") from None


def _send(rank: int, header: Any, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """JSON and safetensors, since torch's own object messages are pickles. A header of None ends a stream."""
    tensors = {f"{index}.{side}": pair[side].contiguous() for index, pair in enumerate(pairs) for side in (0, 1)}
    parts = [json.dumps(header).encode(), save(tensors)]
    with every_rank_alive():
        distributed.send(torch.tensor([len(part) for part in parts]), rank)
        distributed.send(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), rank)


def _messages_from(rank: int) -> Iterator[tuple[Any, list[tuple[Tensor, Tensor]]]]:
    while True:
        with every_rank_alive():
            distributed.recv(sizes := torch.zeros(2, dtype=torch.long), rank)
            distributed.recv(content := torch.empty(int(sizes.sum()), dtype=torch.uint8), rank)
        header, body = (part.numpy().tobytes() for part in content.split(sizes.tolist()))
        if header == b"null":
            return
        tensors = load(body)
        yield json.loads(header), [(tensors[f"{n}.0"], tensors[f"{n}.1"]) for n in range(len(tensors) // 2)]
