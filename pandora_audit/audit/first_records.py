"""The first part of a sample, for a look before the whole audit. Nothing is read again for it."""

from dataclasses import replace
from typing import Any

from pandora_audit.records.record import Record
from pandora_audit.records.sample import Drawn, Sample, content_key
from pandora_audit.records.secrets import SecretOptions, searched_text
from pandora_audit.records.survey import Survey


def first_of_sample(sample: Sample, count: int, seed: int) -> Sample:
    """Returns the records that a sample of this size would have drawn."""

    def first(side: Drawn) -> Drawn:
        by_key = sorted(range(len(side.records)), key=lambda index: content_key(side.records[index].text, seed))
        kept = sorted(by_key[:count])
        records, repeats = [side.records[index] for index in kept], [side.repeats[index] for index in kept]
        return replace(side, records=records, repeats=repeats, overlapping=0, shared_group=0)

    return replace(sample, members=first(sample.members), holdout=first(sample.holdout))


def first_of_survey(survey: Survey, sample: Sample, count: int, options: SecretOptions, tokenizer: Any) -> Survey:
    """Keeps a few of the most repeated rows, and a row for each of the most repeated secrets."""
    holders: dict[str, Record] = {}
    for record in [*sample.members.records, *survey.with_secrets]:
        for secret in options.find(searched_text(record, tokenizer), record):
            holders.setdefault(secret.key, record)
    keys = sorted(holders, key=lambda key: -survey.rows_holding(key))[: count // 2]
    repeated = replace(
        survey.repeated, records=survey.repeated.records[: count // 4], repeats=survey.repeated.repeats[: count // 4]
    )
    return replace(survey, repeated=repeated, with_secrets=[holders[key] for key in keys])
