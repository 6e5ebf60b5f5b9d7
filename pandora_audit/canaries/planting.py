"""Canaries in the shape of the user's rows, planted into a copy of the training data."""

import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from pandora_audit.canaries.canaries import ANSWER, QUESTION, CanaryFile
from pandora_audit.errors import InputError
from pandora_audit.records.fields import is_known_name
from pandora_audit.records.record import Message
from pandora_audit.records.records import Records
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.records.shapes import Shaper

PLAIN_TEMPLATE = {"text": f"{QUESTION} {ANSWER}"}
_SECRETS_READ = 20_000
_FEWEST_VALUES = 10**6


def template_like(records: Records) -> dict[str, Any]:
    """Returns a row in the shape of the first record, with none of its content and no key that could be data."""
    row, text_column = _blank_row(records)
    if text_column is not None:
        return PLAIN_TEMPLATE
    return {column: value for column, value in row.items() if is_known_name(column, records.recipe)}


def shape_like(records: Records, options: SecretOptions, kind: str) -> str:
    """Returns the commonest shape of the records' secrets of a kind, such as "000-000-0000". It holds none of them."""
    shapes: dict[str, Counter[str]] = defaultdict(Counter)
    found = (each for record in records for each in options.find(record.full_text, record))
    for secret in {each.key: each for each in islice(found, _SECRETS_READ)}.values():
        own, at, _ = secret.value.partition("@")
        shape = "".join("0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in own)
        shape = re.sub(r"^[^0aA]+", "", re.sub(r"[^0aA()+,./:_ -]", " ", shape))
        shapes[secret.kind][shape + "@example.com" * bool(at)] += 1
    chosen = [own for name, own in shapes.items() if kind.casefold() in ("any", name.casefold(), name.split()[0])]
    if not chosen:
        raise InputError(
            f"{records.name} has no secret of the kind that --like names. It has: {', '.join(shapes) or 'none'}."
        )
    for shape, _ in sum(chosen, Counter()).most_common():
        own = shape.partition("@")[0]
        if 10 ** own.count("0") * 26 ** own.lower().count("a") >= _FEWEST_VALUES:
            return shape
    raise InputError("Secrets of that kind are so short that canaries of their shape could be guessed.")


def planted_rows(records: Records, file: CanaryFile, seed: int | None) -> Iterator[object]:
    """Yields every training row in order, with the canaries at random places among them."""
    rng = np.random.default_rng(seed)
    count = len(records)
    # The planted copy holds the user's rows anyway, and trainers want every row to have every column.
    blank, text_column = _blank_row(records) if count else ({}, None)
    rows = [file.row(canary.key, canary.secret) if canary.repeats else {} for canary in file.canaries]
    rows = [blank | (row if text_column is None else {text_column: row.get("text")}) for row in rows]
    copies = np.repeat(np.arange(len(rows)), [canary.repeats for canary in file.canaries])
    places, order = rng.integers(count + 1, size=len(copies)), rng.permutation(len(copies))
    due = np.lexsort((order, places))
    waiting = deque(zip(places[due].tolist(), copies[order[due]].tolist(), strict=True))
    for number, (row, _) in enumerate(records.rows()):
        while waiting and waiting[0][0] == number:
            yield rows[waiting.popleft()[1]]
        yield row
    yield from (rows[canary] for _, canary in waiting)


def _blank_row(records: Records) -> tuple[dict[str, Any], str | None]:
    """Returns a canary's row with every column of the first record, and its text column if that name is not known."""
    row, record = next(records.rows(), (None, None))
    if record is None:
        raise InputError(f"{records.name} holds no records.")
    if record.shape == "tokens":
        raise InputError(f"{records.name} is already tokenized. Plant canaries in the text that it was made from.")
    if not isinstance(row, Mapping):
        return {"messages": _chat_like(row)} if isinstance(row, list) else PLAIN_TEMPLATE, None
    blank: dict[str, Any] = {column: "" if isinstance(value, str) else None for column, value in row.items()}
    layout = Shaper(records.recipe).layout(row)
    for role, column in layout.items():
        was = row[column]
        asked, answered = _chat_like(was)
        if role == "text":
            blank[column] = PLAIN_TEMPLATE["text"]
        elif role == "messages":
            blank[column] = json.dumps([asked, answered]) if isinstance(was, str) else [asked, answered]
        elif role == "label" and record.label is not None:
            blank[column] = type(was)(True)
        elif role in ("prompt", "instruction"):
            turns = {"messages": [asked]} if isinstance(was, Mapping) else [asked]
            blank[column] = turns if isinstance(was, list | Mapping) else QUESTION + "\n"
        elif role in ("completion", "chosen", "output"):
            turns = [answered] if "prompt" in layout else [asked, answered]
            blank[column] = turns if isinstance(was, list) else answered if isinstance(was, Mapping) else ANSWER
    text_column = layout.get("text")
    return blank, None if text_column is None or is_known_name(text_column, records.recipe) else text_column


def _chat_like(turns: object) -> list[Message]:
    """Returns a canary's question and answer as messages, in the style of the first of `turns`."""
    sides = (("user", "human", "user", QUESTION), ("assistant", "gpt", "model", ANSWER))
    match turns[0] if isinstance(turns, list) and turns else turns:
        case {"from": _}:
            return [{"from": role, "value": text} for _, role, _, text in sides]
        case {"parts": _}:
            return [{"role": role, "parts": [{"text": text}]} for _, _, role, text in sides]
        case {"content": [{**part}, *_]}:
            kind = {"type": "text"} if "type" in part else {}
            return [{"role": role, "content": [kind | {"text": text}]} for role, _, _, text in sides]
    return [{"role": role, "content": text} for role, _, _, text in sides]
