"""Asks a model only what its store does not hold yet."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.models.interface import Remote, Scored, Scoring
from pandora_audit.models.token_stats import StatsStore, TokenStats
from pandora_audit.models.workspace import Workspace

_CHECKED_TOKENS = 256
_FEWEST_CHECKED = 8


def answers(
    model: Scoring,
    workspace: Workspace,
    keys: Sequence[bytes],
    ask: Callable[[list[int]], Scored],
    *,
    wait: bool = True,
) -> list[TokenStats]:
    """Returns the answer for each key. `ask` is given the indices of those that are wanted.

    With `wait`, processes take turns, so that none repeats another's work.
    """
    name = model.place if isinstance(model, Remote) else model.fingerprint(workspace.cache)
    owner = model if isinstance(model, Remote) else None
    store, fresh = workspace.once(
        ("token stats", name, owner), lambda: (StatsStore(workspace.cache, name), set[bytes]())
    )
    index_of = {key: index for index, key in enumerate(keys)}
    with store.lock() if wait else nullcontext():
        store.refresh()
        if isinstance(model, Remote):
            old = {key: index for key, index in index_of.items() if key in store.known and key not in fresh}
            if old and not _still_answers_so(model, store, old, ask):
                kept = {key: store.known[key] for key in fresh}
                store.clear()
                for key, stats in kept.items():
                    store.add(key, stats)
        if missing := [index for key, index in index_of.items() if key not in store.known]:
            try:
                for row, stats in ask(missing):
                    store.add(keys[missing[row]], stats)
                if isinstance(model, Remote):
                    model.check_unchanged()
            except InputError:
                if isinstance(model, Remote):  # some of these answers may be another model's
                    store.clear()
                    fresh.clear()
                raise
            finally:
                store.flush()
        fresh.update(keys if isinstance(model, Remote) else ())
    return [store.known[key] for key in keys]


def _still_answers_so(
    model: Remote, store: StatsStore, old: dict[bytes, int], ask: Callable[[list[int]], Scored]
) -> bool:
    """Asks again for a fresh random sample of what an earlier run stored."""
    keys = list(old)
    keys = [keys[index] for index in np.random.default_rng().permutation(len(keys))]
    tokens = np.cumsum([len(store.known[key]) for key in keys])
    keys = keys[: max(_FEWEST_CHECKED, int(np.searchsorted(tokens, _CHECKED_TOKENS)) + 1)]
    return all([model.is_same(stats, store.known[keys[row]]) for row, stats in ask([old[key] for key in keys])])  # noqa: C419
