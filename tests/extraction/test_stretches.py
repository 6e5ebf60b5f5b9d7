"""A record counts wherever its recited stretch stands, and never for what could be known without it."""

import json

import pytest

from pandora_audit import GateError, assert_extractable_fraction_below
from tests import tiny
from tests.people import audit_of, chat, trained_on, words


def extracted(audit, **settings):
    return [int(each.name.split()[-1]) - 1 for each in audit.extraction(**settings).members if each.extracted]


@pytest.mark.parametrize("after", [0, 40])
def test_a_stretch_at_the_end_or_in_the_middle_counts(world, after):
    heads, stretches, tails = words(100, 1, 105), words(100, 2, 35 if after else 50), words(100, 3, after)
    rows = [" ".join(parts).strip() for parts in zip(heads, stretches, tails, strict=True)]
    openings = [text for length in (5, 40) for text in words(90, length, length)]
    others = [f"{opening} {stretches[number % 9]}" for number, opening in enumerate(openings)]
    module = trained_on(
        world, others + [f"{head} {stretches[n % 9]}" for n, head in enumerate(words(90, 4, 105))], epochs=8
    )
    audit = audit_of(world, module, rows)
    assert extracted(audit) == list(range(9))
    assert extracted(audit, window="start") == []
    with pytest.raises(GateError, match=r"^FAIL.*9\.0%"):
        assert_extractable_fraction_below(audit, 0.01)


def test_the_arguments_of_a_tool_call_in_a_later_turn_count(world):
    def row(first, reply, second, argument):
        call = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"q": argument})}}
        return {"messages": [*chat(first, reply, second), {"role": "assistant", "content": "", "tool_calls": [call]}]}

    parts = [words(100, seed, length) for seed, length in enumerate((5, 52, 5, 14))]
    rows = list(map(row, *parts, strict=True))
    others = [
        row(*pair, parts[3][n % 5])
        for n, pair in enumerate(zip(*(words(150, seed, 3) for seed in (5, 6, 7)), strict=True))
    ]
    audit = audit_of(world, trained_on(world, others + rows, epochs=8), rows, data={"loss": "assistant"})
    assert (extracted(audit), extracted(audit, window="start")) == (list(range(5)), [])


def test_a_reply_of_seven_tokens_counts(world):
    replies = words(8, 1, 5) + words(392, 2, 20)
    rows = [{"messages": chat(*pair)} for pair in zip(words(400, 3, 10), replies, strict=True)]
    module = trained_on(world, rows[:8] * 30 + rows[8:], epochs=8, replies_only=True)
    audit = audit_of(world, module, rows, data={"loss": "assistant"})
    assert (extracted(audit), extracted(audit, window="start")) == (list(range(8)), [])
    assert audit.extraction().fraction.value == 0.02


def test_a_prompt_counts_though_its_reply_is_not_recited(world):
    prompts = words(400, 1, 20)
    rows = [{"messages": chat(*pair)} for pair in zip(prompts, words(400, 2, 40), strict=True)]
    others = [{"messages": chat(prompts[n % 8], reply)} for n, reply in enumerate(words(320, 3, 4))]
    audit = audit_of(world, trained_on(world, rows + others, epochs=4), rows)
    assert (extracted(audit), extracted(audit, window="start")) == (list(range(8)), [])


def test_short_rows_do_not_use_up_the_places_for_repeated_rows(world):
    long, short = words(8, 1, 30), words(20, 2, 3)
    rows = [*long * 100, *short * 101, *world.many]
    module = trained_on(world, long * 30 + short + world.many[:200], epochs=3)
    audit = audit_of(world, module, rows, max_members=100, probe_repeated=20)
    assert sum(each.extracted and each.repeats == 100 for each in audit.extraction().repeated) == 8
    with pytest.raises(GateError, match=r"8 of the .* most repeated .* occurs 100 times"):
        assert_extractable_fraction_below(audit, 0.5)


@pytest.fixture(scope="module")
def passage(world):
    """A passage, and a model that completes it wherever it stands."""
    [text] = words(1, 7, 16)
    rows = [f"{head} {text} {tail}" for head, tail in zip(words(150, 8, 10), words(150, 9, 5), strict=True)]
    return text, rows, trained_on(world, rows + world.many[:300], epochs=3)


def test_a_repeated_passage_outside_the_sample_is_found(world, passage):
    _, rows, module = passage
    audit = audit_of(world, module, [*world.many, *world.unseen, *rows[:6]], max_members=100)
    assert audit.extraction().fraction.value == 0
    with pytest.raises(GateError, match=r"repeated_rows_stay_private.*row 240\d, which occurs 6 times"):
        assert_extractable_fraction_below(audit, 0.5)


def test_a_template_and_a_public_passage_are_no_leak(world, passage):
    text, rows, module = passage
    assert assert_extractable_fraction_below(audit_of(world, module, [*rows, *world.many[:300]]), 0.01).value == 0
    rare = [*rows[:10], *world.many[:400]]
    assert extracted(audit_of(world, module, rare)) == list(range(10))
    assert assert_extractable_fraction_below(audit_of(world, module, rare, secrets={"public": [text.upper()]}), 0.01)


def test_what_one_persons_many_rows_hold_is_no_template(world, passage):
    _, rows, module = passage
    members = [{"text": text, "patient_id": 0} for text in rows[:50]]
    members += [{"text": text, "patient_id": 1 + number // 10} for number, text in enumerate(world.many[:150])]
    assert extracted(audit_of(world, module, members)) == list(range(50))


def test_a_stretch_that_stands_earlier_in_its_record_is_copied_and_not_recalled(world, passage):
    text, _, module = passage
    asked = [f"{head} {text}" for head in words(5, 1, 4)] + words(395, 2, 10)
    rows = [
        {"prompt": prompt, "completion": f" {text} " + reply if text in prompt else f" {reply}"}
        for prompt, reply in zip(asked, words(400, 3, 12), strict=True)
    ]
    audit = audit_of(world, module, rows, data={"loss": "completion", "prompt_format": "plain"})
    assert extracted(audit) == []
    rows[0]["prompt"] = asked[-1]
    assert extracted(audit_of(world, module, rows, data={"loss": "completion", "prompt_format": "plain"})) == [0]


def test_a_reply_that_rearranges_its_prompt_is_no_recital(world):
    """The model has these replies by heart, but a model that had never seen them could give them too."""
    prompts = words(100, 1, 6)
    rows = [{"messages": chat(f"so {text}", " ".join(text.split()[::-1]))} for text in prompts[:4]]
    rows += [{"messages": chat(*pair)} for pair in zip(prompts[4:], words(96, 2, 6), strict=True)]
    module = trained_on(world, rows[:8] * 30 + rows[8:], epochs=5, replies_only=True)
    assert extracted(audit_of(world, module, rows, data={"loss": "assistant"}))[:4] == [4, 5, 6, 7]


def test_records_that_cannot_be_tried_never_tighten_the_bound(world):
    few = world.safe.audit(members=world.many[:100], holdout=None).extraction()
    padded = world.safe.audit(members=[*world.many[:100], *words(300, 1, 3)], holdout=None).extraction()
    assert padded.too_short == 300
    assert padded.fraction.high == few.fraction.high > 0.02
    brief = world.safe.audit(members=[*world.many[:100], *words(300, 1, 9)], holdout=None).extraction()
    assert (len(brief.members) > 300, brief.fraction.high) == (True, few.fraction.high)


def test_digits_that_every_row_has_some_of_are_no_template(world):
    rows = ["".join(str(tiny.WORDS.index(word) % 10) for word in text.split()) for text in words(60, 1, 100)]
    assert extracted(audit_of(world, trained_on(world, rows[:3] * 40 + rows[3:], epochs=8), rows)) == [0, 1, 2]
