from pathlib import Path

import numpy as np
import pytest
import trl
from tokenizers import normalizers

from pandora_audit import InputError, Records
from pandora_audit.records.encoding import candidate_encoders
from pandora_audit.records.recipe import Recipe
from tests import tiny

PROSE = f"{tiny.SENTINEL} was seen about a rash"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": arguments}}])


TWO_REPLIES = [user("q1"), assistant("a1"), user("q2"), assistant("a2")]
WITH_CALL = [user("q1"), call({"who": PROSE}), {"role": "tool", "content": "q2"}, assistant("a2")]


def template(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()


def readings(row, name=None, limit=4096, tokenizers=None, **recipe):
    """Returns the text and the text of the reply under each format and variant."""
    [record] = Records([row], recipe=Recipe(**recipe))
    tokenizers = tokenizers or {"": tiny.tokenizer(template(name) if name else tiny.TEMPLATE)}
    found = {}
    for encoder in candidate_encoders(tokenizers, Recipe(**recipe), [record], limit=limit, foreign=np.empty(0, int)):
        tokens, decode = encoder.encode(record), encoder.tokenizer.decode
        found[encoder.prompt_format, encoder.variant] = decode(tokens.ids), decode(tokens.ids[tokens.reply])
    return found


def replies(*args, **options):
    return {key: reply for key, (_, reply) in readings(*args, **options).items()}


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("question", "answer"), ("prompt", "response")])
def test_prompt_strings_are_tried_plain_and_as_a_chat_unless_the_format_is_stated(columns):
    row = dict(zip(columns, "qa", strict=True))
    plain, chat = ("<s>qa</s>", "a</s>"), ("<s><|user|>\nq</s>\n<|assistant|>\na</s>\n", "a</s>\n")
    assert list(readings(row).items()) == [(("plain", ""), plain), (("chat", ""), chat)]
    assert readings(row, prompt_format="chat") == {("chat", ""): chat}
    assert readings(row, tokenizers={"": tiny.tokenizer(None)}) == {("plain", ""): plain}


def test_a_format_that_cannot_be_obeyed_is_an_error():
    with pytest.raises(InputError, match="row 1 is a chat"):
        readings({"messages": TWO_REPLIES}, prompt_format="plain")


def test_an_instruction_with_a_chosen_side_is_a_user_turn_and_its_reply():
    found = readings({"instruction": "q", "input": "i", "chosen": "a", "rejected": "b"}, prompt_format="chat")
    assert found == {
        ("chat", ""): ("<s><|user|>\nq\n\ni</s>\n<|assistant|>\na</s>\n", "a</s>\n"),
        ("chat", "input on the next line"): ("<s><|user|>\nq\ni</s>\n<|assistant|>\na</s>\n", "a</s>\n"),
    }


def test_system_and_history_come_before_an_instruction_and_the_history_is_trained():
    row = {"instruction": "q2", "output": "a2", "system": "rules", "history": [["q1", "a1"]]}
    found = readings(row)
    assert found["chat", ""] == readings([{"role": "system", "content": "rules"}, *TWO_REPLIES])[None, ""]
    assert found["plain", ""] == ("<s>rules\n\nq1\n\na1\n\nq2\n\na2</s>", "a1a2")
    assert found["alpaca", "the last turn only"][1] == "a2"


def test_each_choice_of_trained_turns_is_a_variant_until_the_loss_is_stated():
    row = {
        "prompt": TWO_REPLIES[:3],
        "completion": [assistant("a2"), {"role": "tool", "content": "t"}, assistant("a3")],
    }
    assert replies(row) == {
        (None, ""): "a2</s>\n<|tool|>\nt</s>\n<|assistant|>\na3</s>\n",
        (None, "the completion's assistant turns"): "a2</s>\na3</s>\n",
        (None, "every assistant turn"): "a1</s>\na2</s>\na3</s>\n",
        (None, "the last turn only"): "a3</s>\n",
    }
    assert list(replies(row, loss="completion")) == [(None, "")]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": False}, {"masked": True}])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_a_turn_without_weight_is_context(flag, name):
    turns = [user("q1"), assistant("a1", **flag), user("q2"), assistant("a2")]
    [(text, reply)] = readings(turns, name).values()
    assert ("a1" in text, reply) == (True, "a2<|im_end|>\n")
    assert replies(turns[:2], name) == {(None, ""): ""}


def test_axolotl_can_train_a_user_turn_or_part_of_a_reply():
    detail = [
        {"begin_offset": 0, "end_offset": 4, "train": False},
        {"begin_offset": 5, "end_offset": 10, "train": True},
    ]
    turns = [user("q1"), assistant("badan kelel", train_detail=detail), user("q2") | {"train": True}]
    assert replies(turns, loss="assistant") == {(None, ""): " kelel</s>\nq2</s>\n"}


@pytest.mark.parametrize("role", ["gpt", "bing"])
def test_a_form_whose_turns_the_template_drops_is_no_candidate(role):
    row = {"conversations": [{"from": "human", "value": "q"}, {"from": role, "value": PROSE}]}
    assert replies(row, "qwen2_5") == {("chat", ""): PROSE + "<|im_end|>\n"}
    assert list(replies(row)) == [("chat", ""), ("sharegpt", "")]
    assert list(replies([user("q"), {"role": role, "content": PROSE}], "qwen2_5")) == [(None, "standard role names")]


@pytest.mark.parametrize(
    ("row", "name", "field", "key"),
    [
        ([user("q"), {"role": "critic", "content": PROSE}, assistant("a")], "qwen2_5", "`critic`", "critic"),
        ([user(PROSE), {"role": "Ann", "content": PROSE}, assistant("a")], "qwen2_5", "turn", "Ann"),
        ([user("q"), assistant("a", reasoning_content=PROSE)], "qwen2_5", "`reasoning_content`", "reasoning_content"),
        ([user("q"), assistant([{"type": "thinking", "thinking": PROSE}])], "qwen2_5", "`thinking`", "thinking"),
        ([user("q"), assistant(f"<think>{PROSE}</think>a"), *TWO_REPLIES[2:]], "qwen3", "`reasoning`", "reasoning"),
        ([*TWO_REPLIES[:2], {"role": "system", "content": PROSE}, *TWO_REPLIES[2:]], "gptoss", "`system`", "system"),
        ({"messages": TWO_REPLIES, "tools": [{"description": PROSE}]}, "smollm2", "`tools`", "tools"),
        (WITH_CALL, "smollm2", "`tool_calls`", "tool_calls"),
    ],
)
def test_words_that_the_template_drops_are_named(row, name, field, key):
    with pytest.raises(InputError, match=rf"drops .*{field}.*`ignore`") as caught:
        readings(row, name)
    assert "records row 1" in str(caught.value)
    assert not any(word in str(caught.value) for word in (tiny.SENTINEL, "Ann"))
    assert readings(row, name, ignore=[key])


def test_ignoring_a_column_takes_no_turn_away():
    row = {"messages": TWO_REPLIES[:2], "user": PROSE, "content": PROSE}
    assert readings(row, ignore=["user", "content"]) == readings(TWO_REPLIES[:2])


def test_a_thinking_part_is_written_and_scored():
    turns = [user("q"), assistant([{"type": "thinking", "thinking": PROSE}, {"type": "text", "text": "a"}])]
    assert replies(turns, "qwen3") == {(None, ""): f"<think>\n{PROSE}\n</think>\n\na<|im_end|>\n"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen2_5", "llama3_1", "qwen3_coder"])
@pytest.mark.parametrize("turns", [TWO_REPLIES, WITH_CALL, WITH_CALL + TWO_REPLIES])
def test_one_candidate_is_what_trl_trains_with_assistant_only_loss(name, turns):
    tokenizer = tiny.tokenizer(template(f"{name}_training"))
    trained = tokenizer.apply_chat_template(turns, return_dict=True, return_assistant_tokens_mask=True)
    ids = np.array(trained["input_ids"])
    wanted = tokenizer.decode(ids), tokenizer.decode(ids[np.array(trained["assistant_masks"], bool)]).split()
    found = readings(turns, name, loss="assistant").values()
    assert wanted in [(text, reply.split()) for text, reply in found]
    assert all((PROSE in reply) == (PROSE in text) and "q2" not in reply for text, reply in found)


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseekv3"])
def test_arguments_are_recast_where_the_template_needs_that(name):
    as_string, as_object = ([user("q"), call(each)] for each in ('{"who": "Ann"}', {"who": "Ann"}))
    assert readings(as_string, name)[None, ""] == readings(as_object, name)[None, ""]
    assert "Ann" in replies(as_string, name)[None, ""]


def test_a_second_tokenizer_is_a_variant_only_where_it_gives_other_ids():
    other = tiny.tokenizer()
    other.backend_tokenizer.normalizer = normalizers.Replace("  ", " ")
    tokenizers = {"": tiny.tokenizer(), "tokenizer.json": other}
    assert list(readings("Bed  12", tokenizers=tokenizers)) == [(None, ""), (None, "tokenizer.json")]
    assert list(readings("Bed 12", tokenizers=tokenizers)) == [(None, "")]


@pytest.mark.parametrize("name", [None, "qwen3", "qwen3_training"])
@pytest.mark.parametrize("words", [200, 5000])
def test_a_reply_past_the_limit_is_not_replaced_by_its_prompt(name, words):
    [long] = tiny.texts(1, 0, words)
    for row in (
        [user(long), assistant("a")],
        {"prompt": long, "completion": "a"},
        {"instruction": long, "output": "a"},
    ):
        assert set(replies(row, name, limit=100).values()) == {""}


def test_unread_tokens_are_counted_and_the_given_records_are_not_tokenized_again(monkeypatch):
    records, tokenizer = list(Records(tiny.texts(2, 0))), tiny.tokenizer()
    [encoder] = candidate_encoders({"": tokenizer}, Recipe(), records, limit=10, foreign=np.empty(0, int))
    lengths = [len(ids) for ids in tiny.encode([record.text for record in records])]
    monkeypatch.setattr(type(tokenizer), "__call__", None)
    assert [10 + encoder.encode(record).unread for record in records] == lengths


def test_another_format_does_not_stand_in_for_a_template_that_refuses_the_system_turn():
    row = {"instruction": "q", "output": "a", "system": PROSE}
    with pytest.raises(InputError, match="refuses records row 1"):
        readings(row, "gemma")
    assert list(readings(row, "gemma", prompt_format="alpaca")) == [("alpaca", "")]


def test_a_template_that_takes_only_whole_chats_never_gives_the_prompt_as_the_reply():
    whole = "{% if messages | length != 2 %}{{ raise_exception('no') }}{% endif %}" + tiny.TEMPLATE
    with pytest.raises(InputError, match="its replies cannot be found"):
        readings(TWO_REPLIES[:2], tokenizers={"": tiny.tokenizer(whole)})
