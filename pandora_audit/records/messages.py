"""Reads the turns of a chat, as OpenAI, ShareGPT, Anthropic, Bedrock and Gemini write them, into one form."""

import json
from collections.abc import Mapping
from typing import Any

from pandora_audit.records.fields import FieldPath, RowError, Unread, strings
from pandora_audit.records.record import MESSAGE_KEYS, Message

_RENAMED = {"from": "role", "value": "content", "parts": "content", "training_detail": "train_detail"}
_TRAIN_FLAGS = ("weight", "train", "training", "loss", "loss_mask", "masked")
_CALLS = ("tool_use", "toolUse", "functionCall", "function_call")
_RESULTS = ("tool_result", "toolResult", "functionResponse", "function_response")
_ID_KEYS = ("id", "toolUseId", "tool_use_id")
_THOUGHTS = ("thinking", "reasoning", "reasoningContent")


def read_messages(turns: object, path: FieldPath, unread: Unread) -> list[Message]:
    """Returns the turns as chat templates take them: a role, a content, and any tool calls and reasoning."""
    if not isinstance(turns, list):
        raise RowError("has messages that are not a list of objects with a role and a content")
    messages: list[Message] = []
    for turn in turns:
        if type(turn) is dict and len(turn) == 2 and type(turn.get("role")) is type(turn.get("content")) is str:
            messages.append(turn)
        elif isinstance(turn, Mapping):
            messages += _read_turn(turn, path, unread)
        else:
            raise RowError("has messages that are not a list of objects with a role and a content")
    return messages


def read_tools(tools: Any) -> Any:
    """Returns tool definitions in OpenAI's form, given that form, Bedrock's or Gemini's."""
    if isinstance(tools, Mapping) and len(tools.keys() - {"toolChoice"}) == 1:
        tools = tools.get("tools", tools)
    if not isinstance(tools, list):
        return tools
    found = []
    for tool in tools:
        match tool:
            case {"toolSpec": {"inputSchema": {"json": parameters}, **function}} if len(tool) == 1:
                found.append({"type": "function", "function": {**function, "parameters": parameters}})
            case {"functionDeclarations": [*functions]} if len(tool) == 1:
                found += [{"type": "function", "function": function} for function in functions]
            case _:
                found.append(tool)
    return found


def _read_turn(turn: Mapping[Any, Any], path: FieldPath, unread: Unread) -> list[Message]:
    message: Message = {}
    content_path = path
    for position, (key, value) in enumerate(turn.items(), 1):
        if value is None:
            continue
        name = _RENAMED.get(key, key)
        if name in _TRAIN_FLAGS and isinstance(value, int | float):
            message["train"] = bool(value) != (name == "masked")
        elif name == "function_call" and not turn.get("tool_calls"):
            message["tool_calls"] = [{"type": "function", "function": value}]
        elif name == "train_detail" and not isinstance(value, list):
            raise RowError("has a message whose `train_detail` is not a list")
        elif name in MESSAGE_KEYS and name not in message and name != "train":
            message[name] = value
            if name == "content":
                content_path = (*path, (key, position))
        else:
            unread.leave_out((*path, (key, position)), value)
            if name not in MESSAGE_KEYS:
                message[key] = value  # a template of the user's own may write it
    if not isinstance(message.get("role"), str):
        raise RowError("has a message with no role")
    if "parts" in turn and message["role"] == "model":
        message["role"] = "assistant"
    return _read_parts(message, content_path, unread) if isinstance(message.get("content"), list) else [message]


def _read_parts(message: Message, path: FieldPath, unread: Unread) -> list[Message]:
    """Returns the message with its list of parts as one string, after a `tool` turn for each result among them."""
    texts, thoughts, calls, results = [], [], [], []
    for given in message["content"]:
        if not isinstance(given, Mapping):
            texts.append(str(given))
            continue
        part = {key: value for key, value in given.items() if value is not None}
        kind = str(part.pop("type", None) or next(iter(part), "text"))
        kind = next((key for key in (*_CALLS, *_RESULTS, *_THOUGHTS) if key in part), kind)
        body = part[kind] if isinstance(part.get(kind), Mapping) else part
        kept: Any
        if kind in _CALLS:
            kept = {"name": body.get("name"), "arguments": _first(body, "input", "args", "arguments") or {}}
            calls.append({**_call_id(body, "id"), "type": "function", "function": kept})
        elif kind in _RESULTS:
            kept = _first(body, "content", "response")
            result = {"role": "tool", "content": _result(kept, (*path, (kind, 1)), unread)}
            results.append(result | _call_id(body, "tool_call_id"))
        elif kind in _THOUGHTS or part.get("thought") is True:
            kept = _first(body, "thinking", "reasoning", "text", "reasoningText")
            kept = "".join(text for place, text in strings(kept) if not place or place[-1][0] == "text")
            thoughts.append(kept)
        elif "text" in part:
            kept = part["text"]
            texts.append(str(kept))
            if len(part) == 1:
                continue
        else:
            unread.leave_out((*path, (kind, 1)), part.get(kind, True) if len(part) <= 1 else part)
            unread.refuse_prose((*path, (kind, 1)), part)
            continue
        read = {text for _, text in strings(kept)}
        for place, text in strings(part, path):
            if text not in read and place[-1][0] not in _ID_KEYS:
                # A signature is a long opaque string that vouches for the reasoning.
                signature = str(place[-1][0]).lower().endswith("signature") and " " not in text
                unread.leave_out(place, "" if signature else text)
    message["content"] = "".join(texts)
    if calls:
        beside = message.get("tool_calls", [])
        message["tool_calls"] = (beside if isinstance(beside, list) else [beside]) + calls
    if thoughts:  # Templates differ in the key under which they look for reasoning.
        keys = ("thinking", "reasoning_content", "reasoning")
        message |= dict.fromkeys(
            keys, "".join(dict.fromkeys(str(message.get(key, "")) for key in keys)) + "".join(thoughts)
        )
    return results if results and not (texts or calls or thoughts) else [*results, message]


def _result(content: object, path: FieldPath, unread: Unread) -> str:
    """Returns what a tool answered as text. Data is written as JSON."""
    if isinstance(content, list):
        return "".join(_result(part, path, unread) for part in content)
    if isinstance(content, Mapping):
        filled = {key: value for key, value in content.items() if value is not None and key != "type"}
        if content.get("type") == "image" or filled.keys() == {"image"}:
            unread.add((*path, ("image", 1)), content)
            return ""
        if filled.keys() in ({"text"}, {"json"}):
            [content] = filled.values()
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _call_id(body: Mapping[str, Any], key: str) -> dict[str, Any]:
    found = _first(body, *_ID_KEYS)
    return {key: found} if found else {}


def _first(body: Mapping[str, Any], *keys: str) -> Any:
    return next((body[key] for key in keys if body.get(key) is not None), "")
