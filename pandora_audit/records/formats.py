"""Writes a record out as the text that a trainer tokenized, in each of the forms that trainers use."""

from dataclasses import dataclass, field
from typing import Any

from pandora_audit.records.chats import Chat, LostWordsError, Span, is_ignored, standard_role, with_arguments
from pandora_audit.records.fields import is_prose, strings
from pandora_audit.records.recipe import PromptFormat, Recipe
from pandora_audit.records.record import Message, Record

# The prompts of Stanford Alpaca (Taori et al. 2023), which must match to the letter.
_ALPACA = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
_ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request."
)


@dataclass(frozen=True)
class Form:
    """The ways, besides the prompt format, in which a trainer may depart from what TRL does by default."""

    standard_roles: bool = False
    """Roles such as `human` and `model` are renamed to those that templates know."""
    parsed_arguments: bool = False
    """Tool arguments in a JSON string are parsed, as Axolotl does."""
    single_line_break: bool = False
    """An instruction's input follows it after one line break, as in LLaMA-Factory, and not after two."""
    without_ignored: bool = False
    """What `ignore` names is removed from the turns, and not left for the template to drop."""
    training_template: bool = False
    """Each reply is written as it was generated, as TRL does for `assistant_only_loss`."""


@dataclass(frozen=True, repr=False)
class Written:
    """A record as one string, with the place of each turn that can carry loss."""

    text: str
    turns: list[Message] = field(default_factory=list)
    spans: dict[int, Span] = field(default_factory=dict)
    prompt: str | None = None
    """The text before the completion, if the row has one."""
    completion_from: int = 0
    """The first turn of the completion."""
    chat: Chat | None = None
    """The chat behind the text, if a template wrote it. Other text gets the tokenizer's BOS and EOS."""


def has_prompt_string(record: Record) -> bool:
    """Returns whether the row gives its prompt as a string, which a trainer may or may not put through a template."""
    return record.shape == "instruction" or isinstance(record.parts.get("prompt"), str)


def write(record: Record, tokenizer: Any, recipe: Recipe, prompt_format: PromptFormat | None, form: Form) -> Written:
    """Returns the record as text. Raises `LostWordsError` if the text lacks some of the record's words."""
    parts = record.parts
    if record.shape == "text":
        return Written(parts["text"])
    turns = record.messages
    completion_from = len(parts["prompt"]) if isinstance(parts.get("prompt"), list) else None
    if has_prompt_string(record):
        asked = [parts["prompt"]] if "prompt" in parts else [parts["instruction"], parts["input"]]
        request = ("\n" if form.single_line_break else "\n\n").join(filter(None, asked))
        reply = parts.get("output", parts.get("completion"))
        turns += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        if prompt_format in (None, "sharegpt"):
            prompt_format = "chat" if record.shape == "instruction" else "plain"
        if prompt_format in ("plain", "alpaca"):
            return _without_template(record, turns, recipe, alpaca=prompt_format == "alpaca")
        completion_from = None if any(map(_can_carry_loss, turns[:-1])) else len(turns) - 1
    if form.standard_roles or (record.shape == "sharegpt" and prompt_format != "sharegpt"):
        turns = [{**turn, "role": standard_role(turn)} for turn in turns]
    if form.parsed_arguments:
        turns = [with_arguments(turn, parsed=True) for turn in turns]
    if form.without_ignored:
        kept = [place for place, turn in enumerate(turns) if not is_ignored(turn["role"], recipe)]
        turns = [{key: value for key, value in turns[i].items() if not is_ignored(key, recipe)} for i in kept]
        completion_from = completion_from and sum(place < completion_from for place in kept)

    chat = Chat.accepted(record.name, turns, parts, tokenizer, recipe)
    text, spans = chat.text, {place: chat.span(place) for place, turn in enumerate(turns) if _can_carry_loss(turn)}
    prompt = (chat.prompt(completion_from) or None) if completion_from else None
    if form.training_template:
        text, spans = chat.as_generated(spans)
    if text != chat.text and completion_from:
        prompt = text[: spans[completion_from][0]] if completion_from in spans else prompt
    if lost := chat.lost if text == chat.text else chat.lost_from(text):
        raise lost
    return Written(text, turns, spans, prompt, completion_from or 0, chat)


def _can_carry_loss(turn: Message) -> bool:
    return standard_role(turn) == "assistant" or bool(turn.get("train") or turn.get("train_detail"))


def _without_template(record: Record, turns: list[Message], recipe: Recipe, *, alpaca: bool) -> Written:
    """Returns the turns one after another, under Alpaca's headings or with none."""
    parts = record.parts
    beside = {"tools": parts.get("tools"), "chat_template_kwargs": parts.get("variables")}
    beside["history"] = [value for turn in turns for key, value in turn.items() if key != "content"]
    for name, value in beside.items():
        if any(is_prose(text) for _, text in strings(value)) and not is_ignored(name, recipe):
            raise LostWordsError(
                f"{record.name} has prose in `{name}` that only a chat template can write. Set `prompt_format = "
                '"chat"` under [data], or add the field to `ignore` if it was not trained on.'
            )
    text, spans = "", {}
    if alpaca and turns[0]["role"] != "system":  # A system turn takes the place of Alpaca's opening sentence.
        text = (_ALPACA_WITH_INPUT if parts.get("input") else _ALPACA) + "\n\n"
    for place, turn in enumerate(turns):
        role, content = standard_role(turn), str(turn.get("content", ""))
        if alpaca and role == "user":
            if place == len(turns) - 2 and parts.get("input"):
                content = f"{parts['instruction']}\n\n### Input:\n{parts['input']}"
            content = f"### Instruction:\n{content}"
        if role == "assistant":
            text += "### Response:\n" * alpaca
            spans[place] = len(text), len(text) + len(content)
        text += content + "\n\n" * (place < len(turns) - 1 and (alpaca or record.shape == "instruction"))
    prompt = text[: spans[len(turns) - 1][0]] if len(spans) == 1 else None
    return Written(text, turns, spans, prompt, 0 if prompt is None else len(turns) - 1)
