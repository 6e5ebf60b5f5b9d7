"""One record, in one of a few shapes."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Shape = Literal["text", "completion", "chat", "sharegpt", "instruction", "tokens"]

REASONING_KEYS = ("thinking", "reasoning_content", "reasoning", "tool_plan")
MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name", "train", "train_detail", *REASONING_KEYS)
"""The keys of a message that are read. `train` is whether the turn carried loss, where the row says so."""


@dataclass(repr=False, slots=True)
class Record:
    """What was read from one row. The keys of `parts` depend on the shape:

    text: `text`.
    completion: `prompt` and `completion`, both strings or both lists of messages.
    chat, sharegpt: `messages`.
    instruction: `instruction`, `input` and `output`, after `history` if there is a system turn or an earlier turn.
    tokens: `input_ids` and `trained`.

    Messages may come with `tools`, and with `variables` for the chat template.
    """

    source: str
    row: int
    shape: Shape
    parts: dict[str, Any]
    group: int | None = None
    """A hash of the group's id."""
    label: bool | None = None
    """Whether a KTO row is a desirable example. None for every other row."""
    person: int | None = None
    """A hash of the stated group's id or, if none is stated, of what looks like a person's id."""
    cells: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The values of the columns that name a person or that `[secrets]` names, by `column_key`."""

    @property
    def name(self) -> str:
        return f"{self.source} row {self.row}"

    @property
    def text(self) -> str:
        """The record's words without roles, markup or reasoning. Samples and stored baselines are keyed by it."""
        if self.shape == "text":
            return str(self.parts["text"])
        if self.shape == "tokens":
            return " ".join(map(str, self.parts["input_ids"]))
        return "\n".join(self._pieces())

    @property
    def reasoning(self) -> str:
        """The reasoning that the record's turns hold beside their content."""
        if self.shape == "text":
            return ""
        found: dict[str, None] = {}
        for turn in self.messages:
            if not turn.keys().isdisjoint(REASONING_KEYS):
                found |= {str(turn[key]): None for key in REASONING_KEYS if key in turn}
        return "\n".join(found)

    @property
    def full_text(self) -> str:
        """The record's words with its reasoning, for finding it in other records."""
        return f"{self.text}\n{reasoning}" if (reasoning := self.reasoning) else self.text

    @property
    def details(self) -> str:
        """All that was read besides `text`, such as roles, masks and the label. Copies are equal in both."""
        if self.shape == "text":
            return ""
        found: list[object] = [self.label]
        for key, part in self.parts.items():
            if isinstance(part, str):
                found.append(len(part))
            elif key in ("tools", "variables", "trained"):
                found.append(part)
            elif key != "input_ids":
                for turn in part:
                    found += turn["role"], len(str(turn.get("content", "")))
                    if len(turn) > 2 or "content" not in turn:
                        found += [(name, turn[name]) for name in MESSAGE_KEYS[2:] if name in turn]
        return repr(found)

    @property
    def reply(self) -> str:
        """The last turn or the completion, with any reasoning. Empty for plain text and tokens."""
        if self.shape in ("text", "tokens"):
            return ""
        return "\n".join(filter(None, [self.reasoning, *self._pieces()[-1:]]))

    @property
    def messages(self) -> list[Message]:
        """The turns that the row gives as messages, in order."""
        parts = self.parts
        if isinstance(parts.get("prompt"), list):
            return [*parts["prompt"], *parts["completion"]]
        return list(parts.get("messages") or parts.get("history", ()))

    def _pieces(self) -> list[str]:
        pieces = []
        for key, part in self.parts.items():
            if key not in ("tools", "variables"):
                pieces += [part] if isinstance(part, str) else [_message_text(message) for message in part]
        return [piece for piece in pieces if piece]

    def __repr__(self) -> str:
        return f"<Record {self.name}>"


def _message_text(message: Message) -> str:
    calls = message.get("tool_calls")
    return str(message.get("content", "")) + (json.dumps(calls, ensure_ascii=False, default=str) if calls else "")
