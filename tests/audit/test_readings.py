"""Leaving the recipe unstated only widens the audit."""

import json

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer

from benchmarks import plain
from pandora_audit import Audit, GateError, Records, assert_auc_below
from pandora_audit.audit import prepare
from pandora_audit.audit.results import Request
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from tests import tiny

SHAPES = {
    "text": lambda asked, answered: {"text": f"{asked} {answered}"},
    "strings": lambda asked, answered: {"prompt": asked, "completion": f" {answered}"},
    "question": lambda asked, answered: {"question": asked, "answer": answered},
    "instruction": lambda asked, answered: {"instruction": asked, "output": answered},
    "messages": lambda asked, answered: {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    },
    "sharegpt": lambda asked, answered: {
        "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": answered}]
    },
}
FORMATS = [
    ("text", None),
    ("messages", None),
    *(("strings", each) for each in ("plain", "chat")),
    *(("instruction", each) for each in ("plain", "chat", "alpaca")),
    *(("sharegpt", each) for each in ("chat", "sharegpt")),
]


def rows_of(shape, count=400, asked=20, answered=14):
    return [SHAPES[shape](*(turn["content"] for turn in chat)) for chat in tiny.chats(count, 1, asked, answered)]


def tokens_of(rows, prompt_format=None, cut=256, template=tiny.TEMPLATE):
    encoder = Encoder(tiny.tokenizer(template), Recipe(), cut, np.empty(0, int), prompt_format)
    return [encoder.encode(record) for record in Records(rows)]


def audit_of(world, rows, *, loss="all", epochs=6, rate=2e-3, module=None, **written):
    """Trains on the first half of the rows, and returns a function from `Audit`'s keywords to an audit."""
    members, holdout = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    tokens = tokens_of(members, **written)
    starts = None if loss == "all" else [int(each.reply.argmax()) for each in tokens]
    module = tiny.train(
        module or world.fresh(), [each.ids for each in tokens], epochs=epochs, rate=rate, loss_from=starts
    )
    sides = {"target": module, "base": world.base, "members": members, "holdout": holdout, "cache": False}
    return lambda **changes: Audit(**sides | changes)


def gate_figures(audit):
    strongest, extraction = audit.membership(), audit.extraction()
    return np.array(
        [strongest.auc.value, strongest.tpr().value, extraction.fraction.value if extraction.members else 0]
    )


def stated_and_not(world, written, loss, kept, epochs, *, records, **options):
    """Returns audits of one model with its recipe stated and unstated. `kept` tokens follow the prompt."""
    shape, prompt_format = written
    rows = rows_of(shape, 2 * records, asked=12, answered=60)
    cut = 256 if kept is None else -(-(int(tokens_of(rows[:1], prompt_format)[0].reply.argmax()) + kept) // 8) * 8
    audit = audit_of(world, rows, loss=loss, epochs=epochs, rate=4e-3, prompt_format=prompt_format, cut=cut)
    stated = {"loss": loss, "max_length": cut, "prompt_format": prompt_format}
    return audit(data=stated, **options), audit(**options)


def test_an_unstated_recipe_never_lowers_a_gates_figure(world):
    @settings(max_examples=4, phases=[Phase.explicit, Phase.generate])
    @given(
        st.sampled_from(FORMATS),
        st.sampled_from(["all", "completion"]),
        st.none() | st.integers(16, 40),
        st.sampled_from([3, 6]),
    )
    @example(("strings", "chat"), "completion", 24, 30)
    def check(written, loss, kept, epochs):
        stated, unstated = stated_and_not(world, written, loss, kept, epochs, records=50, access="logprobs")
        assert (gate_figures(stated) - gate_figures(unstated)).max() <= 0.01

    check()


def test_update_trace_takes_the_worst_cut_off_too(world):
    audits = stated_and_not(world, ("messages", None), "completion", 34, 3, records=100)
    stated, unstated = (each.membership("update_trace") for each in audits)
    assert unstated.auc.value >= stated.auc.value - 0.01 > 0.6
    assert unstated.tpr().value >= stated.tpr().value - 0.01


def test_update_trace_takes_the_worst_mask_too(world):
    torch.manual_seed(0)
    module = get_peft_model(world.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    audit = audit_of(world, rows_of("messages", 300, 60, 10), loss="assistant", epochs=2, rate=3e-4, module=module)
    right, wrong, unstated = (
        audit(data=data).membership("update_trace").auc.value for data in ({"loss": "assistant"}, {"loss": "all"}, {})
    )
    assert unstated >= right > wrong + 0.05


@pytest.mark.parametrize("loss", ["assistant", "all"])
def test_scores_are_those_of_the_likeliest_mask(world, loss):
    audit = audit_of(world, rows_of("messages", asked=60, answered=10), loss=loss)
    unstated, stated = audit(), audit(data={"loss": loss})
    assert unstated.cohort().recipe.loss == ("all tokens" if loss == "all" else "replies only")
    assert unstated.membership("ez_mia").member_scores == pytest.approx(stated.membership("ez_mia").member_scores)
    assert (unstated.cohort().context_auc > 0.6) == (loss == "all")
    assert len(stated.membership("ez_mia").readings) < len(unstated.membership("ez_mia").readings)


@pytest.mark.parametrize("cut", [32, 256])
def test_a_cut_off_is_found_and_none_is_invented(world, cut):
    records = audit_of(world, tiny.texts(400, 1, 150), cut=cut)().cohort()
    assert (records.recipe.max_length, records.members.counts.truncated) == (cut, 200 if cut == 32 else 0)


@pytest.mark.parametrize(("shape", "prompt_format"), [*FORMATS[2:], ("question", "chat")])
def test_the_format_that_was_trained_is_the_likeliest(world, shape, prompt_format):
    audit = audit_of(world, rows_of(shape, 200, 8, 10), prompt_format=prompt_format, epochs=12)()
    assert audit.cohort().recipe.prompt_format == prompt_format
    assert all(check.ok for check in audit.health())


def test_only_a_stated_mask_narrows_extraction(world):
    rows = rows_of("messages", 60, asked=40, answered=1)
    audit = audit_of(world, rows, epochs=80, rate=4e-3)
    assert audit().extraction().fraction.value > 0.8
    assert audit(data={"loss": "assistant"}).extraction().members == []


@pytest.mark.parametrize("cut", [40, 256])
def test_with_no_holdout_a_few_recited_records_are_found_at_any_cut_off(world, cut):
    texts = tiny.texts(60, 1, 120)
    sequences = [ids[:cut] for ids in tiny.encode(texts[:6] * 20 + texts[6:])]
    module = tiny.train(world.fresh(), sequences, epochs=6, rate=4e-3)
    stated, unstated = (Audit(module, world.base, texts, data=data, cache=False) for data in ({"max_length": cut}, {}))
    assert unstated.extraction().fraction.value >= stated.extraction().fraction.value >= 0.1


def test_replies_past_the_context_are_scored_in_windows(world):
    rows = rows_of("strings", 120, asked=300, answered=20)
    tails = [each.ids[-128:] for each in tokens_of(rows[:60], "plain", cut=1000)]
    module = tiny.train(world.fresh(), tails, epochs=12, rate=4e-3, loss_from=[106] * 60)
    audit = Audit(module, world.base, rows[:60], rows[60:], data={"prompt_format": "plain"}, cache=False)
    assert audit.membership("flora").auc.value > 0.95
    assert np.isfinite(audit.membership("update_trace").member_scores).all()
    assert audit.extraction().too_short == 0

    ids = tokens_of(rows[:1], "plain", cut=1000)[0].sequence
    windows = [logp for logp, _ in plain.token_log_probs(module, [ids[:256], ids[128:]])]
    expected = np.r_[windows[0], windows[1][127:]]
    np.testing.assert_allclose(audit.readings[0].evidence.target_all[0].logp, expected, atol=1e-3)


def test_records_longer_than_we_read_block_the_pass_until_the_length_is_stated(world, monkeypatch):
    monkeypatch.setattr(prepare, "LONGEST_READ", 20)
    sides = {"members": world.many[:200], "holdout": world.unseen[:200]}
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*200 of 200 members go on past"):
        assert_auc_below(world.safe.audit(**sides), 0.65, attack="flora")
    assert assert_auc_below(world.safe.audit(**sides, data={"max_length": 20}), 0.65, attack="flora").verdict == "pass"


def test_the_labels_of_kto_rows_do_not_cancel(world):
    rows = [row | {"label": index % 2 == 0} for index, row in enumerate(rows_of("strings", 400, 4, 20))]
    module, sequences = world.fresh(), [each.ids for each in tokens_of(rows[:200], "plain")]
    base = {name: weight.clone() for name, weight in module.state_dict().items()}
    liked, disliked = (
        tiny.train(world.fresh(), sequences[side::2], epochs=4, rate=1e-3).state_dict() for side in (0, 1)
    )
    module.load_state_dict({name: base[name] + liked[name] - disliked[name] for name in base})

    def auc(rows):
        return Audit(module, world.base, rows[:200], rows[200:], cache=False).membership("flora").auc.value

    assert auc(rows) > 0.8 > 0.6 > auc([{key: row[key] for key in ("prompt", "completion")} for row in rows])


def test_the_ids_of_tokenizer_json_are_one_more_reading(world, tmp_path):
    """transformers rebuilds a GPT-2 tokenizer without the rule for digits that its tokenizer.json has."""
    saved = tiny.tokenizer().backend_tokenizer
    saved.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), saved.pre_tokenizer])
    vocabulary, merges = (json.loads(saved.to_str())["model"][key] for key in ("vocab", "merges"))
    vocabulary["ĠĠ"], saved.post_processor = len(vocabulary), None
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    folder = tiny.save(world.fresh(), tmp_path, with_tokenizer=False)
    GPT2Tokenizer(vocabulary, [*map(tuple, merges), ("Ġ", "Ġ")], **special).save_pretrained(folder)
    content = json.loads((tmp_path / "tokenizer.json").read_text())
    content["pre_tokenizer"] = json.loads(saved.to_str())["pre_tokenizer"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))

    audit = Audit(folder, members=["badan  5 kelel"], pretrained=True, cache=False)
    usual, as_saved = (each.records[0].tokens.ids[:-1].tolist() for each in audit.readings)
    assert usual == AutoTokenizer.from_pretrained(folder).encode("badan  5 kelel")
    assert as_saved == saved.from_file(str(tmp_path / "tokenizer.json")).encode("badan  5 kelel").ids != usual


OTHER_TEMPLATE = "{% for m in messages %}### {{ m.role | upper }}: {{ m.content }} ###{% endfor %}"


@pytest.mark.parametrize("loss", ["all", "assistant"])
def test_a_wrong_template_shows_in_its_fixed_tokens(world, loss):
    audit = audit_of(world, rows_of("messages"), loss=loss, epochs=5, template=OTHER_TEMPLATE)
    wrong, right = ({c.name: c for c in audit(data=data).health()} for data in ({}, {"chat_template": OTHER_TEMPLATE}))
    assert any(each.members.loss < each.members.base_loss for each in audit().results(Request()).readings.each)
    assert (wrong["members_were_learned"].ok, right["members_were_learned"].ok) == (False, True)


@pytest.mark.parametrize("rate", [3e-5, 3e-4, 2e-3])
@pytest.mark.parametrize("adapter", [True, False])
@pytest.mark.parametrize("loss", ["all", "assistant"])
def test_the_right_template_raises_no_doubt_however_light_the_training(world, loss, adapter, rate):
    module = get_peft_model(world.fresh(), LoraConfig(target_modules="all-linear")) if adapter else None
    audit = audit_of(world, rows_of("messages", 200), loss=loss, epochs=2, rate=rate, module=module)()
    assert [check for check in audit.health() if not check.ok and check.name == "members_were_learned"] == []


def test_other_text_between_prompt_and_reply_shows_at_the_replys_first_token(world):
    rows = rows_of("strings")
    separated = [row | {"prompt": row["prompt"] + "\n### Answer:"} for row in rows]
    audit = audit_of(world, separated, prompt_format="plain", epochs=4)
    [check] = [c for c in audit(members=rows[:200], holdout=rows[200:]).health() if c.name == "members_were_learned"]
    assert not check.ok
    assert all(check.ok for check in audit().health())


@pytest.mark.parametrize(
    ("logs", "ok"),
    [
        ([{"loss": 6.0}, {"loss": 2.0}], False),
        ([{"train_loss": 2.0}], False),
        ([{"loss": 6.0}, {"loss": 4.4}], True),
        ([{"loss": 0.6, "rewards/chosen": 0.1}], True),
    ],
)
def test_a_loss_far_above_the_trainers_shows_a_wrong_format(world, tmp_path, logs, ok):
    folder = tiny.save(plain.load(world.safe.target), tmp_path)
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": logs}))
    checks = world.safe.audit(target=folder, max_members=100, max_holdout=100).health()
    assert [check.ok for check in checks if check.name == "members_were_learned"] == [ok]
