"""Measures by person as well as by row, when a column looks like a person's id and `group` is not stated.

A holdout row of someone who is in training looks like a member, and so hides the leak of their other rows.
"""

from dataclasses import replace

from pandora_audit.audit.readings import Reading
from pandora_audit.records.record import Record
from pandora_audit.records.sample import Sample
from pandora_audit.stats.folds import FEWEST_GROUPS
from pandora_audit.support.stored import Check


def with_people(readings: list[Reading], sample: Sample) -> list[Reading]:
    """Returns the readings by person if people have several rows, and by row too if some are on both sides."""
    if not _people_recur(sample) or _why_not_by_person(sample):
        return readings
    apart = [replace(each.subset(_apart(each, sample)), by_person=True) for each in readings]
    return readings + [each for each in apart if not each.labels.all()] if _shared(sample) else apart


def people_check(sample: Sample) -> Check | None:
    column, holdout = sample.members.person_column, sample.holdout.records
    if not holdout or not _people_recur(sample):
        return None
    reason = _why_not_by_person(sample)
    shared = f"{len(_shared(sample)):,} of {len(holdout):,} holdout records belong to people who are also in training"
    return Check(
        name="people_are_accounted_for",
        ok=not reason,
        detail=f"`{column}` looks like a person's id"
        + (f", and {shared}. " if sample.holdout.person_column else ". ")
        + (reason or "Membership is measured by person" + " as well as by row" * bool(_shared(sample)))
        + ".",
        fix=f'Split by person with `pandora-audit split --group {column}`, train again, and set `group = "{column}"` '
        "under [data]. If the rows are not about people, set `group = false`.",
    )


def _shared(sample: Sample) -> list[Record]:
    return [each for each in sample.holdout.records if each.person in sample.people_in_training]


def _people_recur(sample: Sample) -> bool:
    """A column with one value for all rows names no people, and one with a value for each row changes nothing."""
    people = [each.person for each in sample.members.records + sample.holdout.records if each.person is not None]
    several_rows = len(set(people)) < len(people) or bool(_shared(sample))
    return bool(sample.members.person_column) and len(set(people)) > 1 and several_rows


def _why_not_by_person(sample: Sample) -> str | None:
    if sample.holdout.records and not sample.holdout.person_column:
        return "The holdout has no such column, so we cannot tell whether it holds the same people"
    for side, records in (("holdout", sample.holdout.records), ("training", sample.members.records)):
        apart = (each for each in records if side == "training" or each.person not in sample.people_in_training)
        count = len({each.name if each.person is None else each.person for each in apart})
        if records and count < FEWEST_GROUPS:
            return f"Measuring by person takes {FEWEST_GROUPS} different people a side, and the {side} side has {count}"
    return None


def _apart(reading: Reading, sample: Sample) -> list[int]:
    records = enumerate(reading.records)
    return [index for index, each in records if each.member or each.record.person not in sample.people_in_training]
