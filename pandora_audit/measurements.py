"""Runs attacks on an examination. Reached only when the cache does not have the answer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pandora_audit.attacks.registry import Attack
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.exposure import measure_exposure
from pandora_audit.errors import NotMeasurableError
from pandora_audit.evidence import Evidence
from pandora_audit.examination import Entry, Examination, group_numbers
from pandora_audit.extraction.gate import Outcome, try_windows
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.ranking import Contest
from pandora_audit.extraction.study import probability_grid, run_study
from pandora_audit.extraction.windows import Window, find_windows
from pandora_audit.models.model import Model
from pandora_audit.records.shapes import Shaper
from pandora_audit.records.tokens import View
from pandora_audit.results import Attempt, Exposure, Extraction, ExtractionStudy, Scores
from pandora_audit.stats.estimate import Bools, Ints


def scores(
    examination: Examination, attack: Attack, options: dict[str, Any], reference: Model | None, known: int | None
) -> Scores:
    if examination.labels.all():
        raise NotMeasurableError(
            "No holdout record is left: each one also occurs in training (overlap), or has nothing to score."
        )
    evidence = examination.evidence
    if reference is not None:
        evidence = evidence.keep((reference, "reference"), partial(replace, evidence, base=reference))
    found = attack.scores(evidence, examination.labels, examination.groups, options, known=known)
    return Scores(values=found.tolist())


def outcomes(examination: Examination, options: ExtractionOptions) -> tuple[list[Entry], dict[int, Outcome]]:
    """The audited records followed by the most repeated ones, and by place what extraction made of each."""
    assert options.ranker
    ranker = options.ranker
    entries = examination.entries + examination.entries_of(examination.sample.repeated, examination.encoder)
    evidence = examination.evidence.about([entry.tokens for entry in entries])
    windows = find_windows(evidence.tokens, evidence.view, options.prefix_tokens, options.suffix_tokens)
    labels = np.array([entry.member for entry in entries])
    contest = partial(_contest, examination, evidence, labels, group_numbers(entries), windows)
    return entries, try_windows(evidence, windows, options.generations, lambda *lined: contest(*lined).scores(ranker))


def extraction(examination: Examination, options: ExtractionOptions) -> Extraction:
    entries, found = outcomes(examination, options)
    groups = group_numbers(entries)
    sides: dict[str, list[Attempt]] = {"members": [], "holdout": [], "repeated": []}
    for place, outcome in found.items():
        entry = entries[place]
        side = "repeated" if place >= len(examination.entries) else "members" if entry.member else "holdout"
        sides[side].append(
            Attempt(
                name=entry.record.name,
                group=int(groups[place]),
                repeats=entry.repeats,
                prefix_tokens=outcome.window.start,
                suffix_tokens=len(outcome.window.suffix),
                probability=outcome.probability,
                greedy=outcome.greedy,
                ranked=outcome.ranked,
                boilerplate=outcome.boilerplate,
                in_context=outcome.window.in_context,
            )
        )
    too_short = int(examination.labels.sum()) - len(sides["members"])
    return Extraction.model_validate({**options.model_dump(), **sides, "too_short": too_short})


def extraction_study(
    examination: Examination, options: ExtractionOptions, rankers: Sequence[str], records: int
) -> ExtractionStudy:
    evidence, labels, groups = examination.evidence, examination.labels, examination.groups
    found = find_windows(evidence.tokens, evidence.view, options.prefix_tokens, options.suffix_tokens)
    windows = list({window.record: window for window in reversed(found)}.values())[::-1]
    members = [window for window in windows if labels[window.record]]
    drawn = np.sort(np.random.default_rng(evidence.seed).permutation(len(members))[:records])
    contest = partial(_contest, examination, evidence, labels, groups, windows)
    study = run_study(
        evidence, [members[place] for place in drawn], groups, contest, generations=options.generations, rankers=rankers
    )
    grid = probability_grid(evidence, int(labels.sum()), (options.prefix_tokens, options.suffix_tokens))
    return study.model_copy(update={"grid": grid})


def exposure(examination: Examination, file: CanaryFile, references: int) -> Exposure:
    shaper = Shaper(examination.inputs.recipe.model_copy(update={"group": None}))
    encoder = examination.encoder
    evidence = examination.evidence_on([], View())
    return measure_exposure(evidence, file, lambda row: encoder.encode(shaper.record("A canary", 1, row)), references)


def _contest(
    examination: Examination,
    evidence: Evidence,
    labels: Bools,
    groups: Ints,
    known: Sequence[Window],
    windows: Sequence[Window],
    lineups: Sequence[Ints],
) -> Contest:
    return Contest(evidence, labels, groups, known, windows, lineups, examination.inputs.attack_options)
