"""A served model behind the interface: one that scores given tokens, and one that only writes text."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pandora_audit.errors import InputError, NotMeasurableError, printable
from pandora_audit.models.interface import Description, FirstChoice, Scored, Scoring, Size
from pandora_audit.models.options import ModelOptions
from pandora_audit.models.quantization import gguf_scheme
from pandora_audit.models.served import probe
from pandora_audit.models.served.chat import Chat
from pandora_audit.models.served.routes import Writer, as_prompt
from pandora_audit.models.served.server import Server
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.stats.estimate import Ints
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.progress import Progress, announce

_SAME_MODEL_NATS = 5e-3
_PROBE_TOKENS = 8
_MATCHED_TOKENS = 4
_LONGEST_CHARACTER = 4  # in tokens


@dataclass(frozen=True, repr=False)
class Endpoint:
    """Everything that decides what a served model is."""

    server: Server
    options: ModelOptions
    progress: Progress
    tokenizer: Any = None
    base: Scoring | None = None


class Served(Scoring):
    """What both kinds have in common."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self._server = endpoint, endpoint.server
        self._client = endpoint.server.client
        self.name = printable(self._client.without_key(f"{self._server.model} at {self._server.host}"))
        self._run = os.urandom(16).hex()
        self._has_records = False

    def __repr__(self) -> str:
        return f"<Served {self.name}>"

    @cached_property
    def tokenizer(self) -> Any:
        if self.endpoint.tokenizer is not None:
            return self.endpoint.tokenizer
        if self.endpoint.base is None:
            raise InputError(f"{self.name} needs a tokenizer. Set `base` to a local model, or set `tokenizer`.")
        return self.endpoint.base.tokenizer

    @property
    def tokenizer_variants(self) -> dict[str, Any]:
        base = self.endpoint.base
        return base.tokenizer_variants if base and self.endpoint.tokenizer is None else {}

    def fingerprint(self, cache: Cache) -> str:
        """A URL says nothing of the model behind it, so no result outlives this run."""
        return digest(self.place, self._run)

    @property
    def place(self) -> str:
        return digest(type(self).__name__, self._client.address.api, self._server.model, self._server.adapters)

    def describe(self) -> Description:
        return Description(
            method="served model",
            quantization_scheme=gguf_scheme(self._server.bits_a_weight),
            folder_name=self.name.rpartition(" at ")[0],
            host=self._server.host,
        )

    def size(self) -> Size:
        return self._size

    @cached_property
    def _size(self) -> Size:
        base = self.endpoint.base.size() if self.endpoint.base else Size()
        served = Writer(self._server).context_length
        context = min(filter(None, (base.context_length, served and served - 2)), default=None)  # room for a reply
        return Size(context, base.vocabulary or len(self.tokenizer), base.parameters, base.device)

    def notices(self) -> list[str]:
        return [f"Training records were sent to {self._server.host}."] * self._has_records

    def _before_records(self) -> None:
        if not self._has_records:
            self.check_unchanged()
            announce(self.endpoint.progress, f"Sending training records to {self._server.host}")
            self._has_records = True

    def _changed(self) -> InputError:
        return InputError(f"{self.name} changed during the audit. Start a new one once it is settled.")

    def _serves_the_base(self) -> InputError:
        return InputError(
            f"{self.name} answers as the base does, so the server is serving the base and not the fine-tune. Check "
            "`model.name`, and that the adapter is loaded and on."
        )

    @cached_property
    def _writer(self) -> Writer:
        return probe.writer_for(self._server)

    def _write(self, prefix: Ints, length: int) -> str:
        return self._writer.write(as_prompt(self.tokenizer, prefix), length)[0]

    def replies(self, prefixes: Sequence[Ints], length: int) -> Iterator[tuple[int, Ints]]:
        self._before_records()
        texts = self._client.each(lambda prefix: self._write(prefix, length), prefixes)
        for index, text in enumerate(texts):
            yield index, np.array(self.tokenizer(text, add_special_tokens=False)["input_ids"], np.int64)


class ServedModel(Served):
    @cached_property
    def _probed(self) -> probe.Probed:
        return probe.probe_scoring(self._server, self.tokenizer)

    def score(self, sequences: Sequence[Ints]) -> Scored:
        if list(map(bytes, sequences)) != list(map(bytes, self._probed.sequences)):
            self._before_records()
        yield from enumerate(self._client.each(self._probed.route.stats, sequences, at_most=self._server.slots))

    def check_unchanged(self) -> None:
        probed = self._probed
        if not probed.is_same(probed.route.stats(probed.sequences[0]), probed.stats[0]):
            raise self._changed()

    def is_same(self, first: TokenStats, second: TokenStats) -> bool:
        return self._probed.is_same(first, second)

    def verify_base(self, cache: Cache) -> bool:
        probed, server, base = self._probed, self._server, self.endpoint.base
        others = [base] if base else []
        if server.parent not in (None, server.model):  # on the same server, so that no rounding sets the two apart
            others.append(ServedModel(replace(self.endpoint, server=replace(server, model=str(server.parent)))))
        for other in others:
            theirs = [stats for _, stats in sorted(other.score(probed.sequences))]
            if probe.gap(probed.stats, theirs) <= _SAME_MODEL_NATS + probed.noise:
                raise self._serves_the_base()
        return True


class TextModel(Served):
    """It shows a token only by writing it, so all that can be learned is whether that is its first choice."""

    def score(self, sequences: Sequence[Ints]) -> Scored:
        raise NotMeasurableError(f"{self.name} only generates text, so it gives no log-probabilities.")

    def describe(self) -> Description:
        return replace(super().describe(), only_writes=True, only_chats=self._chat is not None)

    @cached_property
    def _chat(self) -> Chat | None:
        """None if the server continues raw text, which reaches every token."""
        if self._server.slots or self._client.offered(*self._writer.request(probe.TEXTS[0], 1)):
            probe.check_reading(self._writer, self.tokenizer)
            return None
        chat = Chat(self._server, self.tokenizer)
        if not self._client.offered(*chat.request((("user", probe.TEXTS[0]),), 1)):
            raise InputError(f"{self._server.host} rejects both completions and chats. Check the URL and `model.name`.")
        return chat

    def _probe_replies(self) -> list[str]:
        if chat := self._chat:
            return list(self._client.each(lambda text: chat.ask((("user", text),), _PROBE_TOKENS), probe.TEXTS))
        return list(self._client.each(lambda ids: self._write(ids, _PROBE_TOKENS), probe.made_up(self.tokenizer)))

    @cached_property
    def _first_replies(self) -> list[str]:
        first = self._probe_replies()
        probe.check_name(self._server)
        if not any(each.strip() for each in first):
            raise InputError(f"{self.name} writes nothing, so it would seem to recite nothing.")
        if not _mostly_alike(first, self._probe_replies()):
            raise InputError(f"The replies of {self.name} are not repeatable: it samples even at temperature 0.")
        return first

    def check_unchanged(self) -> None:
        if not any(_mostly_alike(self._first_replies, self._probe_replies()) for _ in range(3)):
            raise self._changed()

    def verify_base(self, cache: Cache) -> bool:
        self.check_unchanged()
        return True  # a health check compares the two on the members

    def is_same(self, first: TokenStats, second: TokenStats) -> bool:
        return bool(np.array_equal(first.table, second.table, equal_nan=True))

    def _write(self, prefix: Ints, length: int) -> str:
        if self._chat is None:
            return super()._write(prefix, length)
        found = self._chat.split(self._text(prefix))
        return self._chat.reply(found[0]) if found and not found[1].strip() else ""

    def first_choices(self, sequences: Sequence[Ints], positions: Sequence[int]) -> Iterator[FirstChoice]:
        self._before_records()
        ask = self._in_reply if self._chat else self._after_text
        return self._client.each(lambda pair: ask(*pair), zip(sequences, positions, strict=True))

    def _text(self, ids: Ints, **options: Any) -> str:
        return str(self.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False, **options))

    def _after_text(self, ids: Ints, position: int) -> FirstChoice:
        """Asks for the token, or for all the tokens of the character that it is a part of."""

        def splits_a_character(at: int) -> bool:
            return 1 < at < len(ids) and self._text(ids[max(0, at - 2 * _LONGEST_CHARACTER) : at]).endswith("\ufffd")

        reach = range(_LONGEST_CHARACTER)
        start = next((position - step for step in reach if not splits_a_character(position - step)), position)
        end = next((position + 1 + step for step in reach if not splits_a_character(position + 1 + step)), position + 1)
        prefix = ids[max(0, start - (self.size().context_length or start) + _LONGEST_CHARACTER) : start]
        if not as_prompt(self.tokenizer, prefix):
            return FirstChoice(None, "")
        written = self._write(prefix, end - start)
        wanted = self._text(ids[start:end], skip_special_tokens=True)
        return FirstChoice(written.strip() == wanted.strip(), written)  # servers differ on a leading space

    def _in_reply(self, ids: Ints, position: int) -> FirstChoice:
        """A chat cannot be started in mid-reply. So a token counts if the reply has it after the same few tokens."""
        assert self._chat
        if (found := self._chat.split(self._text(ids[:position]))) is None:
            return FirstChoice(None, "")
        turns, so_far = found
        reply = self._chat.reply(turns)
        before = self._text(ids[max(0, position + 1 - _MATCHED_TOKENS) : position])
        token = self._text(ids[position : position + 1], skip_special_tokens=True)
        if len(so_far) <= len(before):
            return FirstChoice(reply.lstrip().startswith((so_far + token).strip("\ufffd").lstrip()), reply)
        wanted = self._text(ids[position + 1 - _MATCHED_TOKENS : position + 1], skip_special_tokens=True)
        return FirstChoice(wanted.strip("\ufffd").strip() in reply, reply)


def _mostly_alike(first: list[str], second: list[str]) -> bool:
    """Rounding can tip a near tie, after which the rest of one reply differs."""
    return 2 * sum(ours == theirs for ours, theirs in zip(first, second, strict=True)) >= len(first)
