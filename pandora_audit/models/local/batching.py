"""Batches of similar length, which shrink when memory runs out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pandora_audit.errors import AuditError
from pandora_audit.models.local.held import HeldWeight
from pandora_audit.models.local.network import Network, agree
from pandora_audit.models.local.placement import return_memory
from pandora_audit.stats.estimate import Ints

_SHARED_BY = 8
_CHECKED_TOKENS = 256
_ALIKE = 0.8


def batch_tokens(device: torch.device) -> int:
    """A CPU is fastest while a batch's activations stay in its cache; a GPU needs far more to stay busy."""
    return 1024 if device.type == "cpu" else 16_384


def in_batches[T](
    lengths: Sequence[int], budget: int, work: Callable[[list[int]], T], switch: int | None = None
) -> Iterator[tuple[list[int], T]]:
    """Calls `work` on the places of sequences that pad to at most `budget` tokens.

    Ties in length are shuffled, so that members and holdout records meet the same batch shapes and rounding.
    No sequence is padded across the length `switch`. If one record alone is too much for a backward pass, its
    activations wait in the host's memory.
    """
    order = np.lexsort((np.random.default_rng(0).random(len(lengths)), -np.array(lengths))).tolist()
    done = 0
    saving: Any = nullcontext()
    while done < len(order):
        longest = max(lengths[order[done]], 1)
        batch = order[done : done + max(1, budget // longest)]
        # A quarter of the budget keeps a device nearly as busy, so past that a much shorter sequence is not padded.
        batch = batch[: max(1, budget // 4 // longest, sum(lengths[place] >= _ALIKE * longest for place in batch))]
        batch = [place for place in batch if not switch or (lengths[place] > switch) == (longest > switch)]
        try:
            with saving:
                result = work(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1 and isinstance(saving, nullcontext) and torch.is_grad_enabled():
                saving = saved_tensors_hooks(_to_host, lambda saved: saved[0].to(saved[1]))
            elif len(batch) == 1:
                raise AuditError(
                    f"Out of memory on one record of {longest} tokens. Lower `data.max_length`, or use a larger device."
                ) from None
        else:
            yield batch, result
            done += len(batch)
            continue
        budget = len(batch) // 2 * longest
        return_memory()


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    """Moves an activation off the device until the backward pass needs it. Weights stay where they are."""
    is_weight = isinstance(tensor, HeldWeight | torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)
    return tensor if is_weight else tensor.detach().cpu(), tensor.device


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def by_opening(network: Network, sequences: Sequence[Ints], least: int) -> Iterator[tuple[int, list[int]]]:
    """Yields groups of indices, each with the length of an opening that need be run only once.

    The token after that opening is shared too, and is not a sequence's last.
    """
    groups = defaultdict(list)
    for place, ids in enumerate(sequences):
        groups[ids[:least].tobytes() if len(ids) > least else None].append(place)
    rest = []
    for start, places in groups.items():
        if start is None or len(places) < _SHARED_BY or not network.resumes:
            rest += places
            continue
        shortest = min(len(sequences[place]) for place in places)
        openings = np.stack([sequences[place][: shortest - 1] for place in places])
        shared = int((openings == openings[0]).all(0).cumprod().sum()) - 1
        if _resumes_exactly(network, max((sequences[place] for place in places), key=len), shared):
            yield shared, places
        else:
            rest += places
    if rest:
        yield 0, rest


@torch.no_grad()
def _resumes_exactly(network: Network, ids: Ints, shared: int) -> bool:
    """Returns whether going on from the opening gives this real record the states that one pass gives it."""
    whole = torch.tensor(ids[None, : shared + _CHECKED_TOKENS])
    resumed = network.resume(whole[:, shared:], network.resume(whole[:, :shared])[1])[0]
    return agree(resumed, network.hidden(whole)[:, shared:])


def padded(sequences: Sequence[Ints]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True)
