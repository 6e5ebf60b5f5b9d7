"""Turns records into token ids as TRL's `SFTTrainer` does: each record is tokenized whole, once, and then cut."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.records.recipe import PromptFormat, Recipe
from pandora_audit.records.record import Message, Record
from pandora_audit.records.tokens import Tokens, shared_length
from pandora_audit.stats.estimate import Bools, Ints

_CHARACTERS_PER_TOKEN = 64  # far above any real average, so that cutting text first changes no token that is kept
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_ASSISTANT_ROLES = {"assistant", "model", "gpt", "function_call"}

# The prompts of Stanford Alpaca (Taori et al. 2023), which must match to the letter.
_ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n"
)
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)

_Encoded = tuple[list[int], Bools, bool]
"""The ids, which of them are replies, and whether we appended the last."""


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    recipe: Recipe
    limit: int
    """How many tokens of a record are read."""
    foreign: Ints
    """Ids that the base does not know."""
    prompt_format: PromptFormat = "chat"

    @property
    def template(self) -> Any:
        return self.recipe.chat_template or self.tokenizer.chat_template

    def formats(self, records: Sequence[Record]) -> list[PromptFormat]:
        """The ways in which these rows may have been turned into text."""
        shapes = {record.shape for record in records}
        if self.recipe.prompt_format:
            return [self.recipe.prompt_format]
        if "instruction" in shapes:
            return ["chat", "alpaca", "plain"] if self.template else ["alpaca", "plain"]
        return ["chat", "sharegpt"] if "sharegpt" in shapes else ["chat"]

    def encode(self, record: Record) -> Tokens:
        ids, reply, appended = self._encode(record, _shortened(record.parts, self.limit * _CHARACTERS_PER_TOKEN))
        array = np.array(ids, np.int64)
        scorable = ~np.isin(array, self.foreign) if len(self.foreign) else np.ones(len(ids), bool)
        scorable[:1] = False
        scorable[len(ids) - appended :] = False
        if record.shape == "tokens":
            scorable &= reply
        return Tokens(
            array[: self.limit], reply[: self.limit], scorable[: self.limit], len(ids) - appended > self.limit
        )

    def _encode(self, record: Record, parts: dict[str, Any]) -> _Encoded:
        match record.shape:
            case "text":
                return self._plain("", parts["text"])
            case "tokens":
                if not all(0 <= token < len(self.tokenizer) for token in parts["input_ids"]):
                    raise InputError(f"{record.name} has input_ids that the target's tokenizer does not have.")
                return parts["input_ids"], np.array(parts["trained"], bool), False
            case "instruction":
                request = "\n\n".join(filter(None, [parts["instruction"], parts["input"]]))
                if self.prompt_format == "alpaca":
                    return self._plain(
                        (_ALPACA_WITH_INPUT if parts["input"] else _ALPACA).format(**parts), parts["output"]
                    )
                if self.prompt_format == "plain":
                    return self._plain(request + "\n\n", parts["output"])
                turns = [{"role": "user", "content": request}, {"role": "assistant", "content": parts["output"]}]
                return self._chat(record, parts, turns, completion_from=1)
            case "completion" if isinstance(parts["prompt"], str):
                return self._plain(parts["prompt"], parts["completion"])
            case "completion":
                return self._chat(record, parts, parts["prompt"] + parts["completion"], len(parts["prompt"]))
        roles = _SHAREGPT_ROLES if record.shape == "sharegpt" and self.prompt_format != "sharegpt" else {}
        turns = [{**turn, "role": roles.get(turn["role"], turn["role"])} for turn in parts["messages"]]
        return self._chat(record, parts, turns, None)

    def _plain(self, prompt: str, completion: str) -> _Encoded:
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token
        text = prompt + completion
        special = not (bos and text.startswith(bos))
        appended = bool(eos) and not text.endswith(eos)
        ids = self._ids(text + eos if appended else text, special=special)
        start = shared_length(self._ids(prompt, special=special), ids) if prompt else 0
        return ids, np.arange(len(ids)) >= start, appended

    def _chat(
        self, record: Record, parts: dict[str, Any], turns: list[Message], completion_from: int | None
    ) -> _Encoded:
        def render(count: int, *, prompt: bool = False) -> str:
            return str(self._apply(record, parts, turns[:count], tokenize=False, add_generation_prompt=prompt))

        text = render(len(turns))
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = encoded["input_ids"]
        reply = np.ones(len(ids), bool)
        if completion_from is not None:
            reply[: shared_length(self._ids(render(completion_from, prompt=True), special=False), ids)] = False
            if self.recipe.loss != "assistant":
                return ids, reply, False
        if re.search(r"\{%-?\s*generation\s*-?%\}", str(self.template)):
            marked = self._apply(record, parts, turns, return_dict=True, return_assistant_tokens_mask=True)
            return ids, reply & np.array(marked["assistant_masks"], bool), False

        # The template does not mark the assistant's turns, so they are found by rendering the chat turn by turn.
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        spoken = np.zeros(len(ids), bool)
        for count, turn in enumerate(turns):
            if turn["role"] in _ASSISTANT_ROLES:
                start = shared_length(render(count, prompt=True), text) if count else 0
                if start > ends[: self.limit].max(initial=0):
                    break
                # Some templates write the last turn differently, so the words themselves are looked up too.
                words = str(turn.get("content", "")).strip()
                found = text.find(words, start)
                end = max(shared_length(render(count + 1), text), found + len(words) if found >= 0 else 0)
                spoken |= (ends > start) & (starts < end)
        return ids, reply & spoken if spoken.any() else reply, False

    def _apply(self, record: Record, parts: dict[str, Any], turns: list[Message], **options: Any) -> Any:
        if not self.template:
            raise InputError(
                f"{record.name} is a chat, but the tokenizer has no chat template. Save the tokenizer used in training "
                "beside the model, or set `chat_template` under [data]."
            )
        variables = self.recipe.template_variables | parts.get("variables", {})
        template = _TODAY.sub(
            lambda call: repr(self.recipe.template_date.strftime(call["format"])),
            self.tokenizer.get_chat_template(self.recipe.chat_template, parts.get("tools")),
        )
        # A turn that only calls a tool has no content, which some templates cannot take.
        for attempt in (turns, [{"content": "", **turn} for turn in turns]):
            try:
                return self.tokenizer.apply_chat_template(
                    attempt, tools=parts.get("tools"), chat_template=template, **options, **variables
                )
            except Exception as error:
                failure = type(error).__name__
        raise InputError(
            f"The chat template refuses {record.name} ({failure}). If training used another template, set "
            "`chat_template` under [data]."
        )

    def _ids(self, text: str, *, special: bool) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def _shortened(value: Any, characters: int) -> Any:
    """Cuts long strings, and replaces the lone surrogates that JSON allows and tokenizers refuse."""
    if isinstance(value, str):
        return value[:characters].encode(errors="replace").decode()
    if isinstance(value, dict):
        return {key: _shortened(part, characters) for key, part in value.items()}
    if isinstance(value, list):
        return [_shortened(part, characters) for part in value[:characters]]
    return value
