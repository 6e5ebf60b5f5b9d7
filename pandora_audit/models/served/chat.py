"""For a server that takes only chats: turns templated text back into messages, and asks for the reply."""

import re
from functools import lru_cache
from typing import Any

from pandora_audit.errors import InputError
from pandora_audit.models.served.routes import checked_reply
from pandora_audit.models.served.server import Server

_REPLY_TOKENS = 1024
_MARK = "\ue000"  # from Unicode's private area, so that no template holds it

type Turns = tuple[tuple[str, str], ...]


class Chat:
    def __init__(self, server: Server, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise InputError(f"{server.host} takes only chats, and the tokenizer has no chat template to read them by.")
        self._server, self._tokenizer = server, tokenizer
        self._opening, self._to_reply, self._to_user, _ = self._separators("user", "assistant", "user")
        try:
            self._system, self._after_system, _ = self._separators("system", "user")
        except Exception:  # the template has no system turn
            self._system = self._after_system = _MARK
        self.reply = lru_cache(maxsize=4096)(self.ask)

    def _separators(self, *roles: str) -> list[str]:
        return self._rendered(tuple((role, _MARK) for role in roles)).split(_MARK)

    def _rendered(self, turns: Turns) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def split(self, text: str) -> tuple[Turns, str] | None:
        """Returns the turns before the reply in which the text ends, and that reply so far. None if it ends in none."""
        asked = re.split(f"{re.escape(self._to_reply)}|{re.escape(self._to_user)}", text)
        if len(asked) % 2:
            return None
        first = asked[0]
        if first.startswith(self._opening) and self._opening != self._system:
            turns = [("user", first.removeprefix(self._opening))]
        elif first.startswith(self._system) and self._after_system in first:
            system, _, user = first.removeprefix(self._system).partition(self._after_system)
            turns = [("system", system), ("user", user)]
        else:
            turns = [("user", first.removeprefix(self._opening))]
        turns += [("user" if index % 2 else "assistant", content) for index, content in enumerate(asked[1:-1])]
        before = self._rendered(tuple(turns))
        return (tuple(turns), text.removeprefix(before)) if text.startswith(before) else None

    def request(self, turns: Turns, tokens: int) -> tuple[str, dict[str, Any]]:
        messages = [{"role": role, "content": content} for role, content in turns]
        asked = {"model": self._server.model, "messages": messages, "temperature": 0, "max_tokens": tokens}
        return f"{self._server.client.address.api}/chat/completions", asked

    def ask(self, turns: Turns, tokens: int = _REPLY_TOKENS) -> str:
        client = self._server.client
        with client.reading():
            return (
                checked_reply(self._server, client.ask(*self.request(turns, tokens)))["choices"][0]["message"][
                    "content"
                ]
                or ""
            )
