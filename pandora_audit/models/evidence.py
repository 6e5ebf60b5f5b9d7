"""The scoring pass: what a target and its base say about each token of some records."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pandora_audit.models.answers import answers
from pandora_audit.models.first_choices import row_of, unasked
from pandora_audit.models.interface import OnlyWriting, Scored, Scoring, Span
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.token_stats import TokenStats, sequence_key
from pandora_audit.models.vocabulary import foreign_ids
from pandora_audit.models.workspace import Workspace
from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.stats.estimate import Floats, Ints
from pandora_audit.support.files import digest


@dataclass(frozen=True, repr=False)
class ModelPair:
    """A target, the model that it is compared with, and how both are run."""

    target: Scoring
    base: Scoring | None
    workspace: Workspace
    options: ModelOptions
    seed: int

    def evidence(
        self, tokens: Sequence[Tokens], selection: Selection, asking: Sequence[Ints] | None = None
    ) -> Evidence:
        """Scores these records with both models. Sequences that were scored before come from the cache.

        A target that only writes is asked about the positions in `asking`, which are by default all that are selected.
        """
        sequences = [each.sequence for each in tokens]
        if self.only_writes:
            target_all = self._written(sequences, list(map(selection.places, tokens)) if asking is None else asking)
        else:
            target_all = self.score(self.target, sequences)
        return Evidence(self, tokens, selection, target_all, self.score(self.base, sequences) if self.base else None)

    @property
    def only_writes(self) -> bool:
        return isinstance(self.target, OnlyWriting)

    def _written(self, sequences: Sequence[Ints], asking: Sequence[Ints]) -> list[TokenStats]:
        owners = [record for record, positions in enumerate(asking) for _ in positions]
        positions = [int(at) for own in asking for at in own]
        found = [unasked(len(ids) - 1) for ids in sequences]
        rows = self.first_choices([sequences[record] for record in owners], positions, shown=True)
        for record, at, row in zip(owners, positions, rows, strict=True):
            found[record].table[at - 1] = row.table[0]
        return found

    def first_choices(
        self, sequences: Sequence[Ints], positions: Sequence[int], *, shown: bool = False
    ) -> list[TokenStats]:
        """Returns a row for one position of each sequence, from a target that only writes."""
        target = self.target
        assert isinstance(target, OnlyWriting)

        def ask(wanted: list[int]) -> Scored:
            choices = target.first_choices([sequences[i] for i in wanted], [positions[i] for i in wanted])
            for row, choice in enumerate(choices):
                yield row, row_of(choice)
                if shown:
                    self.workspace.progress(f"Prompting {target.name}", row + 1, len(wanted))

        # Keys of prefixes would let someone with the cache work a record out token by token.
        keys = [sequence_key(np.append(ids, at)) for ids, at in zip(sequences, positions, strict=True)]
        return answers(target, self.workspace, keys, ask)

    def notices(self) -> list[str]:
        return [*self.target.notices(), *(self.base.notices() if self.base else [])]

    @property
    def context_length(self) -> int | None:
        return min(
            filter(None, (model.size().context_length for model in (self.target, self.base) if model)), default=None
        )

    def score(self, model: Scoring, sequences: Sequence[Ints], *, wait: bool = True) -> list[TokenStats]:
        """Returns each sequence's statistics. With `wait`, processes take turns, so none repeats another's work."""

        def from_store(windows: list[Ints]) -> list[TokenStats]:
            def ask(wanted: list[int]) -> Scored:
                return self._scored(model, [windows[index] for index in wanted])

            return answers(model, self.workspace, list(map(sequence_key, windows)), ask, wait=wait)

        return self.in_windows(model, sequences, from_store)

    def in_windows(
        self, model: Scoring, sequences: Sequence[Ints], score: Callable[[list[Ints]], list[TokenStats]]
    ) -> list[TokenStats]:
        """Scores sequences of any length. One that outgrows the context goes in windows that overlap by half."""
        size = self.context_length or max(map(len, sequences), default=2)
        starts = [range(0, max(len(ids) - size + size // 2, 1), size // 2) for ids in sequences]
        windows = [ids[start : start + size] for ids, own in zip(sequences, starts, strict=True) for start in own]
        scored = iter(score([self.readable(ids, model) for ids in windows]))
        overlap = size - size // 2 - 1  # rows that the window before has given already
        tables = [[next(scored).table[overlap * bool(start) :] for start in own] for own in starts]
        return [TokenStats(parts[0] if len(parts) == 1 else np.concatenate(parts)) for parts in tables]

    def _scored(self, model: Scoring, sequences: list[Ints]) -> Scored:
        task, done, total = f"Scoring {model.name}", 0, sum(map(len, sequences))
        self.workspace.progress(task, done, total)
        for index, stats in model.score(sequences):
            yield index, stats
            done += len(stats) + 1
            self.workspace.progress(task, done, total)

    def foreign(self, model: Scoring) -> Ints:
        """Returns the target's tokens that `model` lacks."""
        if model is self.target:
            return np.empty(0, np.int64)
        return self.workspace.once(
            ("foreign ids", self.target, model), lambda: foreign_ids(self.target, model, self.workspace.cache)
        )

    def readable(self, ids: Ints, model: Scoring) -> Ints:
        """Returns `ids` with an EOS in place of each token that `model` lacks. Those positions are never scored."""
        if not len(foreign := self.foreign(model)):
            return ids
        eos = self.target.tokenizer.eos_token_id
        return np.where(np.isin(ids, foreign), 0 if eos is None or eos in foreign else eos, ids)


@dataclass(frozen=True, repr=False, eq=False)
class Evidence:
    """Scored records. It carries no labels, so nothing computed from it can depend on who is a member."""

    models: ModelPair
    tokens: Sequence[Tokens]
    selection: Selection
    target_all: list[TokenStats]
    """For each record, the target's statistics of every token after the first, whether selected or not.

    They are NaN for a record that an early round has not scored.
    """
    base_all: list[TokenStats] | None

    def once[T](self, name: Hashable, compute: Callable[[], T]) -> T:
        """Computes features of the target that several attacks share, once for these tokens."""
        content = [sequence_key(np.concatenate(span)).hex() for span in self.spans]
        return self.models.workspace.once((name, self.models.target, self.models.seed, digest(content)), compute)

    def selecting(self, selection: Selection) -> Evidence:
        """Returns the same records with other tokens selected."""
        return self if selection == self.selection else replace(self, selection=selection)

    def subset(self, records: Iterable[int]) -> Evidence:
        kept = list(records)
        base_all = None if self.base_all is None else [self.base_all[index] for index in kept]
        tokens, target_all = [self.tokens[index] for index in kept], [self.target_all[index] for index in kept]
        return replace(self, tokens=tokens, target_all=target_all, base_all=base_all)

    def truncated(self) -> Evidence:
        """Returns the records as they would be had the selection's cut-off been stated, with nothing after it."""
        end = self.selection.max_length
        tokens = [Tokens(each.ids[:end], each.reply[:end], each.scorable[:end]) for each in self.tokens]

        def shortened(stats: list[TokenStats]) -> list[TokenStats]:
            return [TokenStats(each.table[: len(own.sequence) - 1]) for each, own in zip(stats, tokens, strict=True)]

        base_all = self.base_all and shortened(self.base_all)
        return replace(self, tokens=tokens, target_all=shortened(self.target_all), base_all=base_all)

    def against(self, reference: Scoring) -> Evidence:
        """Returns the same records with `reference` in the base's place."""
        models = replace(self.models, base=reference)
        return replace(self, models=models, base_all=models.score(reference, [each.sequence for each in self.tokens]))

    def in_fp32(self) -> Evidence:
        """Returns the same records scored again, free of the rounding of lower precision."""
        models = self.models

        def rescored(model: Scoring) -> list[TokenStats]:
            def exactly(windows: list[Ints]) -> list[TokenStats]:
                return [stats for _, stats in sorted(model.score_exactly(windows, models.target))]

            return models.in_windows(model, [each.sequence for each in self.tokens], exactly)

        return replace(
            self, target_all=rescored(models.target), base_all=rescored(models.base) if models.base else None
        )

    @cached_property
    def places(self) -> list[Ints]:
        """For each record, the positions of its selected tokens."""
        return [self.selection.places(tokens) for tokens in self.tokens]

    @cached_property
    def target(self) -> list[TokenStats]:
        """For each record, the target's statistics of the selected tokens."""
        return list(map(TokenStats.at, self.target_all, self.places, strict=True))

    @cached_property
    def base(self) -> list[TokenStats]:
        """For each record, the base's statistics of the selected tokens. The list is empty with no base."""
        return list(map(TokenStats.at, self.base_all or [], self.places, strict=False))

    @cached_property
    def gains(self) -> list[Floats]:
        """For each selected token, the target's log-probability minus the base's, or the target's with no base."""
        if not self.base:
            return [stats.logp for stats in self.target]
        return [target.logp - base.logp for target, base in zip(self.target, self.base, strict=True)]

    @property
    def shift(self) -> float:
        """The root mean square of the `gains`, which says how far fine-tuning has moved the model."""
        return float(np.sqrt(np.nanmean(np.concatenate(self.gains) ** 2)))

    @property
    def is_untrained(self) -> bool:
        """Whether the selected tokens are less likely than under the base. Training raises whatever it trains."""
        return bool(self.base) and sum(float(each.sum()) for each in self.gains) < 0

    @cached_property
    def spans(self) -> list[Span]:
        """Each record's ids and selected positions, cut to one context's length around where the selection begins."""
        spans, size = [], self.models.context_length or np.iinfo(np.int32).max
        for tokens, places in zip(self.tokens, self.places, strict=True):
            start = max(0, min(int(places[0]) - size // 2, int(places[-1]) + 1 - size))
            spans.append((tokens.ids[start : start + size], places[places < start + size] - start))
        return spans

    @cached_property
    def text(self) -> list[str]:
        """For each record, its selected tokens, decoded."""
        selected = [tokens.ids[places].tolist() for tokens, places in zip(self.tokens, self.places, strict=True)]
        return list(self.models.target.tokenizer.batch_decode(selected))
