"""Recognises the shape of a row and turns it into a record."""

import json
import re
from collections.abc import Mapping
from typing import Any

import xxhash

from pandora_audit.errors import InputError, did_you_mean
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Message, Record, Shape

# Role -> column, tried in the order in which TRL would pick among them.
_LAYOUTS: list[dict[str, str]] = [
    {"input_ids": "input_ids"},
    {"prompt": "prompt", "completion": "completion"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "chosen": "chosen"},
    {"prompt": "input", "chosen": "preferred_output"},
    {"text": "text"},
    {"chosen": "chosen"},
    {"instruction": "instruction", "output": "output"},
    {"instruction": "instruction", "output": "response"},
]
_OPTIONAL = {
    "labels": ["labels"],
    "attention_mask": ["attention_mask"],
    "completion_mask": ["completion_mask"],
    "assistant_masks": ["assistant_masks"],
    "tools": ["tools"],
    "variables": ["chat_template_kwargs"],
    "system": ["system"],
    "input": ["input", "context"],
}
KNOWN_COLUMNS = frozenset(column for layout in _LAYOUTS for column in layout.values())


class RowError(Exception):
    """What is wrong with a row, to follow its name in a message."""


def column_key(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def looks_like_a_name(column: object) -> bool:
    """Only such columns are ever shown: in a file with no header, the first record would be taken for one."""
    return re.fullmatch(r"(?!.*\d{3})[^\W\d][\w.:-]{0,23}( [\w-]{1,12})?", str(column).strip()) is not None


class Shaper:
    """Reads rows under a recipe. Rows of one file may differ in shape."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._layouts: dict[tuple[Any, ...], dict[str, Any]] = {}

    def record(self, source: str, number: int, row: object) -> Record:
        try:
            if isinstance(row, str):
                if self._recipe.group is None:
                    return Record(source, number, "text", {"text": row})
                row = {"text": row}
            elif isinstance(row, list):
                row = {"messages": row}
            elif not isinstance(row, Mapping):
                raise RowError(f"is {_kind(row)}, where a string or an object with named fields is expected")
            values = {role: row[column] for role, column in self.layout(row).items()}
            group = _group(values.pop("group", None))
            return Record(source, number, *_parts(values), group)
        except RowError as error:
            raise InputError(f"{source} row {number} {error}.") from None

    def layout(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Role -> column."""
        present = tuple(key for key, value in row.items() if value is not None)  # Arrow fills gaps with nulls
        if (known := self._layouts.get((present, *row))) is None:
            known = self._layouts[present, *row] = self._layout(row, present)
        return known

    def _layout(self, row: Mapping[Any, Any], present: tuple[Any, ...]) -> dict[str, Any]:
        columns = {column_key(name): name for name in row}
        stated, group = self._recipe.columns, self._recipe.group
        layout: dict[str, Any]
        if isinstance(stated, dict):
            layout = {role: _find(name, row, "columns") for role, name in stated.items()}
        elif stated:
            names = self._recipe.named_columns()
            layout = {f"text{place or ''}": _find(name, row, "columns") for place, name in enumerate(names)}
        else:
            layout = self._infer(row, columns, {column_key(name) for name in present})
        for role, options in _OPTIONAL.items():
            found = [columns[name] for name in options if name in columns and columns[name] not in layout.values()]
            if found:
                layout.setdefault(role, found[0])
        if group is not None:
            layout["group"] = _find(group, row, "group")
        return layout

    def _infer(self, row: Mapping[Any, Any], columns: dict[str, Any], filled: set[str]) -> dict[str, Any]:
        for available in (filled, columns.keys()):
            for layout in _LAYOUTS:
                if set(layout.values()) <= available:
                    return {role: columns[name] for role, name in layout.items()}
        candidates = [
            name
            for key, name in columns.items()
            if isinstance(row[name], str | None)
            and not re.fullmatch(r"(.*_)?(id|index)|", key)
            and key != column_key(self._recipe.group)
        ]
        if len(candidates) == 1 and not any(isinstance(value, list | dict) for value in row.values()):
            return {"text": candidates[0]}
        if not candidates and not any(isinstance(value, list | dict) for value in row.values()):
            raise RowError(f"has no column with text, only {_listed(row)}")
        raise RowError(
            f"has the columns {_listed(row)}, and it is not clear which were trained on. Set `columns` under [data]: "
            'one column\'s name, a list to join with line breaks, or a table such as {prompt = "a", completion = "b"}'
        )


def _find(name: str, row: Mapping[Any, Any], setting: str) -> Any:
    matches = [name] if name in row else [column for column in row if column_key(column) == column_key(name)]
    if not matches:
        hint = did_you_mean(name, [str(column) for column in row if looks_like_a_name(column)]).rstrip("?")
        raise RowError(
            f"has no column `{name}`, which `data.{setting}` names. It has {_listed(row)}{hint and '.' + hint}"
        )
    return matches[0]


def _listed(row: Mapping[Any, Any]) -> str:
    names = [f"`{name}`" if looks_like_a_name(name) else "(a name that may be text)" for name in list(row)[:30]]
    return ", ".join(names) or "(none)"


def _kind(value: object) -> str:
    return f"of type {type(value).__name__}"


def _group(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    name = "" if value is None else str(value).strip().casefold()
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace")) >> 1 if name else None


def _parts(values: dict[str, Any]) -> tuple[Shape, dict[str, Any]]:
    if "text" in values:
        texts = [_string(value, "text") for role, value in values.items() if role.startswith("text")]
        return "text", {"text": "\n".join(texts)}
    if "input_ids" in values:
        return "tokens", _tokens(values)
    if "instruction" in values and "output" in values:
        return "instruction", {role: _string(values.get(role), role) for role in ("instruction", "input", "output")}
    prompt, reply = values.get("prompt"), values.get("completion", values.get("chosen"))
    if isinstance(prompt, Mapping):  # OpenAI's preference pairs
        values, prompt = {**values, "tools": prompt.get("tools")}, prompt.get("messages")
    extras = {role: _decoded(values[role], role) for role in ("tools", "variables") if values.get(role)}
    if "messages" in values:
        turns = _decoded(values["messages"] or [], "messages")
        system = [{"role": "system", "content": _string(values["system"], "system")}] if values.get("system") else []
        messages = system + _messages(turns)
        return "sharegpt" if turns and "from" in turns[0] else "chat", {"messages": messages, **extras}
    if "completion" not in values and "chosen" not in values:
        raise RowError(
            "cannot be read with these `data.columns`. Name text, messages, input_ids, prompt and completion, "
            "or instruction and output"
        )
    if not isinstance(prompt, list) and not isinstance(reply, list):
        if "prompt" not in values:
            return "text", {"text": _string(reply, "completion")}
        return "completion", {"prompt": _string(prompt, "prompt"), "completion": _string(reply, "completion")}
    before, after = _turns(prompt, "user"), _turns(reply, "assistant")
    if len(after) > 1 and after[0]["role"] != "assistant" and "chosen" in values:  # the chosen side repeats the prompt
        before, after = after[:-1], after[-1:]
    if not before:
        return "chat", {"messages": after, **extras}
    return "completion", {"prompt": before, "completion": after, **extras}


def _string(value: object, role: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | Mapping | bytes):
        raise RowError(f"has a {role} {_kind(value)}, where a string is expected")
    return "" if value is None else str(value)


def _decoded(value: object, role: str) -> Any:
    """A table's cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RowError(f"has {role} in a string that is not JSON") from None


def _turns(value: object, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value or [])


def _messages(turns: object) -> list[Message]:
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise RowError("has messages that are not a list of objects with a role and a content")
    messages = []
    for turn in turns:
        renamed = {"from": "role", "value": "content"}
        message = {renamed.get(key, key): value for key, value in turn.items() if value is not None}
        if not isinstance(message.get("role"), str):
            raise RowError("has a message with no role")
        if isinstance(content := message.get("content"), list):
            message["content"] = "".join(
                str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content
            )
        messages.append(message)
    return messages


def _tokens(values: dict[str, Any]) -> dict[str, Any]:
    ids = _integers(values["input_ids"] or [], "input_ids")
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
    numbers = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise RowError(f"has {role} that are not a list of whole numbers")
    return numbers
