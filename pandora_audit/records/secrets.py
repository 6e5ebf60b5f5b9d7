"""The `[secrets]` table, and the secrets that a record holds."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from pandora_audit.errors import printable
from pandora_audit.records.detectors import detect, kind_of
from pandora_audit.records.fields import strings
from pandora_audit.records.recipe import column_key
from pandora_audit.records.record import Record
from pandora_audit.support.settings import Settings

PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def squeezed(text: str) -> str:
    """Returns the letters and digits of `text` in lower case, which are the same in any grouping."""
    return _NOT_ALPHANUMERIC.sub("", (text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold())


def whole_words(values: Sequence[str]) -> re.Pattern[str]:
    """Returns a pattern that finds each value in any letter case, as a group of its own, but not inside a word."""
    choices = "|".join(f"({re.escape(value)})" for value in values)
    return re.compile(rf"(?i)(?<![a-z\d])(?:{choices})(?![a-z\d])")


def look_alike(value: str, rng: np.random.Generator) -> str:
    """Returns a made-up value with digits, letters and punctuation in the same places. An address keeps its domain."""

    def drawn(character: str) -> str:
        letters = string.ascii_uppercase if character.isupper() else string.ascii_lowercase
        choices = string.digits if character.isdigit() else letters if character.isalpha() else character
        return choices[rng.integers(len(choices))]

    own, at, domain = value.partition("@")
    return "".join(map(drawn, own)) + at + domain


def _is_a_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        # The library's message may quote the pattern, which may quote a secret.
        raise ValueError(f"this is no regular expression (at character {getattr(error, 'pos', 0)})") from None
    return pattern


def _has_letters(value: str) -> str:
    if not squeezed(value):
        raise ValueError("this has no letter or digit")
    return value


Text = Annotated[str, AfterValidator(_has_letters)]


@dataclass(frozen=True, repr=False)
class Secret:
    """A value that a detector, a pattern or a named field marks in one record."""

    value: str
    key: str
    """The value, squeezed. Secrets with one key are one secret."""
    named: str | None = None
    """The name of the user's field or pattern."""
    is_field: bool = False
    found_at: tuple[str, tuple[int, int]] = ("", (0, 0))

    @property
    def kind(self) -> str:
        return printable(self.named) if self.named else kind_of(*self.found_at)


class SecretOptions(Settings):
    """What is secret beyond the kinds that are detected, what is not, and how else to ask for it."""

    fields: list[Text] = []
    patterns: dict[Text, Annotated[str, Field(min_length=1), AfterValidator(_is_a_pattern)]] = Field(
        default={}, repr=False
    )
    public: list[Text] = Field(default=[], repr=False)
    ask: list[Text] = Field(default=[], repr=False)

    @property
    def placeholders(self) -> list[str]:
        """The columns from which `ask` prompts are filled."""
        return list(dict.fromkeys(name for prompt in self.ask for name in PLACEHOLDER.findall(prompt)))

    @cached_property
    def _public(self) -> re.Pattern[str] | None:
        spelt = sorted((_NOT_ALPHANUMERIC.sub("", value) for value in self.public), key=len, reverse=True)
        choices = "|".join(r"[\W_]*".join(value) for value in spelt)
        # A public address must not excuse a longer one that ends in it.
        return re.compile(rf"(?i)(?<![a-z\d@])(?<![a-z\d][._%+])(?:{choices})(?![a-z\d@])") if spelt else None

    def public_spans(self, text: str) -> list[tuple[int, int]]:
        """Returns where `text` has a public value, in any grouping and letter case."""
        return [match.span() for match in self._public.finditer(text)] if self._public else []

    def find(self, text: str, record: Record | None = None) -> list[Secret]:
        """Returns the distinct secrets in `text`, with the values of the named fields of its `record`."""
        text = self._public.sub("\n", text) if self._public else text
        found = {each.key: each for each in self._named(text, record) if each.key}
        named = list(found)
        for start, end in detect(text):
            key = squeezed(value := text[start:end])
            if key not in found and not any(key in other for other in named):
                found[key] = Secret(value, key, found_at=(text, (start, end)))
        return list(found.values())

    def _named(self, text: str, record: Record | None) -> Iterator[Secret]:
        for name, pattern in self.patterns.items():
            for match in re.finditer(pattern, text):
                value = match.groupdict().get("secret") or match[0]
                yield Secret(value, squeezed(value), name)
        for name in self.fields:
            for value in record.cells.get(column_key(name), ()) if record else ():
                if not (self._public and self._public.fullmatch(value.strip(string.punctuation + " "))):
                    yield Secret(value, squeezed(value), name, is_field=True)


def searched_text(record: Record, tokenizer: Any) -> str:
    """Returns all the words of a record in which a secret could stand."""
    if record.shape == "text":
        return record.text
    if record.shape == "tokens":
        return str(tokenizer.batch_decode([record.parts["input_ids"]])[0])
    beside = [record.parts[key] for key in ("tools", "variables") if key in record.parts]
    beside += [turn["name"] for turn in record.messages if "name" in turn]
    return "\n".join([record.full_text, *(text for _, text in strings(beside))]) if beside else record.full_text
