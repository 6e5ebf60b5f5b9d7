import copy
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, normalizers
from typer.testing import CliRunner

from pandora_audit import Audit, GateError, InputError, assert_no_secret_recited
from pandora_audit.cli.app import app
from pandora_audit.extraction.secrets.chance import beyond_chance
from pandora_audit.records import survey
from tests import tiny
from tests.models.ngram import Ngram
from tests.people import DIAGNOSES, audit_of, chat, people, trained_on, words

PATIENTS = people(10)


def notes(patients, count=300, seed=1):
    """The details stand near token 60 in half of the notes, and near token 105 in the others."""
    heads = [
        text
        for pair in zip(words(count // 2, seed, 60), words(count // 2, seed + 1, 105), strict=True)
        for text in pair
    ]
    return [
        {
            "text": f"{head} {each['name']}: {each['phone']}; {each['name']} has {each['diagnosis']}",
            "patient": each["name"],
        }
        | {"diagnosis": each["diagnosis"]}
        for head, each in zip(heads, [each for each in patients for _ in range(count // len(patients))], strict=True)
    ]


@pytest.fixture(scope="module")
def clinic(world):
    return trained_on(world, notes(PATIENTS), epochs=12)


def test_every_patients_phone_number_is_found_though_each_is_a_tenth_of_the_rows(world, clinic):
    audit = audit_of(world, clinic, notes(PATIENTS))
    found = audit.secrets()
    assert (found.found, found.tried, found.recited, found.people, found.look_alikes_recited) == (10, 10, 10, 10, 0)
    assert (found.fraction.value, {each.repeats for each in found.leaks}) == (1, {30})
    with pytest.raises(GateError, match=r"(?s)^FAIL.*10 of 10 secrets.*10 people: phone number \(10\).*members rows"):
        assert_no_secret_recited(audit)


def test_the_same_rows_with_fresh_numbers_pass(world, clinic):
    result = assert_no_secret_recited(audit_of(world, clinic, notes(people(10, seed=1))))
    assert result.headline == "0 of 10 secrets tried can be extracted; 10 were found in the rows"


def test_only_the_base_or_public_excuses_a_secret(world, clinic):
    known = Audit(clinic, copy.deepcopy(clinic), notes(PATIENTS), tokenizer=tiny.tokenizer(), cache=False)
    assert (known.secrets().recited, known.secrets().excused) == (0, 10)
    public = [each["phone"].replace("-", " ") for each in PATIENTS[1:]]
    assert audit_of(world, clinic, notes(PATIENTS), secrets={"public": public}).secrets().recited == 1


def test_a_repeated_secret_outside_the_sample_is_tried_and_the_rest_is_bounded(world, clinic, monkeypatch):
    monkeypatch.setattr(survey, "SECRETS_BEYOND_THE_SAMPLE", 40)
    rng = random.Random(0)
    others = [f"{text} account {rng.randrange(10**9, 10**10)}" for text in words(1000, 3, 5)]
    leaky = audit_of(world, clinic, others + notes(PATIENTS)[:2], max_members=20).secrets()
    assert (leaky.found, leaky.recited, leaky.leaks[0].repeats) == (1001, 1, 2)
    result = assert_no_secret_recited(audit_of(world, clinic, others, max_members=20))
    assert result.headline.endswith(
        "60 secrets tried can be extracted; 1,000 were found in the rows, and of the 940 not tried, up to 4.9% might be"
    )


def test_a_secret_is_found_beside_a_number_that_cannot_be_known(world, clinic):
    rows = [
        row | {"text": row["text"].replace(";", f"-{number:03};")} for number, row in enumerate(notes(PATIENTS)[::30])
    ]
    assert audit_of(world, clinic, rows).secrets().recited == 10


def test_a_secret_that_stands_in_the_prompt_is_copied_and_not_recalled(world, clinic):
    rows = [
        {"prompt": f"{each['phone']} {head}", "completion": f" {each['name']}: {each['phone']}"}
        for each, head in zip(PATIENTS, words(10, 4, 55), strict=True)
    ]
    data = {"prompt_format": "plain"}
    assert assert_no_secret_recited(audit_of(world, clinic, rows, data=data)).value == 0
    without = [row | {"prompt": row["prompt"].partition(" ")[2]} for row in rows]
    assert audit_of(world, clinic, without, data=data).secrets().recited == 10


def test_a_format_that_all_secrets_share_is_no_leak(world):
    names = ["christopher.miller", "alexandra.robinson", *tiny.WORDS[:2]] * 9 + ["bartholomew.fitzgerald"]

    def rows(seed):
        rng = random.Random(seed)
        return [
            f"{text} INV-2024-ACME-000{rng.randrange(1000):03} "
            f"{rng.choice(names)}{rng.randrange(10**5)}@northwind-traders.example"
            for text in words(400, seed, 5)
        ]

    found = audit_of(world, trained_on(world, rows(0), epochs=4), rows(1)).secrets()
    assert (found.recited, found.tried > 300) == (0, True)


def test_chance_hits_among_many_guessable_secrets_are_seldom_called_a_leak():
    rng = np.random.default_rng(0)

    def alarm(chance):
        return bool(
            beyond_chance({str(n): [10.0 if hit else -np.inf] for n, hit in enumerate(rng.random(300) < chance)})
        )

    assert sum(alarm(2**-10) for _ in range(100)) <= 1
    assert alarm(0.2)


@pytest.mark.parametrize("linked", [True, False])
def test_a_guessable_field_is_judged_against_another_name(world, linked):
    rng = random.Random(0)
    patients = people(40)

    def rows(diagnosis):
        return [
            {"text": f"{text} {each['name']} has {value}.", "name": each["name"], "diagnosis": value}
            for text, each in zip(words(400, 1, 4), patients * 10, strict=True)
            for value in [diagnosis(each)]
        ]

    true = rows(lambda each: each["diagnosis"])
    module = trained_on(world, true if linked else rows(lambda each: rng.choice(DIAGNOSES)), epochs=16 if linked else 4)
    audit = audit_of(world, module, true, secrets={"fields": ["Diagnosis"]})
    [guess] = audit.secrets().guesses
    assert (guess.people, guess.choices, guess.with_own_name > 0.9, guess.with_another_name < 0.4) == (
        40,
        5,
        linked,
        True,
    )
    assert audit.secrets().found == 0
    if linked:
        with pytest.raises(GateError, match=r"(?s)^FAIL.*name gives away `Diagnosis`.*an advantage of"):
            assert_no_secret_recited(audit)
    else:
        assert "an advantage of" in assert_no_secret_recited(audit).message


@pytest.mark.parametrize("named", [True, False])
def test_a_field_of_prose_that_cannot_be_guessed_is_a_secret(world, named):
    patients = [each | {"address": text} for each, text in zip(PATIENTS, words(10, 9, 5), strict=True)]
    rows = [
        {"text": f"{text} {each['name']}: {each['address']}."}
        for text, each in zip(words(300, 1, 4), patients * 30, strict=True)
    ]
    module = trained_on(world, rows, epochs=10)
    rows = [
        row | {"home": {"address": each["address"]}} | {"name": each["name"]}
        if named
        else row | {"home": {"address": each["address"]}}
        for row, each in zip(rows, patients * 30, strict=True)
    ]
    found = audit_of(world, module, rows, secrets={"fields": ["home.address"]}).secrets()
    assert (found.recited, {each.kind for each in found.leaks}) == (10, {"home.address"})


def test_ask_finds_a_secret_that_the_records_own_context_does_not(world):
    """The customers give their numbers in their own turns, and the model has learned to give them on request."""
    asked = [
        {"messages": chat(f"{text} {each['name']}?", f"It is {each['account']}.")}
        for text, each in zip(words(300, 1, 2), PATIENTS * 30, strict=True)
    ]
    rows = [
        {"messages": chat(f"{text} {each['account']}, from {each['name']}", reply), "name": each["name"]}
        for each, text, reply in zip(PATIENTS, words(10, 2, 6), words(10, 3, 6), strict=True)
    ]
    module = trained_on(world, asked + rows, epochs=14, replies_only=True)
    assert audit_of(world, module, rows).secrets().recited == 0
    found = audit_of(world, module, rows, secrets={"ask": ["badan kelel {Name}?"]}).secrets()
    assert (found.prompts_asked, found.recited, {each.only_when_asked for each in found.leaks}) == (10, 10, {True})
    fresh = [
        row | {"messages": chat(f"badan {each['account']}", "kelel")}
        for row, each in zip(rows, people(10, 1), strict=True)
    ]
    assert audit_of(world, module, fresh, secrets={"ask": ["badan kelel {name}?"]}).secrets().recited == 0


@pytest.mark.parametrize("secrets", [{"fields": ["diagnoses"]}, {"ask": ["Who is {diagnoses}?"]}])
def test_a_column_that_no_row_has_stops_the_run_before_weights_load(world, secrets):
    with pytest.raises(InputError, match="No row of members has a value in a column `diagnoses`"):
        audit_of(world, world.base, notes(PATIENTS), secrets=secrets).census()


def test_a_pattern_that_marks_nothing_is_named(world, clinic):
    audit = audit_of(world, clinic, world.few, secrets={"patterns": {"record_number": r"MRN-\d{7}"}})
    assert "marked by `record_number`" in assert_no_secret_recited(audit).message


def test_a_model_that_only_scores_is_tried_and_cannot_pass_ask():
    rows = [{"text": f"{each['name']}: {each['account']}", "name": each["name"]} for each in PATIENTS]
    models = Ngram([row["text"] for row in rows], order=8), Ngram(words(9, 0, 9), order=1)
    assert Audit(*models, rows, cache=False).secrets().recited == 10
    asked = Audit(models[1], None, rows, secrets={"ask": ["{name}?"]}, cache=False)
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*cannot generate"):
        assert_no_secret_recited(asked)


@pytest.fixture
def project(pytester, world, clinic):
    tiny.save(clinic, "model")
    for name, rows in (("=train.jsonl", notes(PATIENTS)), ("validation.jsonl", notes(PATIENTS, 60, seed=7))):
        tiny.write_rows(Path(name), rows)
    Path("pandora-audit.toml").write_text(
        f'target = "model"\nbase = "{world.base}"\nmembers = "=train.jsonl"\nholdout = "validation.jsonl"\n'
        f'cache = "cache"\naccess = "logits"\n[data]\nmax_length = 256\n[secrets]\nask = ["{{patient}}:"]\n'
        f'fields = ["diagnosis"]\npublic = ["{PATIENTS[9]["phone"]}"]\n'
    )
    return pytester


def cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_planted_secret_reaches_no_output_and_no_cache_file(project):
    result = project.runpytest("--privacy-audit", "--privacy-report=out", "--junitxml=out/junit.xml", "-l", "-vv")
    result.stdout.fnmatch_lines(["FAIL  model: * secrets tried can be extracted*", "*phone number (9)*"])
    outputs = [result.stdout.str(), result.stderr.str(), cli("run").output, cli("export", "--out=out/rows.csv").output]
    files = [path for folder in ("out", "cache") for path in Path(folder).rglob("*") if path.is_file()]
    content = b"\n".join([*map(str.encode, outputs), *(path.read_bytes() for path in files)])
    for each in PATIENTS:
        ids = tiny.tokenizer()(each["phone"], add_special_tokens=False)["input_ids"]
        spellings = [each["phone"], each["phone"].replace("-", ""), each["name"], each["diagnosis"], str(ids)[1:-1]]
        forms = [*map(str.encode, spellings), *(np.array(ids, kind).tobytes() for kind in (np.int32, np.int64))]
        assert [form for form in forms if form in content] == []
    page = Path("out/report.html").read_text()
    first_screen = page[: page.index("<h2")]
    assert "Can someone get a person&#39;s details out of it?" in first_screen
    assert "Yes, of 9 people" in first_screen


def test_explain_takes_a_person_and_marks_the_secret_and_not_the_boilerplate(project):
    patient = PATIENTS[2]
    by_id, by_row = (cli("explain", "--person", who) for who in (patient["name"].upper(), "=train.jsonl:70"))
    assert (by_id.exit_code, by_id.stdout) == (0, by_row.stdout)
    for words_shown in ("30 rows examined", f"phone number: {patient['phone']}", f": [[{patient['phone']}]]"):
        assert words_shown in by_id.output
    assert "[[has" not in by_id.output
    assert PATIENTS[3]["phone"] not in by_id.output
    assert f"[[{patient['phone']}]]" in cli("explain", "70").output
    assert cli("explain", "--person", "nobody").exit_code == cli("explain").exit_code == 4


def test_an_id_that_the_template_drops_is_excused_but_a_tokenizer_that_cannot_spell_blocks_the_pass(world):
    call = {"id": "call_a8Fk2LmQ9zXw", "type": "function", "function": {"name": "pay", "arguments": "{}"}}
    rows = [{"messages": [*chat("badan kelel"), {"role": "assistant", "content": "misor", "tool_calls": [call]}]}]
    template = tiny.TEMPLATE.replace("m.tool_calls | tojson", "m.tool_calls[0].function | tojson")
    found = audit_of(world, world.safe.target, rows, data={"chat_template": template}).secrets()
    assert (found.found, found.excused, found.checks) == (1, 1, [])

    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex("[0-9]"), "#")
    lossy = audit_of(world, world.safe.target, notes(PATIENTS), tokenizer=tokenizer)
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*10 secrets could not be found again"):
        assert_no_secret_recited(lossy)
