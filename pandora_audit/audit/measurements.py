"""Runs attacks on a reading of the records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import encode, groups_of, labels_of
from pandora_audit.audit.readings import Reading
from pandora_audit.audit.results import Scores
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
from pandora_audit.records.sample import Drawn
from pandora_audit.records.shapes import Shaper


def scores(
    reading: Reading, attack: Attack, options: dict[str, Any], reference: Scoring | None, known: int | None
) -> Scores:
    if reading.labels.all():
        raise NotMeasurableError(
            "No holdout record is left: each one also occurs in training (overlap), or has nothing to score."
        )
    evidence = reading.evidence.against(reference) if reference else reading.evidence
    return Scores(values=attack.scores(evidence, reading.labels, reading.groups, options, known=known).tolist())


def extraction(inputs: Inputs, reading: Reading, repeated: Drawn, options: ExtractionOptions) -> Extraction:
    """Tries the audited records, and the most repeated training rows beside them."""
    records = reading.records + encode(repeated, reading.encoder)
    evidence = inputs.models.evidence([each.tokens for each in records], reading.evidence.view)
    windows = find_windows(evidence.tokens, evidence.view, options.prefix_tokens, options.suffix_tokens)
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
    found = find_windows(evidence.tokens, evidence.view, options.prefix_tokens, options.suffix_tokens)
    windows = list({window.record: window for window in reversed(found)}.values())[::-1]
    members = [window for window in windows if labels[window.record]]
    chosen = np.sort(np.random.default_rng(inputs.options.seed).permutation(len(members))[:records])
    ranker = Ranker(inputs.models, labels, reading.groups, windows, inputs.attack_options)
    study = run_study(
        evidence, [members[index] for index in chosen], ranker, generations=options.generations, rankers=rankers
    )
    grid = probability_grid(evidence, int(labels.sum()), (options.prefix_tokens, options.suffix_tokens))
    return study.model_copy(update={"grid": grid})


def exposure(inputs: Inputs, reading: Reading, file: CanaryFile, references: int) -> Exposure:
    shaper = Shaper(inputs.recipe.model_copy(update={"group": None}))
    return measure_exposure(
        inputs.models, file, lambda row: reading.encoder.encode(shaper.record("A canary", 1, row)), references
    )
