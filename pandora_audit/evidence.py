"""What the models say about a list of token sequences, each piece computed once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pandora_audit.models.model import Model
from pandora_audit.models.token_stats import StatsStore, TokenStats, sequence_key
from pandora_audit.records.tokens import Tokens, View
from pandora_audit.stats.estimate import Ints
from pandora_audit.support.cache import Cache
from pandora_audit.support.progress import Progress

if TYPE_CHECKING:
    from pandora_audit.models.crew import Crew
    from pandora_audit.models.gradients import Span

T = TypeVar("T")


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """Carries no labels, so nothing computed from it can depend on who is a member."""

    target: Model
    base: Model | None
    tokens: Sequence[Tokens]
    view: View
    cache: Cache
    progress: Progress
    seed: int
    crew: "Crew | None" = None
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def about(self, tokens: Sequence[Tokens], view: View | None = None) -> "Evidence":
        return replace(self, tokens=tokens, view=view or self.view)

    def viewed(self, view: View) -> "Evidence":
        return self if view == self.view else self.keep(view, lambda: replace(self, view=view))

    def keep(self, key: Hashable, compute: Callable[[], T]) -> T:
        """For work that several attacks share."""
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]  # type: ignore[no-any-return]

    @cached_property
    def places(self) -> list[Ints]:
        return [self.view.places(tokens) for tokens in self.tokens]

    @cached_property
    def spans(self) -> "list[Span]":
        return [(tokens.ids, places) for tokens, places in zip(self.tokens, self.places, strict=True)]

    @cached_property
    def texts(self) -> list[str]:
        """The scored tokens, decoded."""
        return list(self.target.tokenizer.batch_decode([ids[places].tolist() for ids, places in self.spans]))

    def stats(self, model: Model) -> list[TokenStats]:
        """Of the tokens in view."""
        pairs = zip(self.whole(model), self.places, strict=True)
        return self.keep((model, "in view"), lambda: [stats.at(places) for stats, places in pairs])

    def whole(self, model: Model) -> list[TokenStats]:
        """Of every token but the first."""

        def compute() -> list[TokenStats]:
            with model.stats(self.cache).lock():
                return self.score(model)

        return self.keep(model, compute)

    def readable(self, ids: Ints, model: Model) -> Ints:
        """A token that only the target has stands as the EOS token for another model. It is not scored."""
        from pandora_audit.models.tokenizer import foreign_ids

        if model is self.target:
            return ids
        foreign = self.keep((model, "foreign"), lambda: foreign_ids(self.target, model))
        if not len(foreign):
            return ids
        eos = self.target.tokenizer.eos_token_id
        return np.where(np.isin(ids, foreign), 0 if eos is None or eos in foreign else eos, ids)

    def score(self, model: Model) -> list[TokenStats]:
        """As `whole`, without waiting for other processes that score this model: ranks have different records."""
        store = model.stats(self.cache)
        store.refresh()
        sequences = [self.readable(tokens.sequence, model) for tokens in self.tokens]
        keys = [sequence_key(ids) for ids in sequences]
        if missing := {key: ids for key, ids in zip(keys, sequences, strict=True) if key not in store.known}:
            self._score_into(store, model, missing)
        return [store.known[key] for key in keys]

    def _score_into(self, store: StatsStore, model: Model, sequences: dict[bytes, Ints]) -> None:
        from pandora_audit.models.scoring import score

        keys, task = list(sequences), f"Scoring {model.name}"
        done, total = 0, sum(map(len, sequences.values()))
        self.progress(task, done, total)
        try:
            with model.network.running() as network:
                for place, stats in score(network, list(sequences.values())):
                    store.add(keys[place], stats)
                    done += len(stats) + 1
                    self.progress(task, done, total)
        finally:
            store.flush()

    def stats_in_fp32(self) -> list[list[TokenStats]] | None:
        """`stats` of the target and the base, free of the rounding of half precision. None where that cannot be had."""
        from pandora_audit.models.precision import can_widen, unrounded, widened
        from pandora_audit.models.scoring import score

        assert self.base
        both = []
        for model, exact in zip((self.target, self.base), unrounded(self.target, self.base), strict=True):
            if not can_widen(exact.module):
                return None
            with exact.network.running(), widened(exact.module):
                found = dict(score(exact.network, [self.readable(tokens.sequence, model) for tokens in self.tokens]))
            if exact is not model:
                exact.release()
            both.append([found[place].at(places) for place, places in enumerate(self.places)])
        return both

    def gains(self) -> list[Any]:
        """Per token in view, the target's log-probability minus the base's, or the target's alone with no base."""
        ours = self.stats(self.target)
        if self.base is None:
            return [stats.logp for stats in ours]
        return [target.logp - base.logp for target, base in zip(ours, self.stats(self.base), strict=True)]
