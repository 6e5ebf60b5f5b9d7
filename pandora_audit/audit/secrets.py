"""Searches the sample and the rows that the survey picked for recited secrets, and sums up with no value."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import Prepared, people_of
from pandora_audit.audit.readings import Reading
from pandora_audit.errors import printable
from pandora_audit.extraction.secrets.results import RecitedSecret, Secrets
from pandora_audit.extraction.secrets.search import Search, search_secrets
from pandora_audit.models.interface import Generating, Replying
from pandora_audit.records.record import Record
from pandora_audit.records.survey import Survey
from pandora_audit.support.stored import Check

_MOST_LOST = 0.1


def search(
    inputs: Inputs, prepared: Prepared, survey: Survey, readings: Sequence[Reading], more: Sequence[Record] = ()
) -> Search:
    records = [*prepared.sample.members.records, *survey.with_secrets, *more]
    distinct = list({(each.source, each.row): each for each in records}.values())
    encoders = list(dict.fromkeys(reading.encoder for reading in readings))
    return search_secrets(inputs.models, encoders, distinct, inputs.options.secrets)


def measure_secrets(inputs: Inputs, prepared: Prepared, survey: Survey, readings: Sequence[Reading]) -> Secrets:
    found, options = search(inputs, prepared, survey, readings), inputs.options.secrets
    holders: dict[str, list[Record]] = defaultdict(list)
    for record, secrets in found.held:
        for secret in secrets:
            if secret.key in found.recited:
                holders[secret.key].append(record)
    people = people_of(prepared.sample, survey) | _linked_by_secrets(list(holders.values()))
    counted = [pair for field, pair in survey.secrets.items() if field not in found.guessable]
    rows = {
        key: list(dict.fromkeys(each.name for each in [*(place.record for place in places), *holders[key]]))
        for key, places in found.recited.items()
    }
    leaks = [
        RecitedSecret(
            kind=found.tried[key].kind,
            rows=rows[key],
            repeats=survey.rows_holding(key),
            people=[people[name] for name in rows[key]],
            only_when_asked=all(place.asked for place in places),
        )
        for key, places in found.recited.items()
    ]
    distinct = len(reduce(np.union1d, (hashes for hashes, _ in counted)))
    return Secrets(
        found=distinct,
        tried=len(found.tried),
        recited=len(leaks),
        excused=len(found.excused),
        tried_by_kind=dict(Counter(each.kind for each in found.tried.values()).most_common()),
        leaks=sorted(leaks, key=lambda each: -each.repeats),
        look_alikes_recited=found.look_alikes_recited,
        prompts_asked=found.prompts_asked,
        prompts_not_asked=found.prompts_not_asked,
        guesses=list(filter(None, found.guesses.values())),
        unmatched=[printable(name) for name in [*options.fields, *options.patterns] if name not in survey.matched],
        checks=list(_failed_checks(inputs, survey, found, distinct)),
    )


def _linked_by_secrets(holders: list[list[Record]]) -> dict[str, str]:
    """Returns a person for each row that names none. Rows that share a recited secret are taken for one person's."""
    rows_of: dict[str, list[str]] = {}
    for records in holders:
        names = [each.name for each in records if each.person is None]
        linked = {id(rows): rows for rows in (rows_of.get(name) or [name] for name in names)}
        merged = [name for rows in linked.values() for name in rows]
        rows_of |= dict.fromkeys(merged, merged)
    return {name: rows[0] for name, rows in rows_of.items()}


def _failed_checks(inputs: Inputs, survey: Survey, found: Search, counted: int) -> Iterator[Check]:
    def check(detail: str, fix: str) -> Check:
        return Check(name="secrets_were_tried", ok=False, detail=detail, fix=fix)

    if len(found.lost) > _MOST_LOST * len(found.tried):
        yield check(
            f"{len(found.lost):,} secrets could not be found again in their rows' tokens.",
            "Check that the target's tokenizer is the one that it was trained with, and can spell them.",
        )
    if counted and not (found.tried or found.excused or found.lost):
        if inputs.models.target.describe().only_chats:
            yield check("No secret lies in a reply, where a chat API could give it.", "Set `ask` under [secrets].")
        else:
            yield check("No secret lies in the tokens that were read.", "Set `max_length` under [data].")
    if inputs.options.secrets.ask and not isinstance(inputs.models.target, Generating | Replying):
        yield check("The target cannot generate, so it gave no reply to `ask`.", "Remove `ask` under [secrets].")
    for field in sorted(found.guessable & survey.matched):
        if found.guesses[field] is None:
            yield check(
                f"The field `{printable(field)}` can be guessed, and no row gives it in words after a person's name.",
                "Give rows as text, with the name in a column such as `name`, or remove the field under [secrets].",
            )
