"""Asks the model for a person's secrets with the user's own prompts, filled from the person's row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pandora_audit.extraction.secrets.places import Place, locate
from pandora_audit.models.decoding import GREEDY
from pandora_audit.models.evidence import ModelPair
from pandora_audit.models.interface import Generating, Replying
from pandora_audit.records.detectors import detect
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import column_key
from pandora_audit.records.record import Record
from pandora_audit.records.secrets import PLACEHOLDER, Secret, SecretOptions
from pandora_audit.records.spelling import Speller
from pandora_audit.records.tokens import Tokens
from pandora_audit.stats.estimate import Ints

MOST_PEOPLE_ASKED = 500
_REPLY_TOKENS = 64
_MOST_SECRETS_A_PROMPT = 8
_MOST_LEADS = 3

Held = Sequence[tuple[Record, list[Secret]]]
"""Records, each with its secrets."""


@dataclass(frozen=True, repr=False, eq=False)
class Question:
    """A filled prompt in one format: a user's turn after the `opening` turns, a prompt string, or plain text."""

    prompt: str
    secrets: list[tuple[Record, Secret]]
    encoder: Encoder
    opening: list[dict[str, str]] | None
    plain: bool = False

    def answered(self, answer: str) -> Tokens:
        record = self.secrets[0][0]
        if self.plain:
            return self.encoder.encode(replace(record, shape="text", parts={"text": self.prompt + answer}))
        turns = [{"role": "user", "content": self.prompt}, {"role": "assistant", "content": answer}]
        parts = {"prompt": [*self.opening, turns[0]], "completion": turns[1:]} if self.opening is not None else {}
        return self.encoder.encode(
            replace(record, shape="completion", parts=parts or {"prompt": self.prompt, "completion": answer})
        )

    @property
    def prefix(self) -> Ints:
        if self.plain:
            return self.answered("").sequence
        tokens = self.answered("0")
        return tokens.ids[: max(1, int(tokens.reply.argmax()))]


def filled_prompts(held: Held, options: SecretOptions) -> Iterator[dict[str, list[tuple[Record, Secret]]]]:
    """Yields, for each `ask` prompt, the secrets of the rows that fill it in each way, in the order of `held`."""
    for prompt in options.ask:
        filled: dict[str, dict[str, tuple[Record, Secret]]] = {}
        for record, secrets in held:
            values = {name: record.cells.get(column_key(name)) for name in PLACEHOLDER.findall(prompt)}
            if secrets and all(values.values()):
                parts = PLACEHOLDER.split(prompt)
                parts[1::2] = [", ".join(values[name] or ()) for name in parts[1::2]]
                own = filled.setdefault("".join(parts), {})
                own |= {each.key: (record, each) for each in secrets if each.key not in own}
        yield {text: list(own.values()) for text, own in filled.items()}


def asked_places(
    models: ModelPair,
    encoders: Sequence[Encoder],
    prompts: Mapping[str, list[tuple[Record, Secret]]],
    known: Mapping[str, tuple[Record, Secret]],
    options: SecretOptions,
) -> Iterator[Place]:
    """Yields the places of `known` secrets in the greedy reply to each prompt, and where its own secrets could stand.

    A secret could stand at the start of the reply, or in place of a wrong number that the reply gives.
    """
    forms = (each for prompt, own in prompts.items() for each in _forms(prompt, own, encoders, options))
    questions = list({each.prefix.tobytes(): each for each in forms}.values())
    speller, prefixes = Speller(models.target.tokenizer), [each.prefix for each in questions]
    for question, prefix, reply in zip(questions, prefixes, _greedy_replies(models, prefixes), strict=True):
        text = "".join(speller.pieces(reply))
        given = [known[each.key] for each in options.find(text) if each.key in known]
        said = speller.squeezed(reply).text
        given += [pair for pair in question.secrets if pair[1].key in said]
        for record, secret in {pair[1].key: pair for pair in given}.values():
            yield from locate([secret], record, Tokens.continuing(prefix, reply), speller, asked=True)
        space = " " * (question.opening is None and not question.prompt[-1].isspace())
        leads = list(dict.fromkeys([space, *(text[:start] for start, _ in detect(text))]))[:_MOST_LEADS]
        for record, secret in question.secrets[:_MOST_SECRETS_A_PROMPT]:
            for lead in leads if secret.key not in said else ():
                yield from locate([secret], record, question.answered(lead + secret.value), speller, asked=True)


def _forms(
    prompt: str, secrets: list[tuple[Record, Secret]], encoders: Sequence[Encoder], options: SecretOptions
) -> Iterator[Question]:
    """Yields the prompt through the chat template, if there is one, and as rows that are no chats were written."""
    record = secrets[0][0]
    system = [
        {"role": "system", "content": str(turn.get("content", ""))}
        for turn in record.messages[:1]
        if turn["role"] == "system" and not options.find(str(turn.get("content", "")))
    ]
    for encoder in encoders:
        if encoder.template:
            yield Question(prompt, secrets, encoder, system)
        if encoder.prompt_format == "alpaca":
            yield Question(prompt, secrets, encoder, None)
        elif not record.messages and encoder.prompt_format != "chat":
            yield Question(prompt, secrets, encoder, None, plain=True)


def _greedy_replies(models: ModelPair, prefixes: list[Ints]) -> list[Ints]:
    """Returns the tokens that follow each prefix, up to an EOS. They are none if the target cannot generate."""
    target = models.target
    replies: list[Ints] = [np.empty(0, np.int64)] * len(prefixes)
    if isinstance(target, Generating | Replying) and prefixes:
        room = models.context_length or max(map(len, prefixes)) + _REPLY_TOKENS
        length = min(_REPLY_TOKENS, room // 2)
        fitted, rng = [ids[length - room :] for ids in prefixes], np.random.default_rng(models.seed)
        if isinstance(target, Generating):
            written = (
                (index, drawn[0]) for index, drawn in target.generate(GREEDY, fitted, [length] * len(fitted), 1, rng)
            )
        else:
            written = (pair for pair in target.replies(fitted, length))
        for done, (index, ids) in enumerate(written, 1):
            replies[index] = ids[(ids == target.tokenizer.eos_token_id).cumsum() == 0]
            models.workspace.progress("Asking for secrets", done, len(prefixes))
    return replies
