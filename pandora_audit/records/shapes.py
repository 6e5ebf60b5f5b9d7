"""Turns a row into a record, and accounts for every field of it that the record leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.records.cells import Cells
from pandora_audit.records.fields import FieldPath, RowError, Unread, is_prose
from pandora_audit.records.layouts import KNOWN_COLUMNS, Reader, find_layout
from pandora_audit.records.readers import Context
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.record import Record

_REJECTED = ("rejected", "non_preferred_output")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MOST_PLANS = 1000


@dataclass(frozen=True, slots=True)
class _Plan:
    """How to read the rows that have one set of columns."""

    columns: dict[str, Any]
    """The column of each role."""
    read: Reader
    context: Context
    watched: list[tuple[Any, FieldPath]]
    """The unread columns that must hold no prose."""
    media: list[tuple[Any, FieldPath]]
    """The columns for images, audio or video, which must be empty."""
    cells: Cells


class Shaper:
    """Reads rows under a recipe. Rows of one file may differ in shape."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.unread = Unread(recipe)
        self.person_column: str | None = None
        """The printable name of the first column that looked like a person's id."""
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def record(self, source: str, number: int, row: object) -> Record:
        """Returns the record of a row. Raises `InputError` if the row has prose that the record would lack."""
        try:
            if isinstance(row, str):
                if not isinstance(self.recipe.group, str):
                    return Record(source, number, "text", {"text": row})
                row = {"text": row}
            elif isinstance(row, list):
                row = {"messages": row}
            elif not isinstance(row, dict | Mapping):
                raise RowError(
                    f"is of type {type(row).__name__}, where a string or an object with named fields is expected"
                )
            plan = self._plan(row)
            values = {role: row[column] for role, column in plan.columns.items()}
            record = Record(source, number, *plan.read(values, plan.context))
            if column := plan.cells.read(row, record):
                self.person_column = self.person_column or column
            if values.get("label") is not None:
                record.label = _LABELS.get(str(values["label"]).lower())
                if record.label is None:
                    self.unread.leave_out(plan.context.paths["label"], values["label"])
            for column, path in plan.watched:
                value = row[column]
                if is_prose(value) if type(value) is str else not isinstance(value, (int, float)):
                    # Many datasets give the prompt, say, both in a column of its own and among the messages.
                    copy = column_key(column) in KNOWN_COLUMNS or plan.cells.keeps_part_of(column)
                    self.unread.refuse_prose(path, value, read=record.text if copy else "")
            for column, path in plan.media:
                self.unread.add(path, row[column])
            return record
        except RowError as error:
            raise InputError(f"{source} row {number} {error}.") from None
        except RecursionError:
            raise InputError(f"{source} row {number} is nested too deeply to read.") from None

    def leave_out(self, source: str, fields: Mapping[str, Any]) -> None:
        """Accounts for the fields that a file holds beside its rows."""
        try:
            for position, (key, value) in enumerate(fields.items(), 1):
                if value is not None:
                    self.unread.leave_out(((key, position),), value)
        except RowError as error:
            raise InputError(f"Beside its rows, {source} {error}.") from None

    def layout(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Returns the column of `row` for each role that is read."""
        return self._plan(row).columns

    def _plan(self, row: Mapping[Any, Any]) -> _Plan:
        key = (*row, *[value is None for value in row.values()])  # Arrow fills gaps with nulls
        if (plan := self._plans.get(key)) is None:
            columns, reader = find_layout(row, self.recipe, self.unread)
            paths = {column: ((column, position),) for position, column in enumerate(row, 1)}
            read = set(columns.values())
            cells = Cells(row, read, self.recipe, self.unread)
            pair = "chosen" in columns or "chosen" in map(column_key, row)
            watched: list[tuple[Any, FieldPath]] = []
            for column, path in paths.items():
                if column not in read and row[column] is not None:
                    self.unread.add(path, row[column])
                    by_rule = (column,) == cells.group or (pair and column_key(column) in _REJECTED)
                    if not by_rule and not self.unread.ignores(path):
                        self.unread.refuse_prose(path, column)
                        watched.append((column, path))
            media = [(column, path) for column, path in watched if self.unread.is_media(path)]
            context = Context({role: paths[column] for role, column in columns.items()}, self.recipe, self.unread)
            plan = _Plan(columns, reader, context, watched, media, cells)
            if len(self._plans) < _MOST_PLANS:
                self._plans[key] = plan
        return plan
