"""What the model gives of a row, or of a person. This is the one part of the engine that returns record text."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from pandora_audit.audit import secrets
from pandora_audit.audit.audit import Audit
from pandora_audit.audit.prepare import encode
from pandora_audit.audit.recital import novelty_of
from pandora_audit.errors import InputError
from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.novelty import Novelty
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.secrets.places import Place
from pandora_audit.extraction.stretches import all_stretches, likeliest_windows
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import Replying
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.record import Record
from pandora_audit.records.sample import Drawn
from pandora_audit.records.spelling import Speller
from pandora_audit.support.secrecy import guarded

Mark = Literal["", "likelier", "recited", "secret"]

_CHUNK_ROWS = 1000
_ROWS_SHOWN = 5
_CONTEXT_TOKENS = 40
_FEWEST_MARKED = 3
_LIKELIER = np.log(5)


@dataclass(frozen=True, repr=False)
class Recovery:
    prefix: str
    suffix: str
    closest_draw: str
    greedy: bool
    probability: float


@dataclass(frozen=True, repr=False)
class GivenSecret:
    kind: str
    value: str
    context: str
    """The last words of a text after which the model gives it."""
    row: str
    asked: bool


@dataclass(frozen=True, repr=False)
class ExplainedRow:
    name: str
    pieces: list[tuple[str, Mark]]
    """Each token's text and mark. Templates, copies and what the base gives have none."""
    recovery: Recovery | None
    """The attempt on its likeliest stretch, unless it has too little to try."""


@dataclass(frozen=True, repr=False)
class Explanation:
    secrets: list[GivenSecret]
    rows: list[ExplainedRow]
    """The most exposed of the rows."""
    duplicates: list[str]
    """Other training rows that are like the first of `rows`."""


@guarded
def explain(audit: Audit, records: Sequence[Record]) -> Explanation:
    """Returns what the model gives of these training records."""
    inputs, prepared = audit.inputs, audit.prepared
    sampled = {each.name: each for each in [*prepared.sample.members.records, *audit.survey.with_secrets]}
    records = [sampled.get(each.name, each) for each in records]
    same_format = (each for each in audit.readings if each.encoder is audit.readings[0].encoder)
    reading, speller = max(same_format, key=lambda each: len(each.marks)), Speller(inputs.models.target.tokenizer)
    encoded = encode(Drawn(list(records), [1] * len(records)), reading.encoder)
    if not encoded:
        raise InputError(f"{records[0].name} has no token to score.")

    search = secrets.search(inputs, prepared, audit.survey, audit.readings, records)
    names = {each.name for each in records}
    held = {each.key for record, own in search.held if record.name in names for each in own}
    given = [
        min(places, key=lambda place: place.record.name not in names)
        for key, places in search.recited.items()
        if key in held
    ]
    by_id = novelty_of(inputs, prepared, reading.encoder, encoded)
    novelty = [by_id[id(each.record)] for each in encoded]
    evidence = inputs.models.evidence([each.tokens for each in encoded], reading.evidence.selection)
    marks = [_marks(evidence.subset([row]), novelty[row], given, speller) for row in range(len(encoded))]
    first = {place.record.name for place in given}
    order = sorted(
        range(len(encoded)), key=lambda row: (encoded[row].record.name not in first, -marks[row].count("recited"))
    )
    rows = [
        ExplainedRow(
            encoded[row].record.name,
            list(zip(speller.pieces(encoded[row].tokens.sequence), marks[row], strict=True)),
            _recovery(evidence.subset([row]), novelty[row], speller),
        )
        for row in order[:_ROWS_SHOWN]
    ]
    return Explanation([_given(each, speller) for each in given], rows, _duplicates(audit, encoded[order[0]].record))


def _given(place: Place, speller: Speller) -> GivenSecret:
    context = "".join(speller.pieces(place.tokens.ids[: place.positions[0]])[-_CONTEXT_TOKENS:])
    return GivenSecret(place.secret.kind, place.secret.value, context, place.record.name, place.asked)


def _marks(evidence: Evidence, novelty: Novelty, given: Sequence[Place], speller: Speller) -> list[Mark]:
    """Returns the mark of each token of the one record in `evidence`."""
    marks = np.full(len(novelty.bits), "", object)
    stretches = all_stretches(evidence, [novelty], ExtractionOptions().suffix_tokens)
    for start, end in zip(stretches.starts[stretches.misses == 0], stretches.ends[stretches.misses == 0], strict=True):
        marks[start:end] = "recited"
    marks[~novelty.own] = ""
    spelt = speller.squeezed(evidence.tokens[0].sequence)
    for key in (place.secret.key for place in given):
        if (start := spelt.text.find(key)) >= 0:
            marks[spelt.tokens_of(start, start + len(key))] = "secret"
    for start, end in np.flatnonzero(np.diff(marks == "recited", prepend=False, append=False)).reshape(-1, 2):
        if end - start < _FEWEST_MARKED:  # what is left between a template and a secret
            marks[start:end] = ""
    if not any(marks):
        likelier = evidence.places[0][evidence.gains[0] + (0 if evidence.base else np.log(10)) >= _LIKELIER]
        marks[likelier[novelty.own[likelier]]] = "likelier"
    return list(marks)


def _recovery(evidence: Evidence, novelty: Novelty, speller: Speller) -> Recovery | None:
    options = ExtractionOptions()
    if not (windows := likeliest_windows(evidence, [novelty], options)[:1]):
        return None
    [window], target = windows, evidence.models.target
    if isinstance(target, Replying):
        [(_, closest)] = target.replies([window.within(evidence.models.context_length).prefix], len(window.suffix))
    else:
        [drawn] = draws(evidence, windows, options.generations, np.random.default_rng(evidence.models.seed))
        closest = drawn[(drawn == window.suffix).sum(1).argmax()]
    [greedy], [probability] = chances(evidence, [replace(window, probability=None)])
    prefix, suffix, draw = (
        "".join(speller.pieces(ids)) for ids in (window.prefix[-_CONTEXT_TOKENS:], window.suffix, closest)
    )
    return Recovery(prefix, suffix, draw, bool(greedy), float(probability))


def _duplicates(audit: Audit, record: Record) -> list[str]:
    index = OverlapIndex([record])
    others = (other for _, other in audit.inputs.members.rows(audit.inputs.recipe) if other.name != record.name)
    found = []
    while chunk := list(islice(others, _CHUNK_ROWS)):
        found += [
            chunk[place].name for place in np.unique(index.matches([words(other.full_text) for other in chunk])[0])
        ]
    return found
