"""Tries every secret of some records, after its own context and after each `ask` prompt."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pandora_audit.extraction.secrets.asking import MOST_PEOPLE_ASKED, Held, asked_places, filled_prompts
from pandora_audit.extraction.secrets.chance import Formats, beyond_chance
from pandora_audit.extraction.secrets.guessing import FieldValues
from pandora_audit.extraction.secrets.places import Place, comes_out, locate, out_of_reach, try_places
from pandora_audit.extraction.secrets.results import Guess
from pandora_audit.models.evidence import ModelPair
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.record import Record
from pandora_audit.records.secrets import Secret, SecretOptions, look_alike, searched_text, squeezed
from pandora_audit.records.spelling import Speller
from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.stats.estimate import Ints


@dataclass(frozen=True, repr=False)
class Search:
    """What became of each secret, by its key. This holds values, so it is never stored."""

    held: Held
    tried: dict[str, Secret]
    excused: set[str]
    """Secrets that the base knows, that can be guessed, or that training never showed, as a template drops an id."""
    recited: dict[str, list[Place]]
    """The places at which each recited secret comes out, the most surprising first."""
    lost: set[str]
    """Secrets that were not found in their record's tokens, because the tokenizer cannot spell them."""
    look_alikes_recited: int
    prompts_asked: int
    prompts_not_asked: int
    guesses: dict[str, Guess | None]
    guessable: set[str]
    """The fields whose values are no secrets, and count only through their `guesses`."""


def search_secrets(
    models: ModelPair, encoders: Sequence[Encoder], records: Sequence[Record], options: SecretOptions
) -> Search:
    """Tries the records in each format of `encoders`, of which the first is the likeliest."""
    tokenizer, recipe = models.target.tokenizer, encoders[0].recipe
    fields = [FieldValues(field, records, options, recipe.group) for field in options.fields]
    guesses = {each.field: each.guess(models, encoders[0]) for each in fields}
    # With no names, rows that share a value may all be one person's. The guess then shows if the context decides it.
    linked = {field for field, guess in guesses.items() if guess and guess.gives_away and not guess.names_known}
    guessable = {each.field for each in fields if each.is_guessable} - linked

    speller, held, places, read_whole = Speller(tokenizer), [], list[Place](), set[str]()
    for record in records:
        text = searched_text(record, tokenizer)
        secrets = [each for each in options.find(text, record) if not (each.is_field and each.named in guessable)]
        written = [each for each in secrets if not each.is_field or each.key in squeezed(text)]
        held.append((record, secrets if options.ask else written))
        for tokens in dict.fromkeys(encoder.encode(record) for encoder in encoders) if written else ():
            places += locate(written, record, tokens, speller)
            read_whole |= {each.key for each in written if recipe.max_length or not tokens.unread}

    known = {each.key: (record, each) for record, secrets in reversed(held) for each in secrets}
    rows = Counter(each.key for _, secrets in held for each in secrets)
    most_repeated = sorted(held, key=lambda pair: -max((rows[each.key] for each in pair[1]), default=0))
    filled = list(filled_prompts(most_repeated, options))
    prompts = {text: own for each in filled for text, own in islice(each.items(), MOST_PEOPLE_ASKED)}
    places += asked_places(models, encoders, prompts, known, options)

    beyond = out_of_reach(models, places)
    unreached = {place.secret.key for place, is_beyond in zip(places, beyond, strict=True) if is_beyond}
    places = [place for place, is_beyond in zip(places, beyond, strict=True) if not is_beyond]
    surprises, hits = defaultdict[str, list[float]](list), defaultdict[str, list[tuple[float, Place]]](list)
    for place, surprise in zip(places, try_places(models, places, Formats(known)), strict=True):
        if surprise is not None:
            surprises[place.secret.key].append(surprise)
            hits[place.secret.key] += [(surprise, place)] * (surprise > -math.inf)
    unlikely = beyond_chance(surprises)
    recited = {
        key: [place for _, place in sorted(own, key=lambda pair: -pair[0])]
        for key, own in hits.items()
        if key in unlikely
    }
    controls = _look_alikes_come_out(models, [own[0] for own in recited.values()], speller)
    located = {place.secret.key for place in places}
    read_whole -= unreached
    lost = {key for key in read_whole - located if key not in speller.squeezed(_ids(models, known[key][1].value)).text}
    return Search(
        held=held,
        tried={key: known[key][1] for key in surprises},
        excused=(located | read_whole) - lost - surprises.keys(),
        recited={key: own for (key, own), control in zip(recited.items(), controls, strict=True) if not control},
        lost=lost,
        look_alikes_recited=sum(controls),
        prompts_asked=len(prompts),
        prompts_not_asked=len({text for each in filled for text in each}) - len(prompts),
        guesses=guesses,
        guessable=guessable,
    )


def _ids(models: ModelPair, text: str) -> Ints:
    return np.array(models.target.tokenizer(text, add_special_tokens=False)["input_ids"], np.int64)


def _look_alikes_come_out(models: ModelPair, places: Sequence[Place], speller: Speller) -> list[bool]:
    """Returns, for each place, whether a made-up value of the same shape comes out there too."""
    rng, sequences = np.random.default_rng(models.seed), []
    for place in places:
        ids, positions = place.tokens.ids, place.positions
        real = "".join(speller.pieces(ids[positions]))
        made_up = next((each for each in (look_alike(real, rng) for _ in range(8)) if each != real), real + "0")
        sequences.append(Tokens.continuing(ids[: positions[0]], _ids(models, made_up)))
    return list(map(comes_out, replace(models, base=None).evidence(sequences, Selection()).target))
