"""From inputs to evidence: the sample, its tokens, and the view of them that was trained."""

import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pandora_audit import health
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.evidence import Evidence
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.windows import find_windows
from pandora_audit.inference import infer_view
from pandora_audit.inputs import Inputs
from pandora_audit.models import placement
from pandora_audit.models.crew import Crew
from pandora_audit.models.tokenizer import context_length, foreign_ids
from pandora_audit.records.encoding import Encoder, candidate_encoders
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import Drawn, Sample, draw
from pandora_audit.records.tokens import Tokens, View
from pandora_audit.results import Census, Cohort, Counts, Health, RecipeUsed, Side
from pandora_audit.stats.estimate import Bools, Ints, effective_count
from pandora_audit.stats.roc import Roc
from pandora_audit.support.files import digest

LONGEST_READ = 4096
_FORMAT_PROBES = 32
_BLIND_CHARACTERS = 20_000

# Several targets share one pass over the training set.
_samples: "weakref.WeakKeyDictionary[Records, dict[str, Sample]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, repr=False)
class Entry:
    record: Record
    tokens: Tokens
    repeats: int
    member: bool

    @cached_property
    def group(self) -> str:
        """A record with no group is a group of its own."""
        return digest(self.record.text) if self.record.group is None else str(self.record.group)


class Examination:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.crew: Crew | None = None

    @cached_property
    def sample(self) -> Sample:
        inputs, options = self.inputs, self.inputs.options
        limits = options.model_dump(include={"max_members", "probe_repeated", "seed"})
        limits["max_holdout"] = options.max_holdout or max(options.max_members, 2000)
        digests = inputs.data_digests()
        reading = inputs.recipe.model_dump(
            include={"columns", "ignore", "header", "quoted", "dataset_text_field", "group"}
        )
        known = _samples.setdefault(inputs.members, {})
        key = digest(digests, repr(inputs.holdout), reading, limits)
        if key not in known:
            known[key] = draw(inputs.members, inputs.holdout, inputs.recipe, progress=inputs.progress, **limits)
        if inputs.cache.folder and not inputs.data_digests().items() <= inputs.digests.items():
            del known[key]
            raise InputError("The data changed during the audit. Run it again.")
        return known[key]

    @cached_property
    def _first_encoder(self) -> Encoder:
        return self._encoders[0]

    @cached_property
    def _encoders(self) -> list[Encoder]:
        """Usable before any weights load."""
        target, base, recipe = self.inputs.target, self.inputs.base, self.inputs.recipe
        placement.device_for(target)
        lengths = [context_length(model) for model in (target, base) if model]
        limit = min(filter(None, [*lengths, recipe.max_length or LONGEST_READ]))
        foreign = foreign_ids(target, base) if base else np.empty(0, np.int64)
        records = self.sample.members.records + self.sample.holdout.records
        return candidate_encoders({"": target.tokenizer}, recipe, records, limit=limit, foreign=foreign)

    @cached_property
    def encoder(self) -> Encoder:
        """Of the ways to write these rows out, the one under which the target best predicts the members' replies."""
        records = self.sample.members.records
        encoders = [each for each in self._encoders if not each.variant]

        def loss(encoder: Encoder) -> float:
            try:
                probes = [
                    tokens for tokens in map(encoder.encode, records[:_FORMAT_PROBES]) if len(View().places(tokens))
                ]
            except InputError:
                return np.inf
            stats = self.evidence_on(probes, View()).stats(self.inputs.target)
            return -sum(each.logp.sum() for each in stats) / sum(map(len, stats)) if stats else np.inf

        return min(encoders, key=loss) if len(encoders) > 1 else self._first_encoder

    def evidence_on(self, tokens: Sequence[Tokens], view: View) -> Evidence:
        inputs, seed = self.inputs, self.inputs.options.seed
        return Evidence(inputs.target, inputs.base, tokens, view, inputs.cache, inputs.progress, seed, self.crew)

    def entries_of(self, drawn: Drawn, encoder: Encoder, *, member: bool = True) -> list[Entry]:
        """The records that have any token to score."""
        pairs = zip(drawn.records, drawn.repeats, strict=True)
        entries = [Entry(record, encoder.encode(record), repeats, member) for record, repeats in pairs]
        return [entry for entry in entries if entry.tokens.scorable.any()]

    def _both_sides(self, encoder: Encoder) -> list[Entry]:
        entries = self.entries_of(self.sample.members, encoder)
        if not entries:
            raise InputError(f"No record of {self.inputs.members.name} has a token to score: each is under two tokens.")
        return entries + self.entries_of(self.sample.holdout, encoder, member=False)

    @cached_property
    def _first_entries(self) -> list[Entry]:
        return self._both_sides(self._first_encoder)

    @cached_property
    def candidates(self) -> list[Entry]:
        """Everything that the scoring pass reads."""
        return (
            self._first_entries
            if self.encoder.prompt_format == self._first_encoder.prompt_format
            else self._both_sides(self.encoder)
        )

    @cached_property
    def view(self) -> View:
        evidence = self.evidence_on([entry.tokens for entry in self.candidates], View())
        chats = any(entry.record.shape in ("chat", "sharegpt", "instruction") for entry in self.candidates)
        return infer_view(evidence, _labels(self.candidates), self.inputs.recipe, chats=chats)

    @cached_property
    def entries(self) -> list[Entry]:
        """The audited records: members, then holdout records, each in input order."""
        entries = [entry for entry in self.candidates if len(self.view.places(entry.tokens))]
        if not _labels(entries).any():
            raise NotMeasurableError(
                "No member has a token that carried loss. Check `loss` and `max_length` under [data]."
            )
        return entries

    @cached_property
    def evidence(self) -> Evidence:
        return self.evidence_on([entry.tokens for entry in self.entries], self.view)

    @cached_property
    def labels(self) -> Bools:
        return _labels(self.entries)

    @cached_property
    def groups(self) -> Ints:
        return group_numbers(self.entries)

    def census(self) -> Census:
        """What can be said before any weights load, assuming TRL's defaults."""
        view = View("all" if self.inputs.recipe.loss == "all" else "reply")
        members, holdout = self._counts(self._first_entries, view)
        return Census(members=members, holdout=holdout, parameters=placement.parameter_count(self.inputs.target))

    def cohort(self) -> Cohort:
        target, base, recipe = self.inputs.target, self.inputs.base, self.inputs.recipe
        losses = [
            np.array([each.loss for each in self.evidence.stats(model)]) if model else None for model in (target, base)
        ]
        # A baseline lists records in an order keyed by `secret`, which takes the whole sample to work out.
        keys = [
            hashlib.sha256(bytes([entry.member]) + entry.record.text.encode(errors="replace")).digest()
            for entry in self.entries
        ]
        secret = hashlib.sha256(b"".join(sorted(keys))).digest()
        sides = []
        for counts, chosen in zip(self._counts(self.entries, self.view), (self.labels, ~self.labels), strict=True):
            places = np.flatnonzero(chosen).tolist()
            loss, base_loss = (float(each[places].mean()) if places and each is not None else None for each in losses)
            shuffled = [hashlib.sha256(secret + keys[place]).digest() for place in places]
            sides.append(
                Side(
                    counts=counts,
                    names=[self.entries[place].record.name for place in places],
                    groups=self.groups[places].tolist(),
                    repeats=[self.entries[place].repeats for place in places],
                    shuffle=sorted(range(len(places)), key=shuffled.__getitem__),
                    loss=loss,
                    base_loss=base_loss,
                )
            )
        shapes = sorted({entry.record.shape for entry in self.entries})
        formatted = bool({"instruction", "sharegpt"} & set(shapes))
        used = RecipeUsed(
            shapes=list(shapes),
            loss="all tokens" if self.view.mask == "all" else "replies only",
            max_length=min(self.view.max_length or self.encoder.limit, self.encoder.limit),
            prompt_format=self.encoder.prompt_format if formatted else None,
            chat_template=digest(self.encoder.template) if self.encoder.template else None,
            inferred=[
                key for key in ["loss", "max_length"] + ["prompt_format"] * formatted if getattr(recipe, key) is None
            ],
            tokens_new_to_base=len(self.encoder.foreign),
        )
        return Cohort(
            members=sides[0],
            holdout=sides[1],
            recipe=used,
            fingerprint=hashlib.sha256(secret).hexdigest()[:16],
            device=str(target.source.device if target.is_live else placement.device_for(target)),
            context_auc=self._context_auc(),
        )

    def health(self, cohort: Cohort) -> Health:
        texts = [entry.record.text[:_BLIND_CHARACTERS] for entry in self.entries]
        return Health(
            checks=[
                *health.model_checks(self.evidence, self.labels, self.groups, cohort),
                *health.precision_checks(self.evidence),
                *health.data_checks(cohort.members.counts, cohort.holdout.counts),
                *health.blind_checks(texts, self.labels, self.groups, seed=self.inputs.options.seed),
            ]
        )

    def _context_auc(self) -> float | None:
        view = View("context", self.view.max_length)
        entries = [entry for entry in self.entries if len(view.places(entry.tokens))]
        labels = _labels(entries)
        if labels.all() or not labels.any():
            return None
        evidence = self.evidence_on([entry.tokens for entry in entries], view)
        scores = ATTACKS["flora" if evidence.base else "loss"].scores(evidence, labels, group_numbers(entries), {})
        return Roc.of(scores[labels], scores[~labels]).auc.value

    def _counts(self, entries: list[Entry], view: View) -> tuple[Counts, Counts]:
        def count(records: Records | None, drawn: Drawn, side: list[Entry]) -> Counts:
            tokens, window = [entry.tokens for entry in side], ExtractionOptions()
            windows = find_windows(tokens, view, window.prefix_tokens, window.suffix_tokens)
            return Counts(
                source="" if records is None else records.name,
                read=drawn.read,
                empty=drawn.empty,
                distinct=drawn.distinct,
                sampled=len(drawn.records) + drawn.overlapping + drawn.shared_group,
                overlapping=drawn.overlapping,
                shared_group=drawn.shared_group,
                unusable=len(drawn.records) - len(side),
                truncated=sum(each.unread > 0 or len(each.sequence) > (view.max_length or np.inf) for each in tokens),
                audited=len(side),
                independent=round(effective_count(group_numbers(side))) if side else 0,
                long_enough=len({each.record for each in windows}),
                tokens=sum(len(each.sequence) for each in tokens),
            )

        return (
            count(self.inputs.members, self.sample.members, [entry for entry in entries if entry.member]),
            count(self.inputs.holdout, self.sample.holdout, [entry for entry in entries if not entry.member]),
        )


def _labels(entries: list[Entry]) -> Bools:
    return np.array([entry.member for entry in entries], bool)


def group_numbers(entries: list[Entry]) -> Ints:
    """Numbers follow content, so row order changes no fold."""
    return np.unique([entry.group for entry in entries], return_inverse=True)[1]
