"""One reader for each shape of row. It gets the row's values by role, and returns the parts of a record."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pandora_audit.records.fields import FieldPath, RowError, Unread
from pandora_audit.records.messages import read_messages, read_tools
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.record import Message, Shape

Values = dict[str, Any]
Parts = tuple[Shape, dict[str, Any]]


class Context(NamedTuple):
    """What a reader needs besides the values. Whatever it does not read, it hands to `unread`."""

    paths: dict[str, FieldPath]
    recipe: Recipe
    unread: Unread


def read_text(values: Values, context: Context) -> Parts:
    if len(values) == 1 and type(values["text"]) is str:
        return "text", values
    return "text", {"text": "\n".join(_string(value, "text") for value in values.values())}


def read_instruction(values: Values, context: Context) -> Parts:
    extras, system = _beside_the_turns(values, context)
    history = system + _history(_decoded(values.get("history"), "history"), context.paths, context.unread)
    parts = {role: _string(values.get(role), role) for role in ("instruction", "input", "output")}
    return "instruction", ({"history": history} if history else {}) | parts | extras


def read_chat(values: Values, context: Context) -> Parts:
    extras, system = _beside_the_turns(values, context)
    turns = _decoded(values["messages"], "messages") or []
    messages = system + read_messages(turns, context.paths["messages"], context.unread)
    return "sharegpt" if turns and "from" in turns[0] else "chat", {"messages": messages, **extras}


def read_pair(values: Values, context: Context) -> Parts:
    """Reads a prompt with its completion, or with the chosen side of a preference pair."""
    paths, recipe, unread = context
    if isinstance(values.get("prompt"), dict) and "messages" in values["prompt"]:  # OpenAI's preference pairs
        request = values["prompt"]
        for position, (key, value) in enumerate(request.items(), 1):
            if key not in ("messages", "tools") and value is not None:
                unread.leave_out((*paths["prompt"], (key, position)), value)
        values = values | {"prompt": request["messages"], "tools": request.get("tools") or values.get("tools")}
    extras, system = _beside_the_turns(values, context)
    role = "completion" if "completion" in values else "chosen"
    prompt, reply = values.get("prompt"), values[role]
    stated = system or (isinstance(recipe.columns, dict) and "tools" in recipe.columns)
    if not stated and not isinstance(prompt, list) and not isinstance(reply, list):
        for name in extras:  # Only a chat template would write them.
            unread.leave_out(paths[name], values[name])
        if "prompt" not in values:
            return "text", {"text": _string(reply, role)}
        return "completion", {"prompt": _string(prompt, "prompt"), "completion": _string(reply, role)}
    before = _turns(prompt, "user", paths.get("prompt", ()), unread)
    after = _turns(reply, "assistant", paths[role], unread)
    if len(after) > 1 and after[0]["role"] != "assistant" and role == "chosen":  # the chosen side has the prompt
        read = "\n".join(str(turn.get("content", "")) for turn in after)
        unread.refuse_prose(paths.get("prompt", ()), before, read=read)
        before, after = after[:-1], after[-1:]
    if not system + before:
        return "chat", {"messages": after, **extras}
    return "completion", {"prompt": system + before, "completion": after, **extras}


def read_tokens(values: Values, context: Context) -> Parts:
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
    return "tokens", {
        "input_ids": [ids[place] for place in kept],
        "trained": [all(mask[place] != ignored[role] for role, mask in masks.items()) for place in kept],
    }


def _beside_the_turns(values: Values, context: Context) -> tuple[dict[str, Any], list[Message]]:
    """Returns the row's tools and template variables, and its system turn."""
    extras = {}
    if tools := _decoded(values.get("tools"), "tools"):
        extras["tools"] = read_tools(tools)
    if variables := _decoded(values.get("variables"), "chat_template_kwargs"):
        extras["variables"] = variables
    system = values.get("system")
    return extras, _turns(system, "system", context.paths["system"], context.unread) if system else []


def _turns(value: Any, role: str, path: FieldPath, unread: Unread) -> list[Message]:
    """Reads a list of messages, or else one turn of `role`, given as a string, a message or content parts."""
    if isinstance(value, Mapping):
        value = [{**value, "role": role} if role == "system" else value]
    elif isinstance(value, str) or (role == "system" and isinstance(value, list)):
        value = [{"role": role, "content": value}]
    return read_messages(value or [], path, unread)


def _history(history: Any, paths: dict[str, FieldPath], unread: Unread) -> list[Message]:
    """Reads the earlier turns of an instruction row: pairs of a request and its reply, or messages."""
    if not history:
        return []
    if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        return [
            {"role": role, "content": _string(content, "history")}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_messages(history, paths["history"], unread)


def _string(value: object, role: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | Mapping | bytes):
        raise RowError(f"has a {role} of type {type(value).__name__}, where a string is expected")
    return "" if value is None else str(value)


def _decoded(value: Any, role: str) -> Any:
    """Returns a list or an object that a table's cell holds as JSON, or a `DataFrame` as an array."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value or "null")
    except ValueError:
        raise RowError(f"has {role} in a string that is not JSON") from None


def _integers(value: object, role: str) -> list[int]:
    numbers = _decoded(value, role)
    numbers = [] if numbers is None else numbers
    if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
        raise RowError(f"has {role} that are not a list of whole numbers")
    return numbers
