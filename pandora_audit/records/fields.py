"""Accounts for the fields of a row that are not read, and decides which field names may be shown."""

import re
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

from pandora_audit.errors import printable
from pandora_audit.records.recipe import Recipe, column_key

FieldPath = tuple[tuple[Any, int], ...]
"""The keys that lead from a row to a value in it, each with its position among its siblings, counted from 1."""

# A key can be data, such as a person's name. It is shown only if it is made of these words.
_FIELD_WORDS = frozenset(
    """
    abstract account address age agent amount analysis annotation answer arg argument article assistant at attention
    audio author body call caller caption case category channel chat chosen citation class client clinician code
    column comment completion config content context conversation count country created critic customer data dataset
    date declaration description detail developer diagnosis dialog dialogue doc doctor document email example
    explanation extra feedback field file from function gpt group header history human id idx image index info
    inline input instruction internal key kind kto kwarg label lang language length mask message meta metadata model
    name narrator no non note number nurse observation original output paragraph part passage patient phone plan
    preferred priority private problem prompt query question rating rationale raw reason reasoning record redacted
    reference refusal rejected reply request resolution response result review role row schema score section segment
    sentence session signature solution source speaker split status student subject summary system tag target task
    teacher template test text thinking thought ticket time timestamp title tool topic train training transcript
    translation turn type updated url use user uuid validation value version video weight
    """.split()  # noqa: SIM905
)
_MEDIA = re.compile(r"(input_)?(image|audio|video)(s|_url)?|(inline|file)_?data")
_DATE_WORD = re.compile(
    r"(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?|"
    r"(mon|tues?|wed|wednes|thu|thurs|fri|sat|satur|sun)(day)?|[ap]\.?m|utc|gmt"
)
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_LONGEST_LABEL = 200
_MOST_TAGS = 12


class RowError(Exception):
    """Says what is wrong with a row, in words that follow the row's name in a message."""


def is_known_name(name: object, recipe: Recipe) -> bool:
    """Returns whether `name` is a common field name, or one that the user wrote in the recipe."""
    key = column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)))
    words = re.sub(r"_?\d\d?$", "", key).split("_")
    common = len(words) <= 3 and all(word in _FIELD_WORDS or word.removesuffix("s") in _FIELD_WORDS for word in words)
    return common or column_key(name) in recipe.field_names()


def is_prose(text: str) -> bool:
    """Returns whether `text` is more than an id, a date or a short label."""
    if len(text) < 8:
        return False
    if len(text) > _LONGEST_LABEL:
        return True
    if not text.isascii() and len(_UNSPACED_LETTER.findall(text)) >= 10:
        return True
    pieces = text.split()
    if len(pieces) < 3:
        return False
    words = sum(any(map(str.isalpha, piece)) and not _DATE_WORD.fullmatch(piece.strip(",.")) for piece in pieces)
    return words >= 4 or len(pieces) >= 8 or (words >= 3 and pieces[-1][-1] in ".!?")


def strings(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    """Yields each string in `value`, at any depth, with its path. Keys count too, where they are prose."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping):
        for position, (key, part) in enumerate(value.items(), 1):
            if isinstance(key, str) and is_prose(key):
                yield path, key
            yield from strings(part, (*path, (key, position)))
    elif isinstance(value, bytes):
        yield path, value.decode(errors="replace")
    elif isinstance(value, list | tuple):
        for part in value:
            if not isinstance(part, int | float):
                yield from strings(part, path)
    elif hasattr(value, "tolist"):
        yield from strings(value.tolist(), path)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of `value` with `change` applied to each string in its lists and dicts."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(part, change) for key, part in value.items()}
    return [map_strings(part, change) for part in value] if isinstance(value, list) else value


class Unread:
    """Collects the names of the fields that are left out, and refuses to leave out prose unless told to."""

    def __init__(self, recipe: Recipe) -> None:
        self.names: dict[str, None] = {}
        self._recipe = recipe
        self._ignored = {column_key(name) for name in recipe.ignore}
        self._listed: set[FieldPath] = set()

    def name(self, path: FieldPath) -> str:
        """Returns a name that is safe to print. A key that could be data is given by its position."""
        return ".".join(
            printable(str(key).strip()) if is_known_name(key, self._recipe) else f"field {position}"
            for key, position in path
        )

    def ignores(self, path: FieldPath) -> bool:
        """Returns whether `ignore` names a key on this path, alone or as part of a dotted path."""
        if not self._ignored:
            return False
        dotted = "".join(f".{column_key(key)}" for key, _ in path) + "."
        return any(f".{name}." in dotted for name in self._ignored)

    def is_media(self, path: FieldPath) -> bool:
        """Returns whether a field is one for an image, audio or video, and `ignore` does not name it."""
        return bool(_MEDIA.fullmatch(column_key(path[-1][0]))) and not self.ignores(path)

    def add(self, path: FieldPath, value: object) -> None:
        """Lists a field as left out, unless it holds an image, audio or video, which is refused."""
        if path in self._listed:
            return
        if self.is_media(path):
            if isinstance(value, Sized) and not len(value):
                return
            raise RowError(
                f"has an image, audio or video in `{self.name(path)}`. Only text can be audited, and a model that was "
                "trained with them scores the text differently without. If it was not, add the field to `ignore` "
                "under [data]"
            )
        self.names[self.name(path)] = None
        if len(self._listed) < 1000:
            self._listed.add(path)

    def refuse_prose(self, path: FieldPath, value: object, *, read: str = "") -> None:
        """Raises if `value` holds prose that is neither ignored nor a copy of some of the text in `read`."""
        if isinstance(value, list) and len(value) > _MOST_TAGS and all(isinstance(word, str) for word in value):
            value = [*value, " ".join(value)] if not read else value  # a text that was split into words
        for place, text in strings(value, path):
            if is_prose(text) and text.strip() not in read and not self.ignores(place):
                raise RowError(
                    f"has prose in `{self.name(place)}`, which would not be read, so a leak of it would be missed. "
                    "If it was trained on, say where it goes with `columns` under [data] (--column). If it was not, "
                    "add the field's name to `ignore` (--ignore)"
                )

    def leave_out(self, path: FieldPath, value: object) -> None:
        """Lists a field as left out, unless it holds prose, which is refused."""
        self.add(path, value)
        self.refuse_prose(path, value)
