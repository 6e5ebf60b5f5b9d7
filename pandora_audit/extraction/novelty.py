"""How much each token of a record tells that could not have been known without the record.

A token is worth the bits that it costs the better of two guessers: the base, and someone who knows the templates of
the training set. It is worth nothing if it is the base's first choice, repeats words of the record, or is public.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pandora_audit.models.evidence import Evidence
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.records.spelling import Speller, Spelt
from pandora_audit.records.survey import FEWEST_TEMPLATE_ROWS, TEMPLATE_SHARE
from pandora_audit.records.tally import Hashes
from pandora_audit.stats.estimate import Bools, Floats, Ints

_TEMPLATE_ORDERS = (1, 2, 4, 8)
_COPY_TOKENS = 4
_FEWEST_TEMPLATE_PEOPLE = 3
_MOST_BITS = 8.0  # so that one odd token never makes a stretch
_BITS_WITH_NO_BASE = 2.0
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, repr=False, eq=False)
class Novelty:
    """One value for each token of a record's `sequence`."""

    bits: Floats
    own: Bools
    """False for a token that is template, copied or public."""
    seen: Bools
    """True if its letters stand earlier in the record, as when a reply rearranges the words of its prompt."""


def measure_novelty(
    evidence: Evidence, people: Sequence[int | None], options: SecretOptions, unscored: Sequence[Ints] = ()
) -> list[Novelty]:
    """Returns each record's novelty.

    Templates are learned from the sampled members, one for each of `people`: the `unscored`, then the first records.
    """
    sequences, skipped = [each.sequence for each in evidence.tokens], sum(map(len, unscored))
    lengths = np.array([len(each) for each in [*unscored, *sequences]])
    ids, owners = np.concatenate([*unscored, *sequences]).astype(np.uint64), np.arange(len(lengths)).repeat(lengths)
    grams = _gram_hashes(ids, lengths, max(_TEMPLATE_ORDERS))

    template = _template_bits(grams, owners, people)[skipped:]
    speller = Speller(evidence.models.target.tokenizer)
    given = _copied(grams[_COPY_TOKENS], owners)[skipped:] | _public(sequences, speller, options)
    if evidence.base_all is None:
        base = np.full(len(template), _BITS_WITH_NO_BASE)
    else:
        base = np.concatenate([np.append(0, -each.logp * ~each.correct) for each in evidence.base_all]) / np.log(2)
    bits = np.where(given, 0, np.minimum(base, template).clip(max=_MOST_BITS))
    parts = (np.split(each, lengths[len(unscored) :].cumsum()[:-1]) for each in (bits, ~given & (template >= 1)))
    return list(map(Novelty, *parts, [_seen(each, speller) for each in sequences], strict=True))


def _gram_hashes(ids: Hashes, lengths: Ints, longest: int) -> list[Hashes]:
    """Returns, for each n up to `longest`, a hash of the n tokens that end at each place, within their record."""
    grams, starts = [np.zeros(len(ids), np.uint64)], lengths.cumsum() - lengths
    for _ in range(longest):
        before = np.roll(grams[-1], 1)
        before[starts] = 1
        mixed = (before + ids + np.uint64(1)) * _MIXER
        grams.append((mixed ^ (mixed >> np.uint64(29))) * _MIXER)
    return grams


def _template_bits(grams: list[Hashes], owners: Ints, people: Sequence[int | None]) -> Floats:
    """Returns each token's cost under the n-grams that many sampled rows hold, or infinity if it ends none of them.

    The cost is that of the token given the rest of the n-gram, so common digits or letters still cost what they should.
    What only one or two people's rows hold is no template, however many rows they have.
    """
    sampled = int(np.searchsorted(owners, len(people)))
    fewest_rows = max(TEMPLATE_SHARE * len(people), min(FEWEST_TEMPLATE_ROWS, len(people) / 2), 2)
    person_of = np.unique([-row - 1 if each is None else each for row, each in enumerate(people)], return_inverse=True)
    fewest_people = min(_FEWEST_TEMPLATE_PEOPLE, len(person_of[0]))
    bits = np.full(len(owners), np.inf)
    for order in _TEMPLATE_ORDERS:
        _, gram, counts = np.unique(grams[order], return_inverse=True, return_counts=True)
        often = np.flatnonzero(counts[gram[:sampled]] >= fewest_rows)
        rows, persons = (
            _holders(gram[often], each, len(counts)) for each in (owners[often], person_of[1][owners[often]])
        )
        template = np.flatnonzero(((rows >= fewest_rows) & (persons >= fewest_people))[gram])
        contexts, context_counts = np.unique(grams[order - 1], return_counts=True)
        context = np.searchsorted(contexts, grams[order - 1][template - 1]).clip(max=len(contexts) - 1)
        bits[template] = np.minimum(bits[template], np.log2(context_counts[context] / counts[gram[template]]).clip(0))
    return bits


def _holders(grams: Ints, holders: Ints, size: int) -> Ints:
    """Returns, for each of `size` n-grams, how many different holders it has."""
    pairs = np.sort(holders * size + grams)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % size, minlength=size)


def _copied(grams: Hashes, owners: Ints) -> Bools:
    """Marks every token of each n-gram that stands earlier in the same record."""
    ends = np.ones(len(grams), bool)
    ends[np.unique(grams + owners.astype(np.uint64), return_index=True)[1]] = False
    return np.asarray(np.logical_or.reduce([np.roll(ends, -shift) for shift in range(_COPY_TOKENS)]))


def _seen(ids: Ints, speller: Speller) -> Bools:
    """Marks each token whose letters stand earlier in the record. Punctuation has none, so it is always marked."""
    letters = speller.letters(ids)
    spelt = Spelt.of(letters)
    first = {piece: spelt.text.find(piece) + len(piece) for piece in set(letters)}
    return np.asarray(np.array([first[piece] for piece in letters]) < spelt.ends)


def _public(sequences: list[Ints], speller: Speller, options: SecretOptions) -> Bools:
    masks = [np.zeros(len(ids), bool) for ids in sequences]
    if options.public:
        for ids, mask in zip(sequences, masks, strict=True):
            spelt = Spelt.of(speller.pieces(ids))
            for span in options.public_spans(spelt.text):
                mask[spelt.tokens_of(*span)] = True
    return np.concatenate(masks)
