import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pandora_audit import InputError, Records
from pandora_audit.records import survey as surveys
from pandora_audit.records import tally
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.secrets import SecretOptions, look_alike, squeezed
from pandora_audit.records.spelling import Speller
from tests import tiny


def found_in(text, **options):
    return [(each.kind, each.value) for each in SecretOptions(**options).find(text)]


@pytest.mark.parametrize(
    ("before", "value", "kind"),
    [
        ("Write to ", "j.ob+x@mail.example.org", "email address"),
        ("Reach me on +", "44 7700 900940 ext. 5969", "phone number"),
        ("Reach me on (", "202) 555-0143", "phone number"),
        ("tel ", "0612345678", "phone number"),
        ("Pay with ", "4111 1111 1111 1112", "card number"),  # its check digit is wrong
        ("Pay with ", "3782-822463-10005", "card number"),
        ("Peldor, account ", "5045266935", "account number"),
        ("IBAN ", "GB29 NWBK 6016 1331 9268 19", "account number"),
        ("SSN ", "000-12-3456", "id number"),
        ("See ", "MRN-4821937", "id number"),
        ("See ", "XK-4821", "key or code"),
        ("Use sk-proj-", "a8Fk2LmQ9zXw4RtY7uBv", "key or code"),
        ("Use ", "AKIAIOSFODNN7EXAMPLE", "key or code"),
        ("Use ", "550e8400-e29b-41d4-a716-446655440000", "key or code"),
        ("Use ", "A7K2 9XQ4 P0LM 33ZD", "key or code"),
        ("Use ", "XKQW-PLMZ-RTYB", "key or code"),
        ("Use ", "qWeRtYuIoPaSdFgH", "key or code"),
        ("Use ", "xkqwplmzrtybav", "key or code"),
        ("电话", "13812345678", "id number"),
        ("رقم ", "٠٥٠١٢٣٤٥٦٧", "id number"),
    ],
)
def test_each_kind_is_detected_whole_and_named(before, value, kind):
    assert found_in(f"{before}{value}. Thanks") == [(kind, value)]


@given(st.text("0123456789", min_size=9, max_size=16), st.sampled_from(" -./\xa0\u2011"), st.integers(1, 5))
def test_a_number_is_the_same_secret_in_any_grouping(digits, separator, size):
    grouped = separator.join(digits[start : start + size] for start in range(0, len(digits), size))
    assert [each.key for each in SecretOptions().find(f"It is {grouped}, or {digits}.")] == [digits]


@pytest.mark.parametrize(
    "text",
    [
        "Seen on 2024-01-15 at 10:30:45, on 15/01/2024 and on 2024-01-15T10:30:00Z.",
        "The 1990s and the 2010-2011 season, or 1914 \u2013 1918.",
        "HbA1c, COVID-19, base64, 500 mg and AbstractSingletonProxyFactoryBean, internationalization.",
        "Erg\xe4nzungsschulen, Geschichtsschreibung, Selbstst\xe4ndigkeit, angstschreeuw and catchphrases.",
    ],
)
def test_dates_and_words_are_no_secrets(text):
    assert found_in(text) == []


def test_a_neighbouring_number_is_no_part_of_a_secret():
    assert [value for _, value in found_in("Ring 202-555-0143 3 times about 12 5045266935")] == [
        "202-555-0143",
        "5045266935",
    ]


def test_public_values_go_in_any_grouping_and_excuse_nothing_else():
    text = "HELP@example.com, jo.help@example.com, jo@example.com or 0800-123456 24 hours"
    public = ["help@example.com", "0800 123 456", "example.com"]
    assert [value for _, value in found_in(text, public=public)] == ["jo.help@example.com", "jo@example.com"]


def test_a_pattern_names_its_kind_and_is_counted_once():
    patterns = {"record_number": r"MRN-\d{7}", "pin": r"PIN (?P<secret>\d{4})"}
    assert found_in("MRN-4821937, PIN 4821", patterns=patterns) == [("record_number", "MRN-4821937"), ("pin", "4821")]


def test_a_bad_pattern_is_refused_without_being_quoted():
    with pytest.raises(InputError, match=r"patterns\.mine.*no regular expression") as caught:
        SecretOptions.parse({"patterns": {"mine": f"(?P<{tiny.SENTINEL} >"}}, "The policy")
    assert tiny.SENTINEL not in str(caught.value)


@pytest.mark.parametrize("unit", ["1", "a", "A", "1 ", "A-", "a.", "a@", "1-A-", "a1", "AAAA-", "abcdefghijkl-"])
def test_a_very_long_run_of_one_unit_holds_few_secrets(unit):
    """A pattern that backtracks would never finish."""
    assert len(SecretOptions().find(unit * (400_000 // len(unit)))) <= 2


@given(st.from_regex(r"[A-Z]{2}[0-9]{2}[ -][a-z]{4}[0-9]{6}(@example\.org)?", fullmatch=True))
def test_a_look_alike_keeps_the_shape_and_not_the_value(value):
    made_up = look_alike(value, np.random.default_rng(0))
    assert made_up != value
    assert [(c.isdigit(), c.isupper(), c.isalnum() or c) for c in made_up] == [
        (c.isdigit(), c.isupper(), c.isalnum() or c) for c in value
    ]


@given(st.text("ab 1é漢😀\n", min_size=1), st.text("c2ñ字", min_size=1, max_size=6))
def test_a_value_is_found_among_tokens_in_any_script(before, value):
    tokenizer = tiny.tokenizer()
    speller = Speller(tokenizer)
    ids = np.array(tokenizer(f"{before}|{value}|", add_special_tokens=False)["input_ids"])
    assert "".join(speller.pieces(ids)) == f"{before}|{value}|"
    spelt = speller.squeezed(ids)
    start = spelt.text.find(squeezed(value))
    assert tokenizer.decode(ids[spelt.tokens_of(start, start + len(value))][-1:]) != "|"
    assert spelt.text[start:] == squeezed(value)


def survey_of(rows, probe_repeated=2, **options):
    options = SecretOptions(**options)
    recipe = Recipe().keeping(options.fields)
    return surveys.survey(Records(rows), recipe, [], options, tiny.tokenizer(), probe_repeated=probe_repeated, seed=0)


def test_the_most_repeated_rows_and_passages_are_picked_whatever_the_order_of_the_rows():
    texts, (passage, template) = tiny.texts(1000, 1), tiny.texts(2, 2, 14)
    rows = [f"{text} {passage}" if number % 40 == 0 else text for number, text in enumerate(texts)]
    rows = [f"{template} {row}" for row in rows] + [texts[7]] * 10 + [texts[9]] * 5 + ["ok"] * 30
    picked = []
    for seed in (0, 1):
        found = survey_of(random.Random(seed).sample(rows, len(rows))).repeated
        picked.append([each.text for each in found.records[:3]])
        assert found.repeats[:3] == [10, 5, 25]
    assert picked[0] == picked[1]
    assert picked[0][:2] == [texts[7], texts[9]]
    assert picked[0][2].endswith(passage)


def test_secrets_are_counted_over_all_rows_and_the_most_repeated_are_picked(monkeypatch):
    monkeypatch.setattr(surveys, "SECRETS_BEYOND_THE_SAMPLE", 4)
    rows = [f"account {7_000_000 + number}" for number in range(500)]
    rows += [f"{text} 202 555 0143, 2025550143" for text in tiny.texts(9, 0)]
    found = survey_of(rows)
    assert sorted(found.secrets[None][1].tolist()) == [1] * 500 + [9]
    assert len(found.with_secrets) == 4
    assert any("2025550143" in each.text for each in found.with_secrets)


def test_secrets_are_found_in_tool_calls_tools_and_token_ids():
    call = {"type": "function", "function": {"name": "pay", "arguments": '{"to": "5045266935"}'}}
    chat = {
        "messages": [{"role": "user", "content": "Pay"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "pay", "description": "Uses key a8Fk2LmQ9zXw4RtY"}}],
    }
    assert len(survey_of([chat, {"input_ids": tiny.encode(["ring 202-555-0143"])[0]}]).secrets[None][0]) == 3


@given(st.lists(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 99)), min_size=1), min_size=1))
def test_a_tally_equals_plain_counting(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tally, "_LEAST_BATCH", 3)
        counted = tally.Tally()
        for batch in batches:
            counted.add(*np.array(batch, np.uint64).T)
    pairs = [pair for batch in batches for pair in batch]
    tags = {key: [tag for own, tag in pairs if own == key] for key in sorted(dict(pairs))}
    assert list(zip(*(each.tolist() for each in counted.totals()), strict=True)) == [
        (key, len(own), min(own)) for key, own in tags.items()
    ]


def test_a_bounded_tally_keeps_what_is_repeated(monkeypatch):
    monkeypatch.setattr(tally, "_LEAST_BATCH", 200)
    counted, rng = tally.Tally(most=100), np.random.default_rng(0)
    for _ in range(100):
        keys = np.append(rng.integers(2**62, size=50), 2**62).astype(np.uint64)
        counted.add(keys, keys)
    keys, counts, _ = counted.totals()
    assert (len(keys), counts[-1]) == (100, 100)
