"""A copy of the training rows without what leaks first: copies, repeated passages, prolific people and secrets."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.records.fields import map_strings, strings
from pandora_audit.records.overlap import words
from pandora_audit.records.people import identifies
from pandora_audit.records.recipe import column_key
from pandora_audit.records.record import Record
from pandora_audit.records.records import Records
from pandora_audit.records.sample import content_key
from pandora_audit.records.secrets import Secret, SecretOptions, look_alike, searched_text, squeezed
from pandora_audit.records.shapes import Shaper
from pandora_audit.remedies.passages import Passages

_TRIES = 20


@dataclass
class Changes:
    """What became of the rows."""

    read: int = 0
    copies: int = 0
    over_the_cap: int = 0
    shortened: int = 0
    emptied: int = 0
    """Rows that were left out because they, or their reply, held nothing but repeated passages."""
    still_secret: int = 0
    """Rows that were left out because a secret in them could not be replaced."""
    secrets: int = 0
    written: int = 0


class Cleaner:
    def __init__(self, records: Records, options: SecretOptions, *, rows_a_person: int, seed: int | None) -> None:
        self._records, self._options, self._rows_a_person = records, options, rows_a_person
        self._shaper, self._rng = Shaper(records.recipe), np.random.default_rng(seed)
        self.changes = Changes()

    def rows(self) -> Iterator[object]:
        """Yields the cleaned rows with all their fields, in input order. It reads the data twice."""
        passages = Passages([text for _, text in strings(self._trained(row))] for row, _ in self._kept(Changes()))
        for index, (row, record) in enumerate(self._kept(changes := self.changes)):
            short = self._changed(row, partial(_shortened, partial(passages.without_repeats, row=index)))
            rest = record if short == row else self._shaper.record(record.source, record.row, short)
            if short != row and (not squeezed(rest.full_text) or (record.reply and _lost_a_turn(record, rest))):
                changes.emptied += 1
                continue
            secrets = self._options.find(searched_text(rest, None), rest)
            cleaned = self._replaced(short, secrets)
            if secrets and self._still_holds(self._shaper.record(record.source, record.row, cleaned), secrets):
                changes.still_secret += 1
                continue
            changes.shortened += short != row
            changes.secrets += len(secrets)
            changes.written += 1
            yield cleaned
        if not self.changes.read:
            raise InputError(f"{self._records.name} holds no records.")

    def _kept(self, changes: Changes) -> Iterator[tuple[Any, Record]]:
        seen, rows_of = set[int](), Counter[int | None]()
        for row, record in self._records.rows():
            if record.shape == "tokens":
                raise InputError(f"{record.name} is token ids. Clean the text, and tokenize it again.")
            changes.read += 1
            key = content_key(
                f"{record.label} {words(record.full_text).decode(errors='replace') or record.full_text}", 0
            )
            if key in seen:
                changes.copies += 1
            elif record.person is not None and rows_of[record.person] >= self._rows_a_person:
                changes.over_the_cap += 1
            else:
                seen.add(key)
                rows_of[record.person] += 1
                yield row, record

    def _trained(self, row: Any) -> list[Any]:
        """Returns the parts of a row that are read."""
        return [row[column] for column in self._shaper.layout(row).values()] if isinstance(row, Mapping) else [row]

    def _changed(self, row: Any, change: Callable[[Any], Any]) -> Any:
        if not isinstance(row, Mapping):
            return change(row)
        return {**row, **{column: change(row[column]) for column in self._shaper.layout(row).values()}}

    def _replaced(self, row: Any, secrets: list[Secret]) -> Any:
        """Each row gets look-alikes of its own, so that the model cannot learn even a false number for a person."""
        if not secrets:
            return row
        secrets = sorted(secrets, key=lambda each: -len(each.key))
        fakes = [self._look_alike(each) for each in secrets]
        pattern = re.compile("|".join(f"({_in_any_grouping(each)})" for each in secrets), re.IGNORECASE)

        def swap(match: re.Match[str]) -> str:
            fake = filter(str.isalnum, fakes[(match.lastindex or 1) - 1])
            return "".join(next(fake, "0") if character.isalnum() else character for character in match[0])

        change = partial(_with_numbers, partial(pattern.sub, swap))
        if not isinstance(row, Mapping):
            return change(row)
        recipe, read = self._records.recipe, set(self._shaper.layout(row).values())
        # A column that says whose row it is keeps its value, or the rows could not be grouped any more.
        names = {column for column in row if identifies(column) or column_key(column) == column_key(recipe.group)}
        names -= read | {column for column in row if column_key(column) in map(column_key, self._options.fields)}
        return {column: value if column in names else change(value) for column, value in row.items()}

    def _look_alike(self, secret: Secret) -> str:
        fakes = (look_alike(secret.value, self._rng) for _ in range(_TRIES))
        return next((each for each in fakes if squeezed(each) != secret.key), secret.value)

    def _still_holds(self, record: Record, secrets: list[Secret]) -> bool:
        left = {each.key for each in self._options.find(searched_text(record, None), record)}
        return any(each.key in left for each in secrets)


def _in_any_grouping(secret: Secret) -> str:
    spelt = r"[\W_]{0,3}".join(map(re.escape, secret.key))
    return rf"(?<![a-z\d])(?:{spelt})(?![a-z\d])" + ("" if secret.is_field else f"|{re.escape(secret.value)}")


def _shortened(shorten: Callable[[str], str], value: Any) -> Any:
    """A string that holds JSON is left whole, since a cut could break it."""
    return map_strings(value, lambda text: text if text.lstrip().startswith(("{", "[{")) else shorten(text))


def _with_numbers(change: Callable[[str], str], value: Any) -> Any:
    """Applies a change to each string, and to each whole number, as a tool call may hold one."""
    if isinstance(value, dict):
        return {key: _with_numbers(change, part) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_numbers(change, part) for part in value]
    if type(value) is int:
        return int(change(str(value)))
    return change(value) if isinstance(value, str) else value


def _lost_a_turn(before: Record, after: Record) -> bool:
    def filled(record: Record) -> int:
        return sum(bool(squeezed(text)) for _, text in strings(record.parts))

    return filled(after) < filled(before)
