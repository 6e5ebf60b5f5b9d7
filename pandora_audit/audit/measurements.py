"""Runs a membership attack, or measures the canaries, on the readings of the records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack, Scores
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.readings import Reading
from pandora_audit.audit.results import AuditedRecords, Membership
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.exposure import measure_exposure
from pandora_audit.canaries.results import Exposure
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.interface import Scoring
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.shapes import Shaper
from pandora_audit.stats.roc import Roc
from pandora_audit.support.settings import ACCESS_LEVELS


def scores(
    reading: Reading,
    attack: Attack,
    options: dict[str, Any],
    reference: Scoring | None,
    known: int | None,
    stacked: Sequence[Membership],
    brief: bool,
) -> Scores:
    if reading.labels.all():
        raise NotMeasurableError(
            "No holdout record is left: each one also occurs in training (overlap), or has nothing to score."
        )
    evidence = reading.evidence.against(reference) if reference else reading.evidence
    columns = [np.concatenate([each.member_scores, each.holdout_scores]) for each in stacked]
    return attack.scores(evidence, reading.labels, reading.groups, options, known=known, stacked=columns, brief=brief)


def membership(
    attack: Attack, scores: Scores, records: AuditedRecords, stacked: Sequence[Membership], seed: int
) -> Membership:
    """Returns an attack's result under one reading. A stack needs as much access as the attacks in it."""

    def curve(values: list[float]) -> Roc:
        members, holdout = np.split(np.array(values), [len(records.members.names)])
        groups = np.array(records.members.groups), np.array(records.holdout.groups)
        return Roc(members, holdout, *groups, seed, attack.learns)

    access = max([attack.access, *(each.access for each in stacked)], key=ACCESS_LEVELS.index)
    without_members = curve(scores.without_members) if scores.without_members else None
    return Membership(attack.name, access, curve(scores.values), records, scores.weights_read, without_members)


def exposure(inputs: Inputs, readings: Sequence[Reading], file: CanaryFile, references: int) -> Exposure:
    """Returns the exposure under the worst format. A proof of planting under any of them will do."""
    shaper = Shaper(inputs.recipe.model_copy(update={"group": None}))

    def under(encoder: Encoder) -> Exposure:
        return measure_exposure(
            inputs.models, file, lambda row: encoder.encode(shaper.record("A canary", 1, row)), references
        )

    found = [under(encoder) for encoder in dict.fromkeys(reading.encoder for reading in readings)]
    planting = max((each.planting for each in found), key=lambda check: check.ok)
    return max(found, key=lambda each: each.bits.value).model_copy(update={"planting": planting})
