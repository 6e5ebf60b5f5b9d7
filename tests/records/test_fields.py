import json

import pytest

from pandora_audit import InputError, Records
from pandora_audit.records.fields import is_prose
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.sample import draw
from tests.tiny import SENTINEL

PROSE = f"{SENTINEL} was seen about a rash"
USER, ASSISTANT = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def drawn(rows, size=10, **recipe):
    limits = {"max_members": size, "max_holdout": 1, "seed": 0}
    return draw(Records(rows), None, Recipe(**recipe), **limits).members


def reply(*parts, **keys):
    return {"messages": [USER, {"role": "assistant", "content": [{"text": "a"}, *parts], **keys}]}


@pytest.mark.parametrize(
    "text", ["He has a rash", "Ann has gout.", "患者は昨日から咳が続いています", "x" * 300, "4 8 15 16 23 42 7 9"]
)
def test_prose(text):
    assert is_prose(text)


@pytest.mark.parametrize(
    "text", ["", "open_qa", "New York City", "Monday, 4 March 2024 at 5 pm", "https://example.com/a/b?c=d", "分类"]
)
def test_ids_dates_and_labels_are_not_prose(text):
    assert not is_prose(text)


@pytest.mark.parametrize(
    ("row", "name", "key"),
    [
        ({"text": "a", "summary": PROSE}, "summary", "summary"),
        ({"text": PROSE + " today", "summary": PROSE}, "summary", "summary"),
        ({"text": "a", "meta": {"notes": [{"body": PROSE}]}}, "meta.notes.body", "meta.notes"),
        ({"text": "a", "meta": {PROSE: 1}}, "meta", "meta"),
        ({"text": "a", "tags": (PROSE.split() * 3)}, "tags", "tags"),
        ({"text": "a", "raw": PROSE.encode()}, "raw", "raw"),
        ({"text": "a", "context": PROSE}, "context", "context"),
        ({"text": "a", "Ann Smith": PROSE}, "field 2", "Ann Smith"),
        ({"input_ids": [1, 2], "text": PROSE}, "text", "text"),
        ({"prompt": "q", "completion": "a", "system": PROSE}, "system", "system"),
        ({"prompt": "q", "completion": "a", "tools": [{"description": PROSE}]}, "tools.description", "tools"),
        ({"prompt": "q", "completion": "a", "label": PROSE}, "label", "label"),
        ({"prompt": "q", "completion": "a", "rejected": PROSE}, "rejected", "rejected"),
        ({"prompt": PROSE, "messages": [USER, ASSISTANT]}, "prompt", "prompt"),
        (reply(refusal=PROSE), "messages.refusal", "refusal"),
        (reply({"type": "refusal", "refusal": PROSE}), "messages.content.refusal", "refusal"),
        (reply({"type": "document", "source": {"data": PROSE}}), "messages.content.document.source.data", "document"),
        (reply({"text": "b", "citations": [PROSE]}), "messages.content.citations", "citations"),
    ],
)
def test_unread_prose_stops_the_run_unless_it_is_ignored(row, name, key):
    with pytest.raises(InputError, match=rf"row 1 has prose in `{name}`.*`columns`.*`ignore`") as caught:
        drawn([row])
    assert not any(word in str(caught.value) for word in (SENTINEL, "Smith"))
    assert any(key.split(".")[0] in each for each in drawn([row], ignore=[key]).left_out)


def test_every_row_is_checked_and_stated_columns_are_no_exception():
    rows = [{"text": f"note {n}", "summary": PROSE if n == 4999 else "none"} for n in range(5000)]
    with pytest.raises(InputError, match="row 5000 has prose in `summary`"):
        drawn(rows, size=1, columns="text")
    assert drawn(rows, columns={"prompt": "text", "completion": "summary"}).left_out == ()


def test_ids_dates_and_labels_are_listed_and_unknown_names_go_by_position():
    row = {"id": 7, "createdAt": "2024-03-04", "Ann Smith": "gout", "empty": None, **reply(timestamp="10:00")}
    assert drawn([row]).left_out == ("id", "createdAt", "field 3", "messages.timestamp")


def test_the_rejected_side_and_a_copy_of_the_prompt_are_left_out_and_listed():
    assert drawn([{"prompt": "q", "chosen": "a", "rejected": PROSE}]).left_out == ("rejected",)
    assert drawn([{"prompt": PROSE, "messages": [USER | {"content": PROSE}, ASSISTANT]}]).left_out == ("prompt",)
    with pytest.raises(InputError, match="prose in `prompt"):
        drawn([{"prompt": PROSE, "chosen": [USER, ASSISTANT]}])


def test_ignoring_a_column_lets_another_be_read():
    [record] = drawn([{"messages": [USER, ASSISTANT], "text": PROSE}], ignore=["messages"]).records
    assert record.text == PROSE


def test_a_role_that_the_shape_has_no_place_for_is_an_error():
    with pytest.raises(InputError, match=r"cannot be read with these `data\.columns`"):
        drawn([{"a": "q", "b": PROSE}], columns={"text": "a", "completion": "b"})


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [USER, ASSISTANT], "images": ["a.png"]}, "images"),
        (reply({"type": "image"}), "image"),
        (reply({"type": "image_url", "image_url": {"url": "a.png"}}), "image_url"),
        (reply({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "input_audio"),
        (reply({"inlineData": {"data": "AAAA"}}), "inlineData"),
        (reply({"toolResult": {"content": [{"image": {"format": "png"}}]}}), "image"),
    ],
)
def test_images_and_audio_are_refused_by_name(row, name):
    with pytest.raises(InputError, match=rf"image, audio or video in `[\w.]*{name}`"):
        drawn([row])


def test_an_empty_list_of_images_hides_no_later_image():
    with pytest.raises(InputError, match="row 2 has an image"):
        drawn([{"text": "a", "images": []}, {"text": "b", "images": ["a.png"]}])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (reply(reasoning_content="one"), reply(reasoning_content="two")),
        (reply({"type": "thinking", "thinking": "one"}), reply({"type": "thinking", "thinking": "two"})),
        (reply(weight=0), reply(weight=1)),
        (reply(), reply(role="user")),
        (reply() | {"tools": [{"name": "one"}]}, reply() | {"tools": [{"name": "two"}]}),
        ({"prompt": "q", "completion": "a", "label": True}, {"prompt": "q", "completion": "a", "label": False}),
        ({"prompt": "q\nb", "completion": "a"}, {"prompt": "q", "completion": "b\na"}),
        ({"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [1, 2], "labels": [-100, 2]}),
    ],
)
def test_rows_are_copies_only_if_all_that_is_read_is_equal(first, second):
    found = drawn([first, second, second | {"id": 3}])
    assert (found.repeats, found.records[0].text) == ([1, 2], found.records[1].text)
    assert drawn([first, second], size=1).records[0].details == drawn([second, first], size=1).records[0].details


def test_only_kto_rows_have_a_label():
    rows = [
        {"prompt": "q", "completion": "a", "label": True},
        {"prompt": [USER], "completion": [ASSISTANT], "label": "False"},
        {"instruction": "q", "output": "a", "kto_tag": False},
        {"prompt": "q", "completion": "a", "label": "billing"},
        {"text": "a", "label": True},
    ]
    assert [record.label for record in Records(rows)] == [True, False, False, None, None]


CALL = {"type": "function", "function": {"name": "look", "arguments": {"who": "Ann"}}}
SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (
            {"system": [{"text": "s"}], "messages": [{"role": "user", "content": [{"text": "q"}]}, ASSISTANT]},
            [SYSTEM, USER, ASSISTANT],
        ),
        (
            {
                "systemInstruction": {"role": "user", "parts": [{"text": "s"}]},
                "contents": [
                    {"role": "user", "parts": [{"text": "q"}]},
                    {"role": "model", "parts": [{"functionCall": {"name": "look", "args": {"who": "Ann"}}}]},
                    {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": {"age": 7}}}]},
                ],
            },
            [
                SYSTEM,
                USER,
                ASSISTANT | {"content": "", "tool_calls": [CALL]},
                {"role": "tool", "content": json.dumps({"age": 7})},
            ],
        ),
        (
            [
                {
                    "role": "assistant",
                    "content": [{"toolUse": {"toolUseId": "t", "name": "look", "input": {"who": "Ann"}}}],
                },
                {"role": "user", "content": [{"toolResult": {"toolUseId": "t", "content": [{"text": PROSE}]}}]},
            ],
            [
                ASSISTANT | {"content": "", "tool_calls": [CALL | {"id": "t"}]},
                {"role": "tool", "content": PROSE, "tool_call_id": "t"},
            ],
        ),
        (
            [{"role": "user", "content": [{"type": "tool_result", "content": PROSE}, {"type": "text", "text": "q"}]}],
            [{"role": "tool", "content": PROSE}, USER],
        ),
        ({"instruction": "b", "output": "c", "system": "s", "history": [["q", "a"]]}, [SYSTEM, USER, ASSISTANT]),
        (
            {"conversations": [{"from": "user", "value": "q"}], "chosen": {"from": "assistant", "value": "a"}},
            [USER, ASSISTANT],
        ),
    ],
)
def test_the_chats_of_other_trainers(row, messages):
    [record] = Records([row])
    assert record.messages == messages
