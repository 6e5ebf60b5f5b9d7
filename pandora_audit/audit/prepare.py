"""The first step of an audit: draw the sample and tokenize it. No weights load here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pandora_audit.audit.first_records import first_of_sample, first_of_survey
from pandora_audit.audit.inputs import Inputs
from pandora_audit.errors import InputError
from pandora_audit.records.distilled import Distilled
from pandora_audit.records.encoding import Encoder, candidate_encoders
from pandora_audit.records.recipe import column_key
from pandora_audit.records.record import Record
from pandora_audit.records.sample import Drawn, Sample, draw
from pandora_audit.records.survey import Survey, survey
from pandora_audit.records.tokens import Tokens
from pandora_audit.stats.estimate import Bools, Ints
from pandora_audit.support.files import digest

LONGEST_READ = 16_384
_TOKENIZING = {"loss", "max_length", "truncation_mode", "prompt_format", "chat_template"}  # no concern of the sample


@dataclass(frozen=True, repr=False)
class EncodedRecord:
    record: Record
    tokens: Tokens
    repeats: int
    member: bool
    group: str
    """A record with no group is a group of its own."""


@dataclass(frozen=True, repr=False)
class Prepared:
    sample: Sample
    encoders: list[Encoder]
    """Each way in which the rows may have been turned into tokens, the most usual first."""
    base_verified: bool

    def encoded(self, encoder: Encoder) -> list[EncodedRecord]:
        """Returns the members, then the holdout records."""
        return encode(self.sample.members, encoder) + encode(self.sample.holdout, encoder, member=False)


def prepare(inputs: Inputs) -> Prepared:
    sample, models, recipe = draw_sample(inputs), inputs.models, inputs.recipe
    if distilled := models.target.describe().distilled:
        sample = replace(sample, holdout=_without_text_of(distilled, sample.holdout))
    models.target.size()  # a model that cannot run is refused here
    foreign = models.foreign(models.base or models.target)
    tokenizers = {"": models.target.tokenizer, **models.target.tokenizer_variants}
    records = sample.members.records + sample.holdout.records
    encoders = candidate_encoders(tokenizers, recipe, records, limit=recipe.max_length or LONGEST_READ, foreign=foreign)
    if not encode(sample.members, encoders[0]):
        raise InputError(f"No record of {inputs.members.name} has a token to score: each is under two tokens.")
    return Prepared(sample, encoders, models.target.verify_base(inputs.cache))


def _without_text_of(distilled: Distilled, holdout: Drawn) -> Drawn:
    """A student has learned the text that it was fitted on, so against that the members would not stand out."""
    kept = [index for index, each in enumerate(holdout.records) if not distilled.holds(each.full_text)]
    records, repeats = [holdout.records[index] for index in kept], [holdout.repeats[index] for index in kept]
    return replace(
        holdout, records=records, repeats=repeats, overlapping=holdout.overlapping + len(holdout.records) - len(kept)
    )


def draw_sample(inputs: Inputs) -> Sample:
    """Returns the sample, which several targets share so that the training set is read once."""
    options, workspace = inputs.options, inputs.models.workspace
    if inputs.whole:
        return first_of_sample(draw_sample(inputs.whole), options.max_members, options.seed)
    limits = options.model_dump(include={"max_members", "seed"})
    limits["max_holdout"] = options.holdout_size

    def read() -> Sample:
        sample = draw(inputs.members, inputs.holdout, inputs.recipe, progress=workspace.progress, **limits)
        _check_data_unchanged(inputs)
        _check_secret_columns(inputs, sample)
        return sample

    return workspace.once(_data_key(inputs, "sample", limits), read)


def take_survey(inputs: Inputs, sample: Sample) -> Survey:
    """Returns what is repeated in the whole training set. Several targets share it."""
    options, target, records = inputs.options, inputs.models.target, sample.members.records
    if inputs.whole:
        whole = draw_sample(inputs.whole)
        return first_of_survey(
            take_survey(inputs.whole, whole), whole, options.max_members, options.secrets, target.tokenizer
        )
    limits = options.model_dump(include={"probe_repeated", "seed"})
    decoder = target.tokenizer_fingerprint(inputs.cache) if any(each.shape == "tokens" for each in records) else None

    def read() -> Survey:
        progress = inputs.models.workspace.progress
        found = survey(
            inputs.members, inputs.recipe, records, options.secrets, target.tokenizer, progress=progress, **limits
        )
        _check_data_unchanged(inputs)
        return found

    key = _data_key(inputs, "survey", limits, id(sample.members), options.secrets.model_dump(), decoder)
    return inputs.models.workspace.once(key, read)


def _data_key(inputs: Inputs, *settings: object) -> str:
    reading = inputs.recipe.model_dump(exclude=_TOKENIZING), inputs.recipe.kept
    return digest(inputs.data_digests(), repr(inputs.members), repr(inputs.holdout), reading, settings)


def _check_data_unchanged(inputs: Inputs) -> None:
    if inputs.cache.folder and not inputs.data_digests().items() <= inputs.digests.items():
        raise InputError("The data changed during the audit. Run it again.")


def _check_secret_columns(inputs: Inputs, sample: Sample) -> None:
    secrets = inputs.options.secrets
    named = {"secrets.fields": secrets.fields, "secrets.ask": secrets.placeholders}
    if missing := [
        f"No row of {inputs.members.name} has a value in a column `{name}`, which `{setting}` names."
        for setting, names in named.items()
        for name in names
        if column_key(name) not in sample.members.filled_cells
    ]:
        raise InputError(*missing)


def people_of(sample: Sample, found: Survey | None = None) -> dict[str, str]:
    """Returns, for the name of each examined row, that of its person's first row. No id is given away so."""
    records = sample.members.records + sample.holdout.records
    records += found.repeated.records + found.with_secrets if found else []
    first: dict[int, str] = {}
    return {
        each.name: each.name if each.person is None else first.setdefault(each.person, each.name) for each in records
    }


def encode(drawn: Drawn, encoder: Encoder, *, member: bool = True) -> list[EncodedRecord]:
    """Returns the records that have any token to score."""
    encoded = [
        EncodedRecord(
            record,
            encoder.encode(record),
            repeats,
            member,
            _group_of(record),
        )
        for record, repeats in zip(drawn.records, drawn.repeats, strict=True)
    ]
    return [each for each in encoded if each.tokens.scorable.any()]


def _group_of(record: Record) -> str:
    """Records with no group that differ only in details, such as their label, move as one."""
    return digest(record.full_text) if record.group is None else str(record.group)


def labels_of(records: Sequence[EncodedRecord]) -> Bools:
    return np.array([each.member for each in records], bool)


def groups_of(records: Sequence[EncodedRecord], *, by_person: bool = False) -> Ints:
    """Returns each record's group as a number. Numbers follow content, so the order of the rows changes no fold."""
    names = [str(each.record.person) if by_person and each.record.person else each.group for each in records]
    return np.unique(names, return_inverse=True)[1]
