"""Reads the cells that a record keeps beside its text: whose row it is, and the columns that `[secrets]` names."""

from collections.abc import Collection, Mapping
from typing import Any

from pandora_audit.records.fields import Unread
from pandora_audit.records.layouts import find_column
from pandora_audit.records.people import cell_values, id_hash, identifies, person_rank
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.record import Record

Path = tuple[Any, ...]
"""A column, or a column that holds an object and one key of that."""

_MOST_PLANS = 1000


class Cells:
    """Finds the cells in the rows that have one set of columns. `read` are the columns that hold the text."""

    def __init__(self, row: Mapping[Any, Any], read: Collection[Any], recipe: Recipe, unread: Unread) -> None:
        self._recipe, self._unread, self._read = recipe, unread, read
        self._objects = [column for column, value in row.items() if isinstance(value, Mapping) and column not in read]
        self._plans: dict[tuple[Any, ...], tuple[dict[str, Path], Path | None, str | None]] = {}
        self.group: Path | None = None
        if isinstance(recipe.group, str):
            nested = (path for path in self._paths(row) if len(path) > 1 and _name(path) == column_key(recipe.group))
            self.group = next(nested, None) or (find_column(recipe.group, row, "group", recipe),)

    def keeps_part_of(self, column: object) -> bool:
        return any(column_key(column) in (name, name.partition(".")[0]) for name in self._recipe.kept)

    def read(self, row: Mapping[Any, Any], record: Record) -> str | None:
        """Fills in the record's cells, group and person. Returns the printable name of the person's column, if any."""
        keys = tuple([_filled_keys(row[column]) for column in self._objects])
        if (plan := self._plans.get(keys)) is None:
            plan = self._plan(row)
            if len(self._plans) < _MOST_PLANS:
                self._plans[keys] = plan
        kept, person, column = plan
        for name, path in kept.items():
            record.cells[name] = cell_values(_at(row, path))
        if person:
            record.person = id_hash(_at(row, person))
            record.group = record.person if self.group else None
        return column

    def _plan(self, row: Mapping[Any, Any]) -> tuple[dict[str, Path], Path | None, str | None]:
        paths = self._paths(row)
        plain = [path for path in paths if path[0] not in self._read and isinstance(_at(row, path), str | int | float)]
        kept = {_name(path): path for path in paths if _name(path) in self._recipe.kept or path == self.group}
        kept |= {_name(path): path for path in plain if identifies(path[-1])}
        ids = [path for path in plain if person_rank(path[-1]) is not None]
        if self._recipe.group is not None or not ids:
            return kept, self.group, None
        *parent, key = person = min(ids, key=lambda path: person_rank(path[-1]) or 0)
        # The key is made of our own words, so it may be shown.
        names = [self._unread.name(((column, list(row).index(column) + 1),)) for column in parent]
        return kept, person, ".".join([*names, "_".join(str(key).split())])

    def _paths(self, row: Mapping[Any, Any]) -> list[Path]:
        nested = [(column, key) for column in self._objects for key in _object(row[column])]
        return [*((column,) for column in row), *nested]


def _name(path: Path) -> str:
    return ".".join(map(column_key, path))


def _object(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}


def _filled_keys(value: object) -> tuple[Any, ...]:
    return tuple(key for key, part in _object(value).items() if part is not None)


def _at(row: Mapping[Any, Any], path: Path) -> Any:
    return row[path[0]] if len(path) == 1 else _object(row[path[0]]).get(path[1])
