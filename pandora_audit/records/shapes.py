"""Turns a row into a record, and accounts for every field of it that the record leaves out."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from pandora_audit.errors import InputError
from pandora_audit.records.fields import FieldPath, RowError, Unread, is_prose
from pandora_audit.records.layouts import KNOWN_COLUMNS, find_layout
from pandora_audit.records.messages import read_messages, read_tools
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.record import Message, Record, Shape

_REJECTED = ("rejected", "non_preferred_output")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MOST_PLANS = 1000


@dataclass(frozen=True, slots=True)
class _Plan:
    """How to read the rows that have one set of columns."""

    columns: dict[str, Any]
    """The column of each role."""
    paths: dict[str, FieldPath]
    """The path of each role."""
    watched: list[tuple[Any, FieldPath]]
    """The unread columns that must hold no prose."""
    media: list[tuple[Any, FieldPath]]
    """The columns for images, audio or video, which must be empty."""


class Shaper:
    """Reads rows under a recipe. Rows of one file may differ in shape."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.unread = Unread(recipe)
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def record(self, source: str, number: int, row: object) -> Record:
        """Returns the record of a row. Raises `InputError` if the row has prose that the record would lack."""
        try:
            if isinstance(row, str):
                if self.recipe.group is None:
                    return Record(source, number, "text", {"text": row})
                row = {"text": row}
            elif isinstance(row, list):
                row = {"messages": row}
            elif not isinstance(row, dict | Mapping):
                raise RowError(f"is {_kind(row)}, where a string or an object with named fields is expected")
            plan = self._plan(row)
            values = {role: row[column] for role, column in plan.columns.items()}
            record = Record(source, number, *self._parts(values, plan.paths))
            if "group" in values:
                record.group = _group(values["group"])
            if values.get("label") is not None:
                record.label = _LABELS.get(str(values["label"]).lower())
                if record.label is None:
                    self.unread.leave_out(plan.paths["label"], values["label"])
            for column, path in plan.watched:
                value = row[column]
                if is_prose(value) if type(value) is str else not isinstance(value, (int, float)):
                    # Many datasets give the prompt, say, both in a column of its own and among the messages.
                    copy = column_key(column) in KNOWN_COLUMNS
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
            columns = find_layout(row, self.recipe, self.unread)
            paths = {column: ((column, position),) for position, column in enumerate(row, 1)}
            read = {column for role, column in columns.items() if role != "group"}
            pair = "chosen" in columns or "chosen" in map(column_key, row)
            watched: list[tuple[Any, FieldPath]] = []
            for column, path in paths.items():
                if column not in read and row[column] is not None:
                    self.unread.add(path, row[column])
                    by_rule = column == columns.get("group") or (pair and column_key(column) in _REJECTED)
                    if not by_rule and not self.unread.ignores(path):
                        self.unread.refuse_prose(path, column)
                        watched.append((column, path))
            media = [(column, path) for column, path in watched if self.unread.is_media(path)]
            plan = _Plan(columns, {role: paths[column] for role, column in columns.items()}, watched, media)
            if len(self._plans) < _MOST_PLANS:
                self._plans[key] = plan
        return plan

    def _parts(self, values: dict[str, Any], paths: dict[str, FieldPath]) -> tuple[Shape, dict[str, Any]]:
        if "text" in values:
            if len(values) == 1 and type(values["text"]) is str:
                return "text", values
            texts = [_string(value, "text") for role, value in values.items() if role != "group"]
            return "text", {"text": "\n".join(texts)}
        if "input_ids" in values:
            return "tokens", _tokens(values)
        if isinstance(values.get("prompt"), dict) and "messages" in values["prompt"]:  # OpenAI's preference pairs
            request = values["prompt"]
            for position, (key, value) in enumerate(request.items(), 1):
                if key not in ("messages", "tools") and value is not None:
                    self.unread.leave_out((*paths["prompt"], (key, position)), value)
            values = values | {"prompt": request["messages"], "tools": request.get("tools") or values.get("tools")}
        extras = {}
        if tools := _decoded(values.get("tools"), "tools"):
            extras["tools"] = read_tools(tools)
        if variables := _decoded(values.get("variables"), "chat_template_kwargs"):
            extras["variables"] = variables
        system = self._turns(values["system"], "system", paths["system"]) if values.get("system") else []
        if "instruction" in values:
            history = system + self._history(_decoded(values.get("history"), "history"), paths)
            parts = {role: _string(values.get(role), role) for role in ("instruction", "input", "output")}
            return "instruction", ({"history": history} if history else {}) | parts | extras
        if "messages" in values:
            turns = _decoded(values["messages"], "messages") or []
            messages = system + read_messages(turns, paths["messages"], self.unread)
            return "sharegpt" if turns and "from" in turns[0] else "chat", {"messages": messages, **extras}
        return self._pair(values, paths, system, extras)

    def _pair(
        self, values: dict[str, Any], paths: dict[str, FieldPath], system: list[Message], extras: dict[str, Any]
    ) -> tuple[Shape, dict[str, Any]]:
        """Reads a prompt with its completion, or with the chosen side of a preference pair."""
        role = "completion" if "completion" in values else "chosen"
        prompt, reply = values.get("prompt"), values[role]
        stated = system or (isinstance(self.recipe.columns, dict) and "tools" in self.recipe.columns)
        if not stated and not isinstance(prompt, list) and not isinstance(reply, list):
            for name in extras:  # Only a chat template would write them.
                self.unread.leave_out(paths[name], values[name])
            if "prompt" not in values:
                return "text", {"text": _string(reply, role)}
            return "completion", {"prompt": _string(prompt, "prompt"), "completion": _string(reply, role)}
        before = self._turns(prompt, "user", paths.get("prompt", ()))
        after = self._turns(reply, "assistant", paths[role])
        if len(after) > 1 and after[0]["role"] != "assistant" and role == "chosen":  # the chosen side has the prompt
            read = "\n".join(str(turn.get("content", "")) for turn in after)
            self.unread.refuse_prose(paths.get("prompt", ()), before, read=read)
            before, after = after[:-1], after[-1:]
        if not system + before:
            return "chat", {"messages": after, **extras}
        return "completion", {"prompt": system + before, "completion": after, **extras}

    def _turns(self, value: Any, role: str, path: FieldPath) -> list[Message]:
        """Reads a list of messages, or else one turn of `role`, given as a string, a message or content parts."""
        if isinstance(value, Mapping):
            value = [{**value, "role": role} if role == "system" else value]
        elif isinstance(value, str) or (role == "system" and isinstance(value, list)):
            value = [{"role": role, "content": value}]
        return read_messages(value or [], path, self.unread)

    def _history(self, history: Any, paths: dict[str, FieldPath]) -> list[Message]:
        """Reads the earlier turns of an instruction row: pairs of a request and its reply, or messages."""
        if not history:
            return []
        if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            return [
                {"role": role, "content": _string(content, "history")}
                for pair in history
                for role, content in zip(("user", "assistant"), pair, strict=True)
            ]
        return read_messages(history, paths["history"], self.unread)


def _kind(value: object) -> str:
    return f"of type {type(value).__name__}"


def _group(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = "" if value is None else str(value).strip().casefold()
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 1 if name else None


def _string(value: object, role: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | Mapping | bytes):
        raise RowError(f"has a {role} {_kind(value)}, where a string is expected")
    return "" if value is None else str(value)


def _decoded(value: Any, role: str) -> Any:
    """Returns a list or an object that a table's cell holds as JSON, or a `DataFrame` as an array."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value or "null")
    except ValueError:
        raise RowError(f"has {role} in a string that is not JSON") from None


def _tokens(values: dict[str, Any]) -> dict[str, Any]:
    ids = _integers(values["input_ids"], "input_ids")
    masks = {
        role: _integers(values[role], role)
        for role in ("labels", "completion_mask", "assistant_masks", "attention_mask")
        if values.get(role) is not None
    }
    for role, mask in masks.items():
        if len(mask) != len(ids):
            raise RowError(f"has {len(ids)} input_ids but {len(mask)} {role}")
    real = masks.pop("attention_mask", [1] * len(ids))
    ignored = {"labels": -100, "completion_mask": 0, "assistant_masks": 0}
    kept = [place for place, flag in enumerate(real) if flag]
    return {
        "input_ids": [ids[place] for place in kept],
        "trained": [all(mask[place] != ignored[role] for role, mask in masks.items()) for place in kept],
    }


def _integers(value: object, role: str) -> list[int]:
    numbers = _decoded(value, role)
    numbers = [] if numbers is None else numbers
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise RowError(f"has {role} that are not a list of whole numbers")
    return numbers
