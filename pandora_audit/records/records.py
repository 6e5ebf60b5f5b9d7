"""A set of records that reads its sources on demand and never shows their text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pandora_audit.errors import InputError, printable
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Record
from pandora_audit.records.shapes import Shaper
from pandora_audit.records.sources import SUFFIXES, Memory, Source, locate, suffix_of
from pandora_audit.records.text_files import Surroundings
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.secrecy import guarded

Data = str | os.PathLike[str] | Iterable[Any]
"""A path, a glob, `NAME:SPLIT`, a list of paths, a list of strings or dicts, a `Dataset` or a `DataFrame`."""


class Records:
    """The rows of some files, datasets or objects, with the recipe by which to read them."""

    @guarded
    def __init__(self, data: Data, *, name: str = "records", recipe: Recipe | None = None) -> None:
        """`name` stands in for a file name where the records are in memory."""
        self.recipe = recipe or (data.recipe if isinstance(data, Records) else Recipe())
        self.sources: list[Source] = data.sources if isinstance(data, Records) else _sources(data, printable(name))

    @classmethod
    def at(cls, locations: str | Sequence[str], folder: Path, recipe: Recipe) -> Records:
        """Returns the records at paths as a policy gives them, relative to `folder`."""
        records = cls([], recipe=recipe)
        locations = [locations] if isinstance(locations, str) else locations
        records.sources = [source for location in locations for source in locate(location, folder)]
        return records

    @property
    def name(self) -> str:
        names = [source.name for source in self.sources]
        return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more files"

    def digest(self, cache: Cache) -> str:
        return digest([source.digest(cache) for source in self.sources])

    def rows(self, recipe: Recipe | None = None) -> Iterator[tuple[object, Record]]:
        """Yields each row as it was written, with its record."""
        return self.read(Shaper(recipe or self.recipe))

    def read(self, shaper: Shaper) -> Iterator[tuple[object, Record]]:
        """Yields each row with its record, and leaves the names of the unread fields in `shaper.unread`."""
        for source in self.sources:
            name = source.name
            for number, row in source.rows(shaper.recipe):
                if isinstance(row, Surroundings):
                    shaper.leave_out(name, row.fields)
                else:
                    yield row, shaper.record(name, number, row)

    def __iter__(self) -> Iterator[Record]:
        return (record for _, record in self.rows())

    @guarded
    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.name}>"


def _sources(data: Any, name: str) -> list[Source]:
    if isinstance(data, str | os.PathLike):
        return locate(os.fspath(data))
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(
            f"`{name}` is a {type(data).__name__}. Give a path, a list of strings or dicts, or one split of a dataset."
        )
    if hasattr(data, "with_format"):
        return [Memory(data.with_format(None), name)]
    if hasattr(data, "itertuples"):
        data = data.astype(object).where(data.notna(), None).to_dict("records")  # type: ignore[attr-defined]
    items = list(data)
    if items and all(_is_path(item) for item in items):
        return [source for item in items for source in locate(os.fspath(item))]
    return [Memory(items, name)]


def _is_path(item: object) -> bool:
    """Returns whether an item of a list is a path. A misspelt one must be an error, and not a record."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return suffix_of(re.sub(r"(?i)(?<=\.xlsx):[^:/]+$", "", item)) in SUFFIXES and (
        " " not in item or os.path.exists(item.rsplit(":", 1)[0]) or os.path.exists(item)
    )
