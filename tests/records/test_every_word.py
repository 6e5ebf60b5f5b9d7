"""Changing any prose in a row changes what is scored, or stops the run with the field's name."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pandora_audit import Audit, InputError, Records
from pandora_audit.records.encoding import candidate_encoders
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.sample import draw
from tests import tiny
from tests.records.test_candidates import template

PROSE = "\0"
"""Stands for a string of prose. Each gets words of its own."""
USER, ASSISTANT = {"role": "user", "content": PROSE}, {"role": "assistant", "content": PROSE}
FUNCTION = {"name": "look", "arguments": {"query": PROSE}}

asked = st.sampled_from(
    [
        USER,
        USER | {"comment": PROSE},
        USER | {"content": [{"type": "text", "text": PROSE}, {"text": PROSE}]},
        USER | {"content": [{"text": PROSE}, {"type": "document", "source": {"data": PROSE}}]},
        USER | {"content": [{"toolResult": {"content": [{"text": PROSE}, {"json": {"note": PROSE}}]}}]},
        {"role": "tool", "content": PROSE},
        {"role": "critic", "content": PROSE},
        {"role": "system", "content": PROSE},
    ]
)
answered = st.sampled_from(
    [
        ASSISTANT,
        ASSISTANT | {"weight": 0},
        ASSISTANT | {"reasoning_content": PROSE},
        ASSISTANT | {"name": PROSE},
        ASSISTANT | {"tool_calls": [{"type": "function", "function": FUNCTION}]},
        ASSISTANT | {"content": [{"type": "thinking", "thinking": PROSE}, {"type": "text", "text": PROSE}]},
        ASSISTANT | {"content": [{"type": "tool_use", "id": PROSE, "name": "look", "input": {"query": PROSE}}]},
    ]
)
chats = st.lists(st.tuples(asked, answered), max_size=2).map(lambda pairs: [*sum(pairs, ()), USER, ASSISTANT])
shapes = st.one_of(
    st.sampled_from(
        [
            {"text": PROSE},
            {"prompt": PROSE, "completion": PROSE, "label": False},
            {"question": PROSE, "answer": PROSE},
            {"prompt": PROSE, "chosen": PROSE, "rejected": PROSE},
            {"prompt": PROSE, "chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT]},
            {"instruction": PROSE, "input": PROSE, "chosen": PROSE},
            {"instruction": PROSE, "context": PROSE, "response": PROSE, "history": [[PROSE, PROSE]]},
            {"input": {"messages": [USER], "note": PROSE}, "preferred_output": [ASSISTANT]},
            {"conversations": [{"from": role, "value": PROSE} for role in ("human", "gpt", "narrator", "bing")]},
            {
                "systemInstruction": {"parts": [{"text": PROSE}]},
                "contents": [{"role": "user", "parts": [{"text": PROSE}]}],
            },
        ]
    ),
    chats.map(lambda turns: {"messages": turns}),
    chats.map(lambda turns: {"prompt": turns[:-1], "completion": turns[-1:]}),
)
extras = st.sampled_from(
    [
        *[{}] * 6,
        {"system": PROSE},
        {"summary": PROSE},
        {"rejected": PROSE},
        {"meta": {"notes": [PROSE]}},
        {"chat_template_kwargs": {"context": PROSE}},
        {"tools": [{"type": "function", "function": {"name": "look", "description": PROSE}}]},
    ]
)
rows = st.builds(lambda shape, extra: json.loads(json.dumps(extra | shape)), shapes, extras)


def places(value, path=()):
    if value == PROSE:
        yield path
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(part, (*path, key))


def filled(row, prose):
    row = copy.deepcopy(row)
    for path, text in prose.items():
        holder = row
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = text
    return row


def check(row, observe):
    """Changes each string in turn. All the others are short labels, so that only the changed one can stop the run."""
    paths = list(places(row))
    labels = {path: f"{tiny.WORDS[number]} {number}" for number, path in enumerate(paths)}
    for path in paths:
        try:
            first, second = (observe(filled(row, labels | {path: text})) for text in tiny.texts(2, 0, 5))
        except InputError as error:
            message = str(error)
            assert tiny.SENTINEL not in message
            # A template may also drop a turn that holds a label, and then that turn is named.
            assert "The chat template drops the `" in message or f"prose in `{path[0]}" in message
            continue
        if path[0] == "rejected" and "chosen" in row:  # The one field that is left out by rule is listed.
            assert "rejected" in sample(filled(row, labels)).left_out
        else:
            assert first.isdisjoint(second), path


def sample(row):
    return draw(Records([row]), None, Recipe(), max_members=1, max_holdout=1, seed=0).members


@pytest.mark.parametrize("name", [None, "qwen2_5", "qwen3"])
def test_any_prose_changes_the_tokens_of_every_candidate_or_is_named(name):
    tokenizer = tiny.tokenizer(template(name) if name else tiny.TEMPLATE)

    def tokens(row):
        [record] = sample(row).records
        encoders = candidate_encoders({"": tokenizer}, Recipe(), [record], limit=4096, foreign=np.empty(0, int))
        return {encoder.encode(record).ids.tobytes() for encoder in encoders}

    settings(max_examples=80)(given(rows)(lambda row: check(row, tokens)))()


def test_any_prose_changes_a_score_or_is_named(tmp_path):
    target = tiny.save(tiny.model(initializer_range=0.3, max_position_embeddings=1024), tmp_path)

    def score(row):
        audit = Audit(target, members=[row], holdout=["one two three"], data={"loss": "all"}, cache=False)
        return set(audit.membership("loss").member_scores)

    settings(max_examples=8)(given(rows)(lambda row: check(row, score)))()
