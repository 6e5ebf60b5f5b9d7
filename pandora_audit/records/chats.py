"""Writes a chat through its template, finds each turn in the result, and checks that no words were lost."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pandora_audit.errors import InputError, printable
from pandora_audit.records.fields import is_known_name, is_prose, strings
from pandora_audit.records.recipe import Recipe, column_key
from pandora_audit.records.record import REASONING_KEYS, Message
from pandora_audit.records.tokens import shared_length

STANDARD_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MARKUP = re.compile(r"<[^<>\s]{1,30}>|/(?:no_)?think\b|/system_override")  # which a template may act on, and drop
_NOT_A_LETTER = re.compile(r"\\+[nrtbf]|[\W_]")
_FILLER = "\ue000"  # a private-use character, with which no real turn begins

Span = tuple[int, int]


class LostWordsError(InputError):
    """A way of writing a record leaves out some of its words."""


def standard_role(turn: Message) -> str:
    """Returns the name that chat templates use for the role of `turn`, or its own if we know of none."""
    return str(STANDARD_ROLES.get(turn["role"].lower(), turn["role"]))


def is_ignored(name: str, recipe: Recipe) -> bool:
    """Returns whether `ignore` names this role or key of a message. The names for reasoning stand for each other."""
    if not recipe.ignore or not _is_optional(name):
        return False
    names = REASONING_KEYS if name in REASONING_KEYS else (column_key(name),)
    return any(column_key(entry).rpartition(".")[2] in names for entry in recipe.ignore)


def _is_optional(name: str) -> bool:
    """Returns False for what makes up a chat, which a column of the same name in `ignore` must not take away."""
    return STANDARD_ROLES.get(str(name).lower(), name) not in ("role", "content", "user", "assistant")


def with_arguments(turn: Message, *, parsed: bool) -> Message:
    """Returns `turn` with the arguments of its tool calls as objects, or else as JSON strings, as OpenAI has them."""

    def recast(call: Any) -> Any:
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            if "function" in call:
                return {**call, "function": recast(call["function"])}
            if isinstance(given := call["arguments"], str) == parsed:
                return {
                    **call,
                    "arguments": json.loads(given or "{}") if parsed else json.dumps(given, ensure_ascii=False),
                }
        return call

    calls = turn.get("tool_calls")
    return {**turn, "tool_calls": [recast(call) for call in calls]} if isinstance(calls, list) else turn


@dataclass(frozen=True, repr=False)
class Chat:
    """The turns of one record under one template."""

    name: str
    turns: list[Message]
    parts: dict[str, Any]
    tokenizer: Any
    recipe: Recipe

    @classmethod
    def accepted(cls, name: str, turns: list[Message], parts: dict[str, Any], tokenizer: Any, recipe: Recipe) -> Chat:
        """Returns the chat as given or, where the template needs that, with empty contents and recast arguments."""
        if not (recipe.chat_template or tokenizer.chat_template):
            raise InputError(
                f"{name} is a chat, but the tokenizer has no chat template. Save the tokenizer used in training "
                "beside the model, or set `chat_template` under [data]."
            )
        filled = [{"content": "", **turn} for turn in turns]
        attempts = [turns, filled, *([with_arguments(turn, parsed=each) for turn in filled] for each in (True, False))]
        rendered, failure = [], ""
        for attempt in (each for place, each in enumerate(attempts) if each not in attempts[:place]):
            chat = cls(name, attempt, parts, tokenizer, recipe)
            try:
                if chat.lost is None:
                    return chat
                rendered.append(chat)
            except Exception as error:  # A template can raise anything, and its message may quote the record.
                failure = type(error).__name__
        if not rendered:
            raise InputError(
                f"The chat template refuses {name} ({failure}): it may not take these roles, their order or these "
                "tool calls. If training used another template, set `chat_template` under [data]."
            )
        return rendered[-1]

    @cached_property
    def text(self) -> str:
        return str(self._apply(self.turns, tokenize=False))

    @cached_property
    def lost(self) -> LostWordsError | None:
        """The error that names the first field whose words `text` lacks, if there is one."""
        return self.lost_from(self.text)

    @cached_property
    def marked(self) -> list[int] | None:
        """The mask of the assistant's tokens, if the template marks them with `{% generation %}`."""
        if not _GENERATION_MARK.search(self._template):
            return None
        return list(self._apply(self.turns, return_dict=True, return_assistant_tokens_mask=True)["assistant_masks"])

    def lost_from(self, text: str) -> LostWordsError | None:
        """Returns the error that names the first field whose words `text` lacks, if there is one."""
        wanted = [
            (turn, key, piece)
            for turn, key, words in self._words()
            for piece in _MARKUP.split(words)
            if piece and not piece.isspace()
        ]
        # Words are counted, since a dropped turn may say what another one says too.
        times = Counter(piece for _, _, piece in wanted)
        changed = [(turn, key, piece) for turn, key, piece in wanted if text.count(piece.strip()) < times[piece]]
        letters = _letters(text) if changed else ""  # a template may escape or respace what it keeps
        for turn, key, piece in sorted(changed, key=lambda each: each[1] in ("user", "assistant")):
            if letters.count(_letters(piece)) < times[piece]:
                known = is_known_name(key, self.recipe) or key in STANDARD_ROLES
                what = f"the `{printable(key)}` text" if known else "the text, under a role that it does not know,"
                where = "" if turn is None else f", turn {turn + 1}"
                return LostWordsError(
                    f"The chat template drops {what} of {self.name}{where}, so a leak of it would be missed. If it was "
                    "trained on, set `chat_template` or `prompt_format` under [data] to what training used."
                    + " If training dropped it too, add its name to `ignore`."
                    * _is_optional(key)
                )
        return None

    def prompt(self, count: int) -> str:
        """Returns the first `count` turns, followed by what opens a reply."""
        return self._render(self.turns[:count], add_generation_prompt=True)

    def span(self, place: int) -> Span:
        """Returns where in `text` a turn lies, from the end of its header to the end of its closing marker."""
        before, text = self.turns[:place], self.text
        # Some templates write a turn differently until a later user turn follows, so fillers stand in for those.
        user = {"role": "user", "content": _FILLER}
        role = self.turns[place]["role"]
        opening = self.prompt(place) if role == "assistant" else ""
        start = _shared(opening, text)
        if start < len(opening) or not opening:
            fillers = [{"role": role, "content": _FILLER}] + [user] * (role != "user")
            start = max(start, _shared(self._render([*before, *fillers]) or self._render(before), text))
        if place and not start and not self._render(before):
            raise InputError(
                f"The chat template refuses the first turns of {self.name} alone, so its replies cannot be found. Give "
                "the rows as `input_ids` and `labels`, or set `chat_template` under [data]."
            )
        alone = text if place == len(self.turns) - 1 else self._render(self.turns[: place + 1])
        end = _shared(alone, text)
        if end < len(alone) or not alone:
            reach = max(end, _shared(self._render([*self.turns[: place + 1], user]), text))
            closings = (
                found + size for size in (32, 16, 8, 4) if (found := text.rfind(alone[-size:], start, reach)) >= 0
            )
            end = max(end, next(closings, reach) if alone else reach)
        return start, max(start, end)

    def as_generated(self, spans: dict[int, Span]) -> tuple[str, dict[int, Span]]:
        """Returns the text and the new spans with every reply written as it was when it was the last one.

        Templates of reasoning models drop the thinking block from earlier replies. The templates that TRL swaps in
        for `assistant_only_loss` keep it.
        """
        text, done, moved = "", 0, {}
        for place, (start, end) in spans.items():
            body, header = self.text[start:end], self.text[max(0, start - 12) : start]
            is_reply = self.turns[place]["role"] == "assistant"
            opening, alone = (self.prompt(place), self._render(self.turns[: place + 1])) if is_reply else ("", "")
            opened = _shared(opening, alone)
            unscored = ""
            if place == len(self.turns) - 1 and opened == start and opening[opened:].strip() not in body:
                # Some templates open a reply with an empty thinking block that they leave out of a finished one.
                unscored = opening[opened:]
            elif (found := alone.rfind(header, 0, opened)) >= 0 and alone.endswith(body):
                unscored, body = alone[found + len(header) : opened], alone[opened:]
            text += self.text[done:start] + unscored
            moved[place] = len(text), len(text) + len(body)
            text, done = text + body, end
        return text + self.text[done:], moved

    def _words(self) -> Iterator[tuple[int | None, str, str]]:
        """Yields each string that must reach the tokens, after its turn's place and the name to `ignore` it by."""
        for key, name in (("tools", "tools"), ("variables", "chat_template_kwargs")):
            if not is_ignored(name, self.recipe):
                yield from ((None, name, text) for _, text in strings(self.parts.get(key)) if is_prose(text))
        for place, turn in enumerate(self.turns):
            found = [(turn["role"], text) for _, text in strings(turn.get("content"))]
            if turn.get("tool_calls"):
                found += [
                    ("tool_calls", text)
                    for path, text in strings(with_arguments(turn, parsed=True)["tool_calls"])
                    if is_prose(text) or any(key == "arguments" for key, _ in path)
                ]
            if standard_role(turn) == "assistant" and isinstance(content := turn.get("content"), str):
                thought, mark, answer = content.rpartition("</think>")
                found[:1] = [("reasoning", thought), (turn["role"], answer)] if mark else found[:1]
            thoughts = {text: key for key in reversed(REASONING_KEYS) for _, text in strings(turn.get(key))}
            found += [(key, text) for text, key in thoughts.items()]
            for key in ("name", "tool_call_id", "train_detail"):
                found += [(key, text) for _, text in strings(turn.get(key)) if is_prose(text)]
            yield from ((place, key, text) for key, text in found if not is_ignored(key, self.recipe))

    @cached_property
    def _template(self) -> str:
        template = self.tokenizer.get_chat_template(self.recipe.chat_template, self.parts.get("tools"))
        return _TODAY.sub(lambda call: repr(self.recipe.template_date.strftime(call["format"])), template)

    def _render(self, turns: list[Message], **options: Any) -> str:
        """Returns part of the chat as text, or nothing if the template takes only whole chats."""
        try:
            return str(self._apply(turns, tokenize=False, **options))
        except Exception:
            return ""

    def _apply(self, turns: list[Message], **options: Any) -> Any:
        variables = self.recipe.template_variables | self.parts.get("variables", {})
        return self.tokenizer.apply_chat_template(
            turns, tools=self.parts.get("tools"), chat_template=self._template, **options, **variables
        )


def _shared(first: str, second: str) -> int:
    return len(first) if second.startswith(first) else shared_length(first, second)


def _letters(text: str) -> str:
    """Returns the letters and digits of `text`, which are the same whether or not it was written as JSON."""
    unescaped = re.sub(r"\\+u([0-9a-f]{4})", lambda code: chr(int(code[1], 16)), text)
    return _NOT_A_LETTER.sub("", unescaped).lower()
