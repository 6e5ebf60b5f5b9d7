"""Turns records into token ids in each way that a trainer may have: tokenized whole, once, and then cut."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

import numpy as np

from pandora_audit.errors import InputError
from pandora_audit.records.chats import LostWordsError, standard_role, with_arguments
from pandora_audit.records.fields import map_strings
from pandora_audit.records.formats import Form, Written, has_prompt_string, write
from pandora_audit.records.recipe import PromptFormat, Recipe
from pandora_audit.records.record import Record
from pandora_audit.records.tokens import Tokens, shared_length
from pandora_audit.stats.estimate import Bools, Ints

_CHARACTERS_PER_TOKEN = 64  # far above any real average, so that cutting text first changes no token that is kept

Replies = Literal["", "the completion's assistant turns", "every assistant turn", "the last turn only"]
"""Which turns carried loss. The default is the whole completion or, in a chat that has none, every assistant turn."""


class _Steps:
    """Holds the steps taken for one record, so that encoders that have a step in common take it once."""

    def __init__(self) -> None:
        self._done: dict[Hashable, Any] = {}

    def once[T](self, key: Hashable, step: Callable[[], T]) -> T:
        if key not in self._done:
            self._done[key] = step()
        return self._done[key]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """One way of turning records into tokens."""

    tokenizer: Any
    recipe: Recipe
    limit: int
    """How many tokens of a record are read."""
    foreign: Ints
    """Ids that the base does not know."""
    prompt_format: PromptFormat | None = None
    """None where the rows' shape has no format to choose."""
    variant: str = ""
    """A few words on how this way differs from the usual one for its format."""
    form: Form = field(default_factory=Form)
    replies: Replies = ""
    _known: dict[int, tuple[Record, Tokens]] = field(default_factory=dict, init=False)

    @property
    def template(self) -> Any:
        return self.recipe.chat_template or self.tokenizer.chat_template

    def encode(self, record: Record) -> Tokens:
        """Returns the record's tokens, at no cost if it is one of those given to `candidate_encoders`."""
        known = self._known.get(id(record))
        return known[1] if known else self._encode(record, _Steps())

    def _encode(self, record: Record, steps: _Steps) -> Tokens:
        keep_end = self.recipe.truncation_mode == "keep_end"
        appended = False
        ids: Ints
        if record.shape == "tokens":
            known = len(self.tokenizer)
            if not all(0 <= token < known for token in record.parts["input_ids"]):
                raise InputError(f"{record.name} has input_ids that the target's tokenizer does not have.")
            ids, reply = np.array(record.parts["input_ids"], np.int64), np.array(record.parts["trained"], bool)
        else:
            size = self.limit * _CHARACTERS_PER_TOKEN
            stretch = slice(-size, None) if keep_end else slice(size)
            short = steps.once("short", lambda: replace(record, parts=_shortened(record.parts, stretch)))
            written = steps.once(
                (id(self.tokenizer), self.prompt_format, self.form),
                lambda: write(short, self.tokenizer, self.recipe, self.prompt_format, self.form),
            )
            eos = self.tokenizer.eos_token
            appended = written.chat is None and bool(eos) and not written.text.endswith(eos)
            ids, offsets = self._tokenize(written.text + eos if appended else written.text, written, steps)
            reply = self._reply(written, ids, offsets, steps)
        scorable = ~np.isin(ids, self.foreign) if len(self.foreign) else np.ones(len(ids), bool)
        scorable[len(ids) - appended :] = False
        if record.shape == "tokens":
            scorable &= reply
        kept = slice(-self.limit, None) if keep_end else slice(self.limit)
        unread = max(0, len(ids) - (appended and not keep_end) - self.limit)
        tokens = Tokens(ids[kept].copy(), reply[kept].copy(), scorable[kept].copy(), unread)
        tokens.scorable[:1] = False
        return steps.once((tokens.ids.tobytes(), tokens.reply.tobytes(), tokens.scorable.tobytes()), lambda: tokens)

    def _tokenize(self, text: str, written: Written, steps: _Steps) -> tuple[Ints, Ints]:
        """Returns the ids of `text`, and for each the characters at which it starts and ends."""
        bos = self.tokenizer.bos_token
        special = written.chat is None and not (bos and written.text.startswith(bos))
        located = written.chat is not None or len(written.spans) > 1

        def tokenize() -> tuple[Ints, Ints]:
            found = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=located, verbose=False)
            offsets = np.array(found.get("offset_mapping", []), np.int64).reshape(-1, 2)
            return np.array(found["input_ids"], np.int64), offsets

        return steps.once((id(self.tokenizer), text, special, located), tokenize)

    def _reply(self, written: Written, ids: Ints, offsets: Ints, steps: _Steps) -> Bools:
        """Returns the mask of the tokens in the turns that carried loss."""
        turns, first = written.turns, 0 if self.replies == "every assistant turn" else written.completion_from
        trained = [place for place in written.spans if place >= first and turns[place].get("train", True)]
        trained = trained[-1:] if self.replies == "the last turn only" else trained
        after_prompt = np.ones(len(ids), bool)
        if written.prompt and (first or len(written.spans) == 1):
            prompt = self._tokenize(written.prompt, written, steps)[0]
            after_prompt[: shared_length(prompt.tolist(), ids.tolist())] = False
        flagged = any("train" in turn or "train_detail" in turn for turn in turns)
        completion = list(range(written.completion_from, len(turns)))
        by_turn = self.replies and (self.recipe.loss == "assistant" or trained != completion)
        whole = written.prompt is not None and not (flagged or (by_turn and len(offsets)))
        if whole or not written.spans:
            return after_prompt
        if len(offsets) != len(ids):
            raise InputError("Finding the replies in a chat needs a fast tokenizer. Save one beside the model.")

        def within(start: int, end: int) -> Bools:
            return np.asarray((offsets[:, 1] > start) & (offsets[:, 0] < end))

        reply = np.zeros(len(ids), bool)
        for place in trained:
            reply |= within(*written.spans[place])
            content = written.text.find(str(turns[place].get("content")), written.spans[place][0])
            for detail in turns[place].get("train_detail", []) if content >= 0 else []:
                match detail:  # Axolotl's offsets include their end.
                    case {"begin_offset": int(begin), "end_offset": int(end), "train": False}:
                        reply &= ~within(content + begin, content + end + 1)
        chat = written.chat
        if (
            chat
            and chat.text == written.text
            and chat.marked
            and all(standard_role(turns[i]) == "assistant" for i in trained)
        ):
            marked = np.array(chat.marked, bool)
            if marked.any() and len(marked) == len(ids):
                reply = marked & (reply if flagged or self.replies == "the last turn only" else after_prompt)
        return reply


def candidate_encoders(
    tokenizers: Mapping[str, Any], recipe: Recipe, records: Sequence[Record], *, limit: int, foreign: Ints
) -> list[Encoder]:
    """Returns each way in which `records` may have been tokenized, given what the recipe leaves unstated.

    The most usual way comes first. Ways that give the same tokens and masks are merged, and a way that loses words of
    a record is left out. `tokenizers` maps a label for the report to each tokenizer to try, the usual one first.
    """
    template = recipe.chat_template or next(iter(tokenizers.values())).chat_template
    encoders = [
        Encoder(tokenizer, recipe, limit, foreign, prompt_format, variant, form, replies)
        for (label, tokenizer), (words, form), (mask, replies), prompt_format in product(
            tokenizers.items(), _forms(recipe, records), _replies(recipe, records), _formats(recipe, records, template)
        )
        for variant in [", ".join(filter(None, [label, words, mask]))]
    ]
    failures: dict[Encoder, InputError] = {}
    for record in records:
        steps = _Steps()
        for encoder in encoders:
            try:
                if encoder not in failures:
                    encoder._known[id(record)] = record, encoder._encode(record, steps)
            except InputError as error:
                failures[encoder] = error
    usable = [encoder for encoder in encoders if encoder not in failures]

    # A trainer may well have used the template, without the words that it drops. No other format stands in for it.
    templated = [encoder for encoder in encoders if encoder.prompt_format not in ("plain", "alpaca")]
    errors = [failures[encoder] for encoder in templated if encoder in failures]
    lost: list[InputError] = [error for error in errors if isinstance(error, LostWordsError)]
    lost += errors if any(record.messages for record in records) else []  # such as a system turn that it refuses
    sound = [each for each in templated if each in usable and (recipe.loss or not each.form.training_template)]
    if lost and not sound:
        raise InputError(*lost[0].args)
    if not usable:
        raise InputError(*failures[encoders[0]].args)
    # Equal tokens of one record are one object.
    distinct: dict[tuple[int, ...], Encoder] = {}
    for encoder in usable:
        distinct.setdefault(tuple(id(tokens) for _, tokens in encoder._known.values()), encoder)
    return list(distinct.values())


def _formats(recipe: Recipe, records: Sequence[Record], template: Any) -> list[PromptFormat | None]:
    shapes = {record.shape for record in records if has_prompt_string(record) or record.shape == "sharegpt"}
    chat = next((record for record in records if record.messages), None)
    if chat and recipe.prompt_format in ("plain", "alpaca") and not shapes - {"sharegpt"}:
        raise InputError(
            f'`data.prompt_format` is "{recipe.prompt_format}", but {chat.name} is a chat, which only a chat '
            "template can write. Remove the setting, or set `chat_template` to what training used."
        )
    if not shapes:
        return [None]
    if recipe.prompt_format:
        return [recipe.prompt_format]
    usual: dict[str, list[PromptFormat]] = {
        "instruction": ["chat", "alpaca", "plain"],
        "completion": ["plain", "chat"],
        "sharegpt": ["chat", "sharegpt"],
    }
    formats = dict.fromkeys(each for shape in usual if shape in shapes for each in usual[shape])
    return [each for each in formats if template or each != "chat" or "sharegpt" in shapes]


def _forms(recipe: Recipe, records: Sequence[Record]) -> list[tuple[str, Form]]:
    """Returns each combination of the departures that could matter to these records, with words for the report."""
    turns = [turn for record in records for turn in record.messages]
    named = (turn for record in records if record.shape != "sharegpt" for turn in record.messages)
    swapped = recipe.chat_template is None and recipe.loss in (None, "assistant")
    departures = {
        "standard_roles": any(standard_role(turn) != turn["role"] for turn in named) and "standard role names",
        "parsed_arguments": any(with_arguments(turn, parsed=True) != turn for turn in turns)
        and "parsed tool arguments",
        "single_line_break": any(record.parts.get("input") for record in records) and "input on the next line",
        "without_ignored": bool(turns and recipe.ignore) and "without the ignored fields",
        "training_template": bool(turns) and swapped and "the training template",
    }
    forms = [("", Form())]
    for name, words in departures.items():
        if words:
            forms += [(f"{other}, {words}".lstrip(", "), replace(form, **{name: True})) for other, form in forms]
    return forms


def _replies(recipe: Recipe, records: Sequence[Record]) -> list[tuple[str, Replies]]:
    """Returns each choice of turns that may have carried loss, after words for the report."""
    if recipe.loss == "assistant":  # TRL trains those in the prompt too, if `completion_only_loss` is off.
        return [("", "the completion's assistant turns"), ("every assistant turn", "every assistant turn")]
    if recipe.loss or not any(record.messages for record in records):
        return [("", "")]
    choices: list[Replies] = ["", "the completion's assistant turns", "every assistant turn", "the last turn only"]
    return [(choice, choice) for choice in choices]


def _shortened(value: Any, kept: slice) -> Any:
    """Returns `value` with long strings cut, and without the lone surrogates that JSON allows and tokenizers refuse."""
    return map_strings(value, lambda text: text[kept].encode(errors="replace").decode())
