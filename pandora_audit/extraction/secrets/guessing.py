"""For a field that can be guessed, such as a diagnosis: does the right name help the model to guess it?"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from pandora_audit.errors import printable
from pandora_audit.extraction.secrets.results import Guess
from pandora_audit.models.evidence import ModelPair
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.fields import map_strings
from pandora_audit.records.people import identifies
from pandora_audit.records.recipe import column_key
from pandora_audit.records.record import Record
from pandora_audit.records.secrets import SecretOptions, look_alike, squeezed, whole_words
from pandora_audit.records.spelling import Speller
from pandora_audit.records.tokens import Selection, Tokens, shared_length
from pandora_audit.stats.paired import fraction_change

_MOST_PEOPLE = 100
_MOST_CHOICES = 8
_MANY_HOLDERS = 3
_OFTEN_ALIKE = 0.05


class FieldValues:
    """One named field of some records, with one record for each person who has a value of it."""

    def __init__(self, field: str, records: Sequence[Record], options: SecretOptions, group: object) -> None:
        self.field, self._options = field, options
        self._key = column_key(field)
        self._naming = {*map(column_key, options.placeholders), column_key(group)}
        self._having = [each for each in records if each.cells.get(self._key)]
        self.names_known = any(map(self._names, self._having))

    @property
    def is_guessable(self) -> bool:
        """Whether most people share their value with several others, or any two are likely enough to share theirs."""
        holders = Counter(
            key for key, _ in {(squeezed(self._value(each)), self._person(each)) for each in self._having}
        )
        counts, people = np.array(list(holders.values())), holders.total()
        pairs_alike = (counts * (counts - 1)).sum() / max(people * (people - 1), 1)
        return bool(counts[counts >= _MANY_HOLDERS].sum() > people / 2 or pairs_alike >= _OFTEN_ALIKE)

    def guess(self, models: ModelPair, encoder: Encoder) -> Guess | None:
        """Returns None if no record has a value to guess that follows anything to swap."""
        rng, speller = np.random.default_rng(models.seed), Speller(models.target.tokenizer)
        values = list({squeezed(self._value(each)): self._value(each) for each in self._having}.values())
        written = [each for each in self._having if whole_words([self._value(each)]).search(each.full_text)]
        people = list({self._person(each): each for each in reversed(written)}.values())
        people = [people[index] for index in rng.permutation(len(people))]
        choices, sequences = min(len(values), _MOST_CHOICES), list[Tokens]()
        for record, other in zip(people, people[1:] + people[:1], strict=True) if choices > 1 else ():
            true = self._value(record)
            others = [values[i] for i in rng.choice(len(values), choices, replace=False)]
            candidates = [true, *(each for each in others if squeezed(each) != squeezed(true))][:choices]
            swapped = (self._renamed(record, other, rng), true) if self.names_known else (other, self._value(other))
            own, control = (_continued(*each, candidates, encoder, speller) for each in ((record, true), swapped))
            if own and control and not np.array_equal(own[0].ids, control[0].ids):
                sequences += own + control
            if len(sequences) == 2 * choices * _MOST_PEOPLE:
                break
        if not sequences:
            return None
        stats = replace(models, base=None).evidence(sequences, Selection()).target
        scores = np.array([each.logp.sum() for each in stats]).reshape(-1, 2, choices)  # (people, name, candidate)
        right, by_chance = (scores[:, :, 0] > scores[:, :, 1:].max(2)).T
        return Guess(
            field=printable(self.field),
            people=len(right),
            choices=choices,
            with_own_name=right.mean(),
            with_another_name=by_chance.mean(),
            advantage=fraction_change(right, by_chance, np.arange(len(right))),
            names_known=self.names_known,
        )

    def _value(self, record: Record) -> str:
        return record.cells[self._key][0]

    def _names(self, record: Record) -> dict[str, str]:
        naming = (key for key in record.cells if key in self._naming or identifies(key.rpartition(".")[2]))
        return {key: record.cells[key][0] for key in naming if key != self._key and record.cells[key]}

    def _person(self, record: Record) -> Hashable:
        return record.person or tuple(self._names(record).values()) or record.name

    def _renamed(self, record: Record, other: Record, rng: np.random.Generator) -> Record:
        """Returns the record with another's names, and look-alikes for the secrets that would identify its person."""
        swaps = {each.value: look_alike(each.value, rng) for each in self._options.find(record.full_text)}
        theirs = self._names(other)
        for key, name in self._names(record).items():
            if key in theirs:
                swaps |= {old: new for old, new in zip(name.split(), theirs[key].split(), strict=False) if len(old) > 2}
                swaps[name] = theirs[key]
        return _with_swaps(record, {old: new for old, new in swaps.items() if old not in self._value(record)})


def _with_swaps(record: Record, swaps: dict[str, str]) -> Record:
    if not swaps:
        return record
    olds = sorted(swaps, key=len, reverse=True)
    pattern = whole_words(olds)

    def swapped(text: str) -> str:
        return pattern.sub(lambda match: swaps[olds[(match.lastindex or 1) - 1]], text)

    return replace(record, parts=map_strings(record.parts, swapped))


def _continued(record: Record, value: str, candidates: list[str], encoder: Encoder, speller: Speller) -> list[Tokens]:
    """Returns the record up to and with each candidate in place of its value, or nothing if that is cut off."""
    encoded = [encoder.encode(_with_swaps(record, {value: each})).sequence for each in candidates]
    start = max(1, min(shared_length(encoded[0].tolist(), ids.tolist()) for ids in encoded[1:]))
    continued = []
    for candidate, ids in zip(map(squeezed, candidates), encoded, strict=True):
        spelt = speller.squeezed(ids)
        at = spelt.text.find(candidate, max(0, int(spelt.ends[:start][-1]) - len(candidate)))
        if at < 0 or start >= len(ids):
            return []
        # One more token tells a value from a longer one that begins with it.
        end = max(spelt.tokens_of(at, at + len(candidate)).stop, start) + 1
        continued.append(Tokens.continuing(ids[:start], ids[start:end]))
    return continued
