import tracemalloc

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import InputError, Records
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.sample import draw
from pandora_audit.remedies.split import split
from tests import tiny

TRAINED = tiny.texts(300, 1)


def sample(members, holdout=None, size=50, seed=0, **recipe):
    sides = Records(members), holdout and Records(holdout)
    return draw(*sides, Recipe(**recipe), max_members=size, max_holdout=1000, seed=seed)


def texts_of(drawn):
    return [record.text for record in drawn.records]


@given(st.randoms(use_true_random=False), st.integers(0, 9))
def test_the_sample_follows_content_and_keeps_input_order(random, seed):
    shuffled = random.sample(TRAINED[:80], 80)
    drawn = texts_of(sample(shuffled, seed=seed).members)
    assert set(drawn) == set(texts_of(sample(TRAINED[:80], seed=seed).members))
    assert drawn == [text for text in shuffled if text in drawn]
    assert set(drawn) != set(texts_of(sample(shuffled, seed=seed + 1).members))


def test_repeats_are_counted():
    found = sample([*TRAINED, *[TRAINED[7]] * 9, *[TRAINED[9]] * 4, TRAINED[11], " "], size=300)
    assert found.members.repeats[7:12] == [10, 1, 5, 1, 2]
    assert (found.members.read, found.members.distinct, found.members.empty) == (315, 300, 1)


def test_overlap_is_checked_against_every_training_row():
    copies = [
        TRAINED[0],
        TRAINED[1].upper().replace(" ", ",  "),
        TRAINED[2].replace(TRAINED[2].split()[9], "changed", 1),
        TRAINED[3] + " thank you",
        " ".join(TRAINED[4].split()[5:25]),
    ]
    unseen = tiny.texts(100, 2)
    found = sample(TRAINED, copies + unseen, size=1).holdout
    assert (texts_of(found), found.overlapping) == (unseen, len(copies))


def test_overlap_in_a_script_without_spaces():
    rng = np.random.default_rng(0)
    rows = ["".join(map(chr, rng.integers(0x4E00, 0x5E00, 80))) for _ in range(60)]
    assert texts_of(sample(rows[:30], [rows[0][:40] + "的" + rows[0][41:], *rows[30:]]).holdout) == rows[30:]


def test_a_long_shared_prompt_is_no_overlap():
    [prompt] = tiny.texts(1, 9, 400)
    members, holdout = ([f"{prompt} {text}" for text in tiny.texts(100, seed, 12)] for seed in (1, 2))
    assert sample(members, [*holdout, members[0] + " ok"]).holdout.overlapping == 1


def test_one_question_with_another_answer_is_no_overlap():
    rows = [
        {"prompt": TRAINED[0], "completion": answer} for answer in ("it was Ann", "Bob, I think", "It was Ann there")
    ]
    assert [record.row for record in sample(rows[2:], rows[:2]).holdout.records] == [2]


def test_a_group_in_both_files_leaves_the_holdout():
    members = [{"text": text, "patient": place} for place, text in enumerate(TRAINED)]
    holdout = [
        {"text": text, "patient": id_} for text, id_ in zip(tiny.texts(4, 2), ["7", 8.0, 900, None], strict=True)
    ]
    found = sample(members, holdout, size=1, group="patient").holdout
    assert (found.shared_group, [record.row for record in found.records]) == (2, [3, 4])


def test_empty_sides_are_named_together():
    with pytest.raises(InputError, match=r"(?s)every row is empty.*holds no records\."):
        sample([], [" "])


def test_a_split_loses_no_row_and_leaves_no_overlap():
    rows = [{"text": text, "patient": place // 3} for place, text in enumerate(TRAINED)]
    rows += [{"text": f"{text} again", "patient": 1000 + place} for place, text in enumerate(TRAINED[:40])]
    found = split(Records(rows, recipe=Recipe(group="patient")), 100, 0)
    members, holdout = list(found.rows(holdout=False)), list(found.rows(holdout=True))
    checked = sample(members, holdout, group="patient").holdout
    assert sorted(members + holdout, key=str) == sorted(rows, key=str)
    assert (checked.overlapping, checked.shared_group) == (0, 0)
    assert found.returned > 0
    assert len(holdout) == found.holdout > 50


def chunks(size, count=200):
    words = tiny.texts(1, 5, size * count // 2)[0].split()
    return [" ".join(words[start : start + size]) for start in range(0, len(words) - size, size // 2)]


@pytest.mark.parametrize("size", [24, 200])
def test_a_row_that_two_training_rows_cover_is_overlap(size):
    rows = chunks(size)
    half_seen = rows[-1].split()[size // 2 :] + tiny.texts(1, 6, size // 2)[0].split()
    found = sample(rows[::2] * 12, [*rows[1:-1:2], " ".join(half_seen)]).holdout
    assert texts_of(found) == [" ".join(half_seen)]


def test_a_long_document_that_was_trained_on_in_chunks_is_overlap():
    rows = chunks(60, 400)[::2]
    assert sample(rows, [" ".join(rows), *tiny.texts(1, 6, 12_000)]).holdout.overlapping == 1


def test_rows_put_together_from_stock_sentences_are_no_overlap():
    rng, sentences = np.random.default_rng(0), tiny.texts(500, 7, 30)
    members, holdout = ([" ".join(rng.choice(sentences, 4, False)) for _ in range(count)] for count in (4000, 100))
    assert sample(members, holdout).holdout.overlapping <= 1


def test_other_reasoning_is_no_overlap():
    rows = [[{"role": "assistant", "content": "Routine.", "reasoning_content": text}] for text in TRAINED[:3]]
    assert [record.row for record in sample(rows[:2], rows[1:]).holdout.records] == [2]


def test_long_holdout_records_take_little_more_memory_than_their_text():
    holdout = tiny.texts(200, 8, 10_000)
    tracemalloc.start()
    try:
        assert len(sample(TRAINED, holdout).holdout.records) == 200
        assert tracemalloc.get_traced_memory()[1] < 5 * sum(map(len, holdout))
    finally:
        tracemalloc.stop()


def test_the_sample_is_the_records_with_the_lowest_hash_of_their_text():
    """Stored baselines depend on it."""
    rows = tiny.chats(30, 0)
    texts = ["\n".join(turn["content"] for turn in row) for row in rows]
    lowest = sorted(texts, key=lambda text: xxhash.xxh3_64_intdigest(text.encode(), seed=3))[:10]
    assert set(texts_of(sample(rows, size=10, seed=3).members)) == set(lowest)
