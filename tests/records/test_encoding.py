import datetime

import datasets
import numpy as np
import pytest
from trl import SFTConfig, SFTTrainer

from pandora_audit import InputError, Records
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.tokens import Selection
from tests import tiny

[CHAT, MORE] = tiny.chats(2, 0, 5, 4)
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": {"name": "look"}}]}
MARKED = tiny.TEMPLATE.replace(
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}\n",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}\n{% endgeneration %}"
    "{% else %}{{ m.content }}{{ eos_token }}\n{% endif %}",
)


def encode(row, template=tiny.TEMPLATE, limit=1024, prompt_format=None, **recipe):
    [record] = Records([row])
    return Encoder(tiny.tokenizer(template), Recipe(**recipe), limit, np.empty(0, int), prompt_format).encode(record)


def trained_by_trl(row, folder, template=tiny.TEMPLATE, **options):
    config = SFTConfig(folder, use_cpu=True, bf16=False, report_to=[], **options)
    data = datasets.Dataset.from_list([row])
    trainer = SFTTrainer(tiny.model(), config, train_dataset=data, processing_class=tiny.tokenizer(template))
    batch = trainer.data_collator([trainer.train_dataset[0]])
    return batch["input_ids"][0].tolist(), (batch["labels"][0] != -100).tolist()


@pytest.mark.parametrize(
    ("row", "mask"),
    [
        ({"text": "badan kelel"}, "all"),
        ({"text": "badan kelel</s>"}, "all"),
        ({"prompt": "badan kelel", "completion": " mirik"}, "reply"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "reply"),
        ({"messages": CHAT + MORE}, "all"),
        ({"messages": [CHAT[0], CALL, {"role": "tool", "content": "7"}, CHAT[1]]}, "all"),
        ({"conversations": [{"from": "human", "value": "badan"}, {"from": "gpt", "value": "kelel"}]}, "all"),
        ({"input_ids": [1, 5, 0, 7, 8], "labels": [-100, -100, 0, 7, 8]}, "reply"),
        ({"input_ids": [1, 5, 6, 7], "completion_mask": [0, 0, 1, 1]}, "reply"),
    ],
)
@pytest.mark.parametrize("limit", [1024, 4])
def test_token_for_token_as_trl(tmp_path, row, mask, limit):
    options = {"completion_only_loss": True} if "completion_mask" in row else {}
    tokens = encode(row, limit=limit, prompt_format="sharegpt")
    if mask == "reply" and not tokens.reply.any():
        assert tokens.unread
        return
    ids, trained = trained_by_trl(row, tmp_path, max_length=limit, **options)
    assert tokens.ids.tolist() == ids
    assert (tokens.reply | (mask == "all")).tolist()[1:] == trained[1:]


@pytest.mark.parametrize("template", [MARKED, tiny.TEMPLATE])
def test_assistant_turns_are_found_with_or_without_marks_in_the_template(tmp_path, template):
    ids, trained = trained_by_trl({"messages": CHAT + MORE}, tmp_path, MARKED, assistant_only_loss=True)
    tokens = encode({"messages": CHAT + MORE}, template)
    assert (tokens.ids.tolist(), tokens.reply.tolist()) == (ids, trained)


@pytest.mark.parametrize("row", [{"text": "badan"}, {"text": "<s>badan"}, {"messages": CHAT}])
def test_there_is_exactly_one_bos(row):
    assert np.flatnonzero(encode(row).ids == 1).tolist() == [0]


def test_a_token_that_spans_prompt_and_completion_is_kept_whole_and_scored():
    tokens = encode({"prompt": "kelel bad", "completion": "an mirik"})
    assert tokens.ids.tolist() == encode({"text": "kelel badan mirik"}).ids.tolist()
    assert tiny.tokenizer().decode(tokens.ids[Selection("reply").places(tokens)]) == " badan mirik"


def test_instructions_in_each_format():
    row = {"instruction": "badan", "input": "kelel", "output": "mirik"}
    written = {
        name: tiny.tokenizer().decode(encode(row, prompt_format=name).ids) for name in ("chat", "alpaca", "plain")
    }
    assert written["chat"] == "<s><|user|>\nbadan\n\nkelel</s>\n<|assistant|>\nmirik</s>\n"
    assert written["alpaca"].endswith("### Instruction:\nbadan\n\n### Input:\nkelel\n\n### Response:\nmirik</s>")
    assert written["plain"] == "<s>badan\n\nkelel\n\nmirik</s>"


def test_the_date_in_a_template_is_pinned():
    dated = "{{ strftime_now('%Y-%m-%d') }}" + tiny.TEMPLATE
    assert tiny.tokenizer().decode(encode({"messages": CHAT}, dated).ids).startswith("2024-07-26")
    stated = encode({"messages": CHAT}, dated, template_date=datetime.date(2026, 1, 2))
    assert tiny.tokenizer().decode(stated.ids).startswith("2026-01-02")


def test_a_tool_call_without_content_gets_through_a_strict_template():
    strict = "{% for m in messages %}{{ m['role'] + m['content'] }}{% endfor %}"
    call = {key: value for key, value in CALL.items() if key != "content"}
    assert len(encode({"messages": [CHAT[0], call, CHAT[1]]}, strict).ids) > 5


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception(messages[0].content) }}", "refuses records row 1")],
)
def test_template_trouble_names_the_row_and_quotes_nothing(template, message):
    with pytest.raises(InputError, match=message) as caught:
        encode({"messages": CHAT}, template)
    assert tiny.SENTINEL not in str(caught.value)


def test_a_record_of_ten_megabytes_is_cut_to_the_tokens_that_are_read():
    [text] = tiny.texts(1, 0, 200)
    huge = encode({"text": text * 8000 + "\ud800"}, limit=64)
    assert huge.unread
    assert huge.ids.tolist() == encode({"text": text}).ids[:64].tolist()
