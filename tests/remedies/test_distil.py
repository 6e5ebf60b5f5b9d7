import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from benchmarks import plain
from pandora_audit import Records
from pandora_audit.attacks.mimic import lessons_of
from pandora_audit.models.local import student
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.secrets import SecretOptions
from pandora_audit.remedies import distil
from pandora_audit.remedies.screening import touches
from tests import tiny
from tests.people import words


@pytest.fixture(scope="module")
def tuned(world):
    """An adapter that has learned which words are common, and gives its members away."""
    torch.manual_seed(0)
    module = get_peft_model(world.fresh(), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tiny.train(module, tiny.encode(world.many[:400]), epochs=3, rate=1e-3)
    return world.subject("tuned", module, world.many[:400], world.unseen[:400], with_tokenizer=False)


def loss(module, texts):
    return -np.mean([logp.mean() for logp, _ in plain.token_log_probs(module, tiny.encode(texts))])


@pytest.mark.parametrize("generated", [False, True])
def test_the_student_keeps_the_gain_and_loses_the_trace(cli, world, tuned, generated):
    text = [] if generated else [f"--text={tiny.write_rows(Path('other.jsonl'), tiny.texts(800, 11) + world.many[:9])}"]
    result = cli("distil", *tuned.flags("--"), "--out=student", "--rows=809", *text)
    assert (result.exit_code, generated or "Left out 9 " in result.output) == (0, True), result.output
    base, target, learned = (
        loss(plain.load(world.base, each), world.unseen[:300]) for each in (None, tuned.target, "student")
    )
    assert (base - learned) / (base - target) > 0.85
    assert f"student {learned:.3f}" in result.output
    before, after = (
        tuned.audit(target=each).membership("update_trace").auc.value for each in (tuned.target, "student")
    )
    assert after < 0.65 < 0.85 < before
    assert not any(tiny.SENTINEL in path.read_text("latin-1") for path in Path("student").glob("pandora*"))


def test_more_text_does_not_bring_the_trace_back(tuned, tmp_path, monkeypatch):
    def trace(name):
        found = distil.distil(tuned.audit(), Records(tiny.texts(2000, 11)), tmp_path / name, rows=2000, epochs=1)
        return found.gain_kept, tuned.audit(target=tmp_path / name).membership("update_trace").auc.value

    gain, auc = trace("student")
    monkeypatch.setattr(distil, "_TEXT_WEIGHT", 0)
    assert gain > 0.95
    assert auc < 0.57 < trace("imitator")[1]


@pytest.fixture
def fits(monkeypatch):
    """Every `Fit` with which a student is saved."""
    found, fitted = [], student.fitted
    monkeypatch.setattr(student, "fitted", lambda *given: found.append(given[2]) or fitted(*given))
    return found


@pytest.mark.parametrize(
    ("texts", "left_out", "weight"),
    [
        (tiny.texts(40, 13), [], 2 * 40 / 400),
        (tiny.texts(40, 13), ["holdout"], 2 * 40 / 400),
        (tiny.texts(40, 13), ["members", "holdout"], 2 * 40 / 500),
        ([text.upper() for text in words(40, 13, 30)], [], 0),
        ([" ".join(np.random.default_rng(seed).choice(tiny.WORDS[-40:], 30)) for seed in range(40)], [], 0),
        (None, [], 0),
    ],
    ids=["of the kind", "no holdout", "no members", "other letters", "other words", "generated"],
)
def test_the_student_learns_the_words_only_of_given_text_of_the_kind(cli, tuned, fits, texts, left_out, weight):
    text = [f"--text={tiny.write_rows(Path('other.jsonl'), texts)}"] if texts else []
    result = cli("distil", *tuned.flags("--", **dict.fromkeys(left_out)), *text, "--rows=40", "--out=student")
    assert [fit.text_weight for fit in fits] == [pytest.approx(weight)], result.output
    assert ("gives it away" in result.output) == bool(weight)
    assert ("only imitated" in result.output) == bool(texts and not weight)


def test_the_order_of_steps_can_be_repeated_only_with_the_target(world, tuned, fits, tmp_path):
    for number, target in enumerate([tuned.target, tuned.target, world.safe.target]):
        audit = tuned.audit(target=target, holdout=None)
        distil.distil(audit, Records(tiny.texts(20, 13)), tmp_path / str(number), rows=20, epochs=1)
    first, again, other = (fit.seed for fit in fits)
    assert first == again != other
    assert first.bit_length() > 96


def test_a_full_fine_tune_is_distilled_and_its_text_can_be_no_holdout(cli, world):
    other = tiny.write_rows(Path("other.jsonl"), world.unseen[:100])
    result = cli("distil", f"--target={world.safe.target}", f"--base={world.base}", f"--text={other}", "--out=student")
    assert (result.exit_code, "No members were given" in result.output) == (0, True), result.output
    audit = world.safe.audit(
        target="student", base=None, max_members=50, holdout=[each.upper() for each in world.unseen[:150]]
    )
    assert audit.census().holdout.overlapping == 100
    assert "holdout_is_unseen" in [check.name for check in audit.health() if not check.ok]


@pytest.mark.parametrize("prompts_were_trained", [False, True])
def test_prompts_are_taught_only_if_the_target_learned_them(cli, world, monkeypatch, prompts_were_trained):
    rows = [{"prompt": text, "completion": " yes yes"} for text in tiny.texts(60, 12)]
    sequences = tiny.encode([row["prompt"] + row["completion"] for row in rows[:30]])
    starts = None if prompts_were_trained else [len(ids) for ids in tiny.encode([row["prompt"] for row in rows[:30]])]
    module = tiny.train(tiny.model(), sequences, epochs=5, rate=3e-3, loss_from=starts)
    models = [f"--target={tiny.save(module, 'tuned')}", f"--base={tiny.save(tiny.model(), 'base')}"]
    taught = []
    monkeypatch.setattr(distil, "lessons_of", lambda evidence: taught.extend(lessons_of(evidence)) or taught)
    Path("pandora-audit.toml").write_text('[data]\nprompt_format = "plain"')
    result = cli("distil", *models, f"--text={tiny.write_rows(Path('other.jsonl'), rows[30:])}", "--out=student")
    assert result.exit_code == 0, result.output
    assert {bool(lesson.span[1][0] == 1) for lesson in taught} == {prompts_were_trained}


def test_text_with_a_row_a_passage_or_a_secret_of_training_is_screened_out():
    [template], rows, own = words(1, 1, 20), words(40, 2, 30), words(4, 3, 30)
    private = Records([f"{template} {row} account 73820108{number:02}" for number, row in enumerate(rows)])
    texts = [f"{template} {own[0]} account 5893143322", f"{own[1]} {rows[3][:90]}", f"{own[2]} 7382 0108 07", rows[5]]
    assert touches(list(Records(texts)), private, Recipe(), SecretOptions(), None).tolist() == [False, True, True, True]


def steps_of(cli, subject, **changes):
    result = cli("run", *subject.flags("--", **changes), "--report=out")
    assert result.exit_code == 1, result.output
    return json.loads(Path("out/report.json").read_text())["next_steps"]


def test_the_advice_can_be_pasted_and_is_not_given_twice(cli, tuned, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "my rows.jsonl", [json.loads(line) for line in Path(tuned.members).read_text().splitlines()] * 2
    )
    steps = steps_of(
        cli, tuned, members=rows, target=tiny.save(plain.load(tuned.base, tuned.target), tmp_path / "lora")
    )
    commands = [shlex.split(line)[1:] for step in steps for line in step.split("\n")[1:]]
    assert [command[0] for command in commands] == ["clean", "distil", "explain"]
    assert not any("epochs" in step for step in steps)
    for command in commands:
        assert cli(*command, *["--rows=100"] * (command[0] == "distil")).exit_code == 0
    Path("pandora-audit.toml").write_text('[[gates]]\nattack = "loss"\nmetric = "auc"\nbelow = 0.3')
    again = " ".join(steps_of(cli, tuned, members="clean-my rows.jsonl", target="lora-student"))
    assert ("DP-SGD" in again, re.search("pandora-audit (clean|distil)", again)) == (True, None)
    assert "Distil its teacher on public text" in again
    assert "the text on which it was distilled" in Path("out/report.md").read_text()
