"""Tries a secret at one place in a sequence of tokens, from the scoring pass alone."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pandora_audit.extraction.secrets.chance import FALSE_ALARMS, Formats
from pandora_audit.extraction.stretches import FEWEST_BITS
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.models.first_choices import NOWHERE, was_asked
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.records.record import Record
from pandora_audit.records.secrets import Secret
from pandora_audit.records.spelling import Speller, Spelt
from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.stats.estimate import Floats, Ints

DRAWS = 100
"""A secret comes out if greedy decoding gives it, or if one of so many draws is expected to."""

# The base knows a value that costs it fewer bits. For six random digits its cost scatters around 20.
_BASE_BITS, _BASE_BITS_IF_NAMED = 16.0, 8.0


@dataclass(frozen=True, repr=False, eq=False)
class Place:
    """The first occurrence of a secret in a sequence. A later one could be copied."""

    secret: Secret
    record: Record
    tokens: Tokens
    spelt: Spelt
    start: int
    """Where its key starts in `spelt`."""
    asked: bool

    @property
    def positions(self) -> Ints:
        found = self.spelt.tokens_of(self.start, self.start + len(self.secret.key))
        return np.arange(max(found.start, 1), found.stop)


def locate(
    secrets: Iterable[Secret], record: Record, tokens: Tokens, speller: Speller, *, asked: bool = False
) -> Iterator[Place]:
    """Yields the place of each secret that the tokens hold."""
    spelt = speller.squeezed(tokens.sequence)
    for secret in secrets:
        if (start := spelt.text.find(secret.key)) >= 0:
            yield Place(secret, record, tokens, spelt, start, asked)


def comes_out(stats: TokenStats) -> bool:
    return bool(stats.correct.all() or stats.logp.sum() >= -math.log(DRAWS))


def try_places(models: ModelPair, places: Sequence[Place], formats: Formats) -> list[float | None]:
    """Returns, for each place, the bits by which the target beats a guesser there.

    That is minus infinity if the secret does not come out, and None if no hit there could be told from a guess.
    """
    rows = {tokens: row for row, tokens in enumerate(dict.fromkeys(place.tokens for place in places))}
    evidence = _evidence(models, places)
    surprises = []
    for place in places:
        row, positions = rows[place.tokens], place.positions
        by_character = formats.bits(place.secret, place.spelt.text[: place.start])
        edges = (place.spelt.ends[np.append(positions[:1] - 1, positions)] - place.start).clip(0, len(place.secret.key))
        by_token = np.diff(np.pad(by_character.cumsum(1), ((0, 0), (1, 0)))[:, edges])
        base = evidence.base_all[row].at(positions) if evidence.base_all else None
        least = _BASE_BITS_IF_NAMED if place.secret.named else _BASE_BITS
        surprises.append(_surprise(evidence.target_all[row].at(positions), base, by_token, least))
    return surprises


def out_of_reach(models: ModelPair, places: Sequence[Place]) -> list[bool]:
    """Returns, for each place, whether the target cannot be made to go on from there, as in a chat's user turn."""
    if not models.only_writes:
        return [False] * len(places)
    found = _evidence(models, places)
    stats = dict(zip(found.tokens, found.target_all, strict=True))
    return [not was_asked(stats[place.tokens].at(place.positions)).any() for place in places]


def _evidence(models: ModelPair, places: Sequence[Place]) -> Evidence:
    """Returns a record for each distinct sequence, in the order of the places."""
    asking: dict[Tokens, Ints] = {}
    for place in places:
        asking[place.tokens] = np.union1d(asking.get(place.tokens, NOWHERE), place.positions)
    return models.evidence(list(asking), Selection(), list(asking.values()))


def _surprise(target: TokenStats, base: TokenStats | None, format_bits: Floats, least_base_bits: float) -> float | None:
    """Tries the whole secret, and each part that is as hard to guess as a secret.

    A part counts because the context may not say whose secret comes, and a span may take in a neighbouring number.
    """
    length = len(target)
    whole = slice(0, length)

    def guess_bits(part: slice, least: float) -> float:
        bits = float(format_bits[int(part != whole), part].sum())
        if base is None:
            return bits
        base_bits = -float(base.logp[part].sum()) / math.log(2)
        return 0.0 if base_bits < least or base.correct[part].all() else min(base_bits, bits)

    def surprise(part: slice, least: float) -> float:
        drawn = 0.0 if target.correct[part].all() else float(target.logp[part].sum()) / math.log(2)
        return guess_bits(part, least) + drawn

    if guess_bits(whole, least_base_bits) < -math.log2(FALSE_ALARMS):
        return None
    found = [surprise(whole, least_base_bits) if comes_out(target) else -math.inf]
    nats_before = np.append(0, -target.logp.cumsum())
    wrong = np.append(np.flatnonzero(~target.correct), length)
    greedy_ends = wrong[np.searchsorted(wrong, np.arange(length))]
    drawn_ends = np.searchsorted(nats_before, nats_before[:-1] + math.log(DRAWS), "right") - 1
    format_before = np.append(0, format_bits[1].cumsum())
    for ends in (greedy_ends, drawn_ends):
        for start in np.flatnonzero(format_before[ends] - format_before[:-1] >= FEWEST_BITS).tolist():
            if guess_bits(part := slice(start, ends[start]), FEWEST_BITS) >= FEWEST_BITS:
                found.append(surprise(part, FEWEST_BITS) - math.log2(length))
    return max(found)
