"""What an audit found on each row, and on each person. The report ranks the people, and the export lists the rows."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from pandora_audit.audit.results import Membership, Results
from pandora_audit.extraction.results import Extraction
from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.reports.schema import PersonRisk, riskiest

_ROWS_NAMED = 5


@dataclass
class RowFigures:
    """The figures of one examined row. What was not measured is None, or absent from `scores`."""

    person: str
    member: bool = True
    repeats: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    """Each attack's score under the likeliest reading."""
    outscored_by: float | None = None
    """The share of holdout records that score as high, under the attack and the reading with the highest TPR."""
    recited: bool | None = None
    secrets: list[int] = field(default_factory=list)
    """The recited secrets that it holds, by their places in `Secrets.leaks`."""


def row_figures(results: Results) -> dict[str, RowFigures]:
    """Returns the figures of the sample, of the repeated rows and of the rows with a recited secret, by row name."""
    rows: dict[str, RowFigures] = {}
    for records in results.readings.each:
        for side in (records.members, records.holdout):
            for name, person, repeats in zip(side.names, side.people, side.repeats, strict=True):
                rows.setdefault(name, RowFigures(person, side is records.members, repeats))
    attacks = {name: each for name, each in results.measured.items() if type(each) is Membership}
    for attack, result in attacks.items():
        for name, score in zip(_names(result), _scores(result), strict=True):
            rows[name].scores[attack] = score
    if readings := [each for result in attacks.values() for each in result.readings]:
        worst = max(readings, key=lambda each: (each.tpr().value, each.auc.value))
        as_high = 1 - np.searchsorted(np.sort(worst.holdout_scores), _scores(worst)) / len(worst.holdout_scores)
        for name, share in zip(_names(worst), as_high.tolist(), strict=True):
            rows[name].outscored_by = share
    for found in results.measured.values():
        for attempt in [*found.members, *found.holdout, *found.repeated] if isinstance(found, Extraction) else ():
            row = rows.setdefault(attempt.name, RowFigures(attempt.person))
            row.recited = bool(row.recited) or attempt.extracted
    secrets = results.measured.get("secrets")
    for index, leak in enumerate(secrets.leaks if isinstance(secrets, Secrets) else ()):
        for name, person in zip(leak.rows, leak.people, strict=True):
            row = rows.setdefault(name, RowFigures(person))
            row.person = person
            row.secrets.append(index)
    return rows


def people_at_risk(results: Results) -> list[PersonRisk]:
    """Returns the people in training who are most at risk."""
    rows_of: dict[str, dict[str, RowFigures]] = defaultdict(dict)
    for name, row in row_figures(results).items():
        if row.member:
            rows_of[row.person][name] = row
    return riskiest(_risk(person, rows) for person, rows in rows_of.items())


def _risk(person: str, rows: dict[str, RowFigures]) -> PersonRisk:
    shares = [row.outscored_by for row in rows.values() if row.outscored_by is not None]
    return PersonRisk(
        person=person,
        rows=sorted(rows, key=lambda name: (not rows[name].secrets, not rows[name].recited))[:_ROWS_NAMED],
        rows_examined=len(rows),
        secrets_recited=len({index for row in rows.values() for index in row.secrets}),
        rows_recited=sum(bool(row.recited) for row in rows.values()),
        outscored_by=min(shares, default=None),
    )


def _names(result: Membership) -> list[str]:
    return result.records.members.names + result.records.holdout.names


def _scores(result: Membership) -> list[float]:
    return [*result.member_scores.tolist(), *result.holdout_scores.tolist()]
