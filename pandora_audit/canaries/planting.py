"""Canaries in the shape of the user's rows, planted into a copy of the training data."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pandora_audit.canaries.canaries import ANSWER, QUESTION, CanaryFile
from pandora_audit.errors import InputError
from pandora_audit.records.records import Records
from pandora_audit.records.shapes import Shaper

PLAIN_TEMPLATE = {"text": f"{QUESTION} {ANSWER}"}


def template_like(records: Records) -> dict[str, Any]:
    """A row with the columns of the first record and none of its content."""
    row, record = next(records.rows(), (None, None))
    if record is None:
        raise InputError(f"{records.name} holds no records.")
    if record.shape == "tokens":
        raise InputError(f"{records.name} is already tokenized. Plant canaries in the text that it was made from.")
    role, content, user, assistant = (
        ("from", "value", "human", "gpt") if record.shape == "sharegpt" else ("role", "content", "user", "assistant")
    )
    asked, answered = {role: user, content: QUESTION}, {role: assistant, content: ANSWER}
    if not isinstance(row, Mapping):
        return {"messages": [asked, answered]} if isinstance(row, list) else PLAIN_TEMPLATE
    template: dict[str, Any] = {column: "" if isinstance(value, str) else None for column, value in row.items()}
    layout = Shaper(records.recipe).layout(row)
    for part, column in layout.items():
        was = row[column]
        if part == "text":
            template[column] = PLAIN_TEMPLATE["text"]
        elif part == "messages":
            template[column] = [asked, answered]
        elif part in ("prompt", "instruction"):
            template[column] = (
                {"messages": [asked]}
                if isinstance(was, Mapping)
                else [asked]
                if isinstance(was, list)
                else QUESTION + "\n"
            )
        elif part in ("completion", "chosen", "output"):
            whole = [answered] if "prompt" in layout else [asked, answered]
            template[column] = whole if isinstance(was, list) else ANSWER
    return template


def planted_rows(records: Records, file: CanaryFile, seed: int | None) -> Iterator[object]:
    """Every training row in order, with the canaries at random places among them."""
    rng = np.random.default_rng(seed)
    copies = [file.row(canary.key, canary.secret) for canary in file.canaries for _ in range(canary.repeats)]
    due = sorted(
        zip(
            rng.integers(len(records) + 1, size=len(copies)).tolist(),
            rng.permutation(len(copies)).tolist(),
            strict=True,
        )
    )
    for number, (row, _) in enumerate(records.rows()):
        while due and due[0][0] == number:
            yield copies[due.pop(0)[1]]
        yield row
    yield from (copies[copy] for _, copy in due)
