"""One record, in one of a few shapes."""

import json
from dataclasses import dataclass
from typing import Any, Literal

Message = dict[str, Any]
Shape = Literal["text", "completion", "chat", "sharegpt", "instruction", "tokens"]


@dataclass(repr=False, slots=True)
class Record:
    """`parts` by shape:

    text: text. completion: prompt and completion, both strings or both lists of messages. chat and sharegpt: messages.
    instruction: instruction, input, output. tokens: input_ids, trained. Messages may come with tools and variables.
    """

    source: str
    row: int
    shape: Shape
    parts: dict[str, Any]
    group: int | None = None
    """A hash of the group's id."""

    @property
    def name(self) -> str:
        return f"{self.source} row {self.row}"

    @property
    def text(self) -> str:
        """The record's words, without roles or markup, for comparing records."""
        if self.shape == "text":
            return str(self.parts["text"])
        if self.shape == "tokens":
            return " ".join(map(str, self.parts["input_ids"]))
        return "\n".join(self._pieces())

    @property
    def reply(self) -> str:
        """The last turn or the completion. Empty for plain text and tokens."""
        return "" if self.shape in ("text", "tokens") else "".join(self._pieces()[-1:])

    def _pieces(self) -> list[str]:
        pieces = []
        for key, part in self.parts.items():
            if key not in ("tools", "variables"):
                pieces += [part] if isinstance(part, str) else [message_text(message) for message in part]
        return [piece for piece in pieces if piece]

    def __repr__(self) -> str:
        return f"<Record {self.name}>"


def message_text(message: Message) -> str:
    calls = message.get("tool_calls")
    return str(message.get("content", "")) + (json.dumps(calls, ensure_ascii=False, default=str) if calls else "")
