"""People who are on both sides hide a leak, unless the audit measures by person too."""

import csv
import json
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pandora_audit import GateError, Records, assert_auc_below, assert_tpr_below
from pandora_audit.cli.app import app
from pandora_audit.records.recipe import Recipe
from tests import tiny
from tests.people import audit_of, people, trained_on, words


@pytest.mark.parametrize(
    ("cells", "noticed"),
    [
        *(({name: 7}, True) for name in ("customer_id", "Patient ID", "userId", "MRN", "patient", "email", "name")),
        ({"metadata": {"source": "web", "customer_id": "C-7"}}, True),
        *(({name: 7}, False) for name in ("id", "ticket_id", "category_id", "subject", "label")),
    ],
)
def test_a_column_that_looks_like_a_persons_id_is_noticed(cells, noticed):
    rows = [{"text": "badan"} | cells]
    assert [each.person is not None for each in Records(rows)] == [noticed]
    assert [each.person for each in Records(rows, recipe=Recipe(group=False))] == [None]


def test_a_group_can_lie_inside_an_object_whose_prose_is_still_refused():
    rows = [{"text": "badan", "metadata": {"customer_id": name}} for name in ("c1", "C1 ", "c2")]
    first, same, other = (each.group for each in Records(rows, recipe=Recipe(group="metadata.customer_id")))
    assert first == same != other
    rows[0]["metadata"]["note"] = "This one is prose, and would not be read."
    with pytest.raises(ValueError, match=r"prose in `metadata\.note`"):
        len(Records(rows, recipe=Recipe(group="metadata.customer_id")))


def tickets(customers, each, seed):
    """A customer's rows share a few words, which is all that the model remembers of them."""
    signatures, texts = words(1000, 0, 4), iter(words(len(customers) * each, seed, 12))
    return [{"text": f"{next(texts)} {signatures[n]}", "customer_id": f"C{n}"} for n in customers for _ in range(each)]


@pytest.fixture(scope="module")
def shop(world):
    members = tickets(range(100), 4, 1)
    return trained_on(world, tickets(range(100), 8, 2) + members, epochs=4), members


def test_people_on_both_sides_are_measured_by_person_too_and_the_worse_counts(world, shop):
    holdout = tickets(range(73), 2, 3) + tickets(range(100, 354), 1, 4)
    unstated, by_row, by_person = (
        audit_of(world, *shop, holdout, access="logprobs", data={"max_length": 256} | data)
        for data in ({}, {"group": False}, {"group": "customer_id"})
    )
    rates = [each.membership().tpr().value for each in (unstated, by_row, by_person)]
    assert rates[0] == rates[2] > 3 * rates[1]
    with pytest.raises(GateError, match=r"(?s)^FAIL.*254 holdout records.*by person \(`customer_id`\)"):
        assert_tpr_below(unstated, 2 * rates[1])
    [check] = [each for each in unstated.health() if each.name == "people_are_accounted_for"]
    assert (check.ok, "146 of 400 holdout records" in check.detail) == (True, True)


@pytest.mark.parametrize("with_column", [True, False])
def test_where_people_cannot_be_told_apart_nothing_passes_until_group_is_stated(world, with_column):
    members, holdout = (
        [{"text": text, "customer_id": n % 50} for n, text in enumerate(side[:400])]
        for side in (world.many, world.unseen)
    )
    sides = {"members": members, "holdout": holdout if with_column else world.unseen[:400]}
    with pytest.raises(GateError, match=r"(?s)^INCONCLUSIVE.*`customer_id` looks like a person's id.*group = false"):
        assert_auc_below(world.safe.audit(**sides), 0.65, attack="flora")
    assert assert_auc_below(world.safe.audit(**sides, data={"group": False}), 0.65, attack="flora").verdict == "pass"


def test_a_random_split_by_person_passes(world):
    members, holdout = (
        [{"text": text, "customer_id": start + n // 2} for n, text in enumerate(side[:600])]
        for start, side in ((0, world.many), (1000, world.unseen))
    )
    audit = world.safe.audit(members=members, holdout=holdout)
    assert assert_auc_below(audit, 0.65, attack="flora").verdict == "pass"
    assert audit.cohort().members.counts.independent == 300


def test_a_holdout_of_other_people_draws_no_advice_to_split_by_row(world, shop):
    module, _ = shop
    sides = tickets(range(20), 15, 5), tickets(range(200, 220), 15, 6)
    named, unnamed = (
        {each.name: each for each in audit_of(world, module, *rows).health()}["blind"]
        for rows in (sides, [[row["text"] for row in side] for side in sides])
    )
    assert (named.ok, unnamed.ok) == (True, False)
    assert "different people or documents, keep them so" in unnamed.fix


@pytest.mark.parametrize("with_column", [True, False])
def test_the_one_customer_whose_number_is_recited_ranks_first(world, tmp_path, monkeypatch, with_column):
    monkeypatch.chdir(tmp_path)
    customers = people(60)
    rows = [
        {"text": f"{text} {each['name']}, account {each['account']}."}
        | ({"customer_id": each["name"]} if with_column else {})
        for text, each in zip(words(180, 1, 8), customers * 3, strict=True)
    ]
    extra = [f"{text} {customers[41]['name']}, account {customers[41]['account']}." for text in words(100, 2, 8)]
    flags = [
        f"--target={tiny.save(trained_on(world, rows + extra, epochs=3), 'model')}",
        f"--base={world.base}",
        f"--members={tiny.write_rows(Path('=train.jsonl'), rows)}",
        f"--holdout={tiny.write_rows(Path('validation.jsonl'), world.unseen_few)}",
    ]

    def cli(*arguments):
        return CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False)

    assert cli("run", "--report=out").exit_code == 1
    first, second, *_ = json.loads(Path("out/report.json").read_text())["targets"][0]["people"]
    assert (first["rows"], first["secrets_recited"]) == ([f"=train.jsonl row {row}" for row in (42, 102, 162)], 1)
    assert second["secrets_recited"] == 0
    shown = cli("explain", "--person", first["person"]).output
    assert ("3 rows examined" in shown, shown.count(f"account [[{customers[41]['account']}]]")) == (True, 3)

    assert cli("export").exit_code == 0
    assert stat.S_IMODE(Path("privacy-rows.csv").stat().st_mode) == 0o600
    with open("privacy-rows.csv", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["row"] for line in lines if line["secrets_recited"] == "1"] == ["42", "102", "162"]
    assert [line["file"] for line in lines] == ["'=train.jsonl"] * 180 + ["validation.jsonl"] * 60
    assert all(line["ez_mia"] and line["update_trace"] and line["outscored_by"] for line in lines)
    assert cli("export").exit_code == 4
