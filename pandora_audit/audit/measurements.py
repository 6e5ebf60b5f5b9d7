"""Runs attacks on a reading of the records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack, Scores
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import encode, groups_of, labels_of
from pandora_audit.audit.readings import Reading
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.exposure import measure_exposure
from pandora_audit.canaries.results import Exposure
from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.attempts import attempt_extraction
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.ranking import Ranker
from pandora_audit.extraction.results import Extraction, ExtractionStudy
from pandora_audit.extraction.study import probability_grid, run_study
from pandora_audit.extraction.windows import find_windows
from pandora_audit.models.interface import Scoring
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.sample import Drawn
from pandora_audit.records.shapes import Shaper
from pandora_audit.stats.estimate import Estimate


def scores(
    reading: Reading, attack: Attack, options: dict[str, Any], reference: Scoring | None, known: int | None
) -> Scores:
    if reading.labels.all():
        raise NotMeasurableError(
            "No holdout record is left: each one also occurs in training (overlap), or has nothing to score."
        )
    evidence = reading.evidence.against(reference) if reference else reading.evidence
    return attack.scores(evidence, reading.labels, reading.groups, options, known=known)


def extraction(inputs: Inputs, readings: Sequence[Reading], repeated: Drawn, options: ExtractionOptions) -> Extraction:
    """Returns the extraction under the worst reading, with the other readings' fractions and repeated rows."""
    found = [_extraction(inputs, reading, repeated, options) for reading in readings]
    worst = max(found, key=lambda each: each.fraction.value if each.members else -1)
    # A mask under which nothing can be tried leaves the question open. A cut-off that leaves nothing does not.
    others = [
        each.fraction if each.members else Estimate(0.0, 0.0, 1.0)
        for each, reading in zip(found, readings, strict=True)
        if each is not worst and (each.members or not _is_cut(reading))
    ]
    attempts = sorted((attempt for each in found for attempt in each.repeated), key=lambda each: each.extracted)
    by_row = {attempt.name: attempt for attempt in attempts}
    return worst.model_copy(update={"other_readings": others, "repeated": list(by_row.values())})


def _is_cut(reading: Reading) -> bool:
    cut = reading.evidence.selection.max_length
    return cut is not None and any(len(each.sequence) > cut for each in reading.evidence.tokens)


def _extraction(inputs: Inputs, reading: Reading, repeated: Drawn, options: ExtractionOptions) -> Extraction:
    """Tries the audited records, and the most repeated training rows beside them."""
    records = reading.records + encode(repeated, reading.encoder)
    evidence = inputs.models.evidence([each.tokens for each in records], reading.evidence.selection)
    windows = find_windows(evidence.tokens, evidence.selection, options.prefix_tokens, options.suffix_tokens)
    ranker = Ranker(inputs.models, labels_of(records), groups_of(records), windows, inputs.attack_options)
    names, repeats = [each.record.name for each in records], [each.repeats for each in records]
    attempts = attempt_extraction(evidence, ranker, options, names, repeats).items()
    members, audited = int(reading.labels.sum()), len(reading.records)
    tried = [attempt for index, attempt in attempts if index < members]
    return Extraction(
        **options.model_dump(),
        members=tried,
        holdout=[attempt for index, attempt in attempts if members <= index < audited],
        repeated=[attempt for index, attempt in attempts if index >= audited],
        too_short=members - len(tried),
    )


def extraction_study(
    inputs: Inputs, reading: Reading, options: ExtractionOptions, rankers: Sequence[str], records: int
) -> ExtractionStudy:
    evidence, labels = reading.evidence, reading.labels
    found = find_windows(evidence.tokens, evidence.selection, options.prefix_tokens, options.suffix_tokens)
    windows = list({window.record: window for window in reversed(found)}.values())[::-1]
    members = [window for window in windows if labels[window.record]]
    chosen = np.sort(np.random.default_rng(inputs.options.seed).permutation(len(members))[:records])
    ranker = Ranker(inputs.models, labels, reading.groups, windows, inputs.attack_options)
    study = run_study(
        evidence, [members[index] for index in chosen], ranker, generations=options.generations, rankers=rankers
    )
    grid = probability_grid(evidence, int(labels.sum()), (options.prefix_tokens, options.suffix_tokens))
    return study.model_copy(update={"grid": grid})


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
