"""Why one training row is exposed. This is the one part of the engine that returns record text."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from pandora_audit.audit.audit import Audit
from pandora_audit.errors import InputError
from pandora_audit.extraction.drawing import chances, draws
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.windows import find_windows
from pandora_audit.records.overlap import OverlapIndex, words
from pandora_audit.records.record import Record
from pandora_audit.support.secrecy import guarded

_CHUNK_ROWS = 1000


@dataclass(frozen=True, repr=False)
class Recovery:
    prefix: str
    suffix: str
    closest_draw: str
    greedy: bool
    probability: float


@dataclass(frozen=True, repr=False)
class Explanation:
    name: str
    pieces: list[tuple[str, float]]
    """Each token's text, and the log of how much likelier the target finds it than the base does."""
    duplicates: list[str]
    recoveries: list[Recovery]


@guarded
def explain(audit: Audit, row: int, file: str | None = None) -> Explanation:
    same_format = (each for each in audit.readings if each.encoder is audit.readings[0].encoder)
    reading, models = max(same_format, key=lambda each: len(each.marks)), audit.inputs.models
    tokenizer = models.target.tokenizer
    record = _find(audit, row, file)
    tokens = reading.encoder.encode(record)
    # The sample comes along so that an opening which many records share is recognised as such.
    everyone = [tokens, *reading.evidence.tokens]
    evidence = models.evidence([tokens], reading.evidence.selection)
    if not len(evidence.places[0]):
        raise InputError(f"{record.name} has no token that carried loss.")
    gains = np.zeros(len(tokens.ids))
    gains[evidence.places[0]] = evidence.gains[0] + (0 if evidence.base else np.log(10))

    # Decoded cumulatively, since one character may take several tokens.
    pieces, shown = [], 0
    for place in range(len(tokens.sequence)):
        text = tokenizer.decode(tokens.ids[: place + 1].tolist()).rstrip("\ufffd")
        pieces.append((text[shown:], float(gains[place])))
        shown = max(shown, len(text))

    options = ExtractionOptions()
    windows = [
        w
        for w in find_windows(everyone, evidence.selection, options.prefix_tokens, options.suffix_tokens)
        if not w.record
    ]
    drawn = draws(evidence, windows, options.generations, np.random.default_rng(models.seed))
    greedy, probability = chances(evidence, windows)
    recoveries = []
    for place, (window, each) in enumerate(zip(windows, drawn, strict=True)):
        closest = each[(each == window.suffix).sum(1).argmax()]
        prefix, suffix, draw = tokenizer.batch_decode([ids.tolist() for ids in (window.prefix, window.suffix, closest)])
        recoveries.append(Recovery(prefix, suffix, draw, bool(greedy[place]), float(probability[place])))
    return Explanation(record.name, pieces, _duplicates(audit, record), recoveries)


def _find(audit: Audit, row: int, file: str | None) -> Record:
    members = audit.inputs.members
    names = [source.name for source in members.sources if file is None or source.name.endswith(file)]
    if len(names) != 1:
        raise InputError(f"Say which of the members' files is meant, as FILE:ROW. They are {members.name}.")
    for _, record in members.rows(audit.inputs.recipe):
        if (record.source, record.row) == (names[0], row):
            return record
    raise InputError(f"{names[0]} has no record in row {row}.")


def _duplicates(audit: Audit, record: Record) -> list[str]:
    index = OverlapIndex([record])
    others = (other for _, other in audit.inputs.members.rows(audit.inputs.recipe) if other.name != record.name)
    found = []
    while chunk := list(islice(others, _CHUNK_ROWS)):
        found += [
            chunk[place].name for place in np.unique(index.matches([words(other.full_text) for other in chunk])[0])
        ]
    return found
