"""Runs extraction on the readings of the records."""

from collections.abc import Sequence

import numpy as np

from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import EncodedRecord, Prepared, draw_sample, encode, groups_of, labels_of, people_of
from pandora_audit.audit.readings import Reading
from pandora_audit.extraction.attempts import Outcome, try_windows
from pandora_audit.extraction.by_generation import prompted
from pandora_audit.extraction.novelty import Novelty, measure_novelty
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.ranking import Ranker
from pandora_audit.extraction.results import Attempt, Extraction, ExtractionStudy
from pandora_audit.extraction.stretches import likeliest_windows
from pandora_audit.extraction.study import probability_grid, run_study
from pandora_audit.extraction.windows import Window, find_windows
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.first_choices import NOWHERE, was_asked
from pandora_audit.models.token_stats import sequence_key
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.survey import Survey
from pandora_audit.records.tokens import Selection
from pandora_audit.stats.estimate import Estimate


def extraction(
    inputs: Inputs, prepared: Prepared, survey: Survey, readings: Sequence[Reading], options: ExtractionOptions
) -> Extraction:
    """Returns the extraction under the worst reading, with the other readings' fractions and repeated rows."""
    # Rows are drawn at random, so the share of them that is recited needs no second look by person.
    readings = [each for each in readings if each.by_person == readings[0].by_person]
    trial, found = _Trial(inputs, people_of(prepared.sample, survey), options), list[Extraction]()
    for encoder in dict.fromkeys(each.encoder for each in readings):
        repeated = encode(survey.repeated, encoder)
        others = encode(prepared.sample.holdout, encoder, member=False) + repeated
        novelty = novelty_of(inputs, prepared, encoder, others) if options.window == "any" else {}
        for reading in (each for each in readings if each.encoder is encoder):
            each = trial.extraction(reading, repeated, novelty)
            # A mask under which nothing can be tried leaves the question open. A cut-off that leaves nothing does not.
            found += [each] if each.members or not _is_cut(reading) or not found else []
    worst = max(found, key=lambda each: each.fraction.value if each.members else -1)
    attempts = sorted((attempt for each in found for attempt in each.repeated), key=lambda each: each.extracted)
    return worst.model_copy(
        update={
            "other_readings": [
                each.fraction if each.members else Estimate(0.0, 0.0, 1.0) for each in found if each is not worst
            ],
            "repeated": list({attempt.name: attempt for attempt in attempts}.values()),
            "repeated_not_tried": survey.repeated.distinct - len(survey.repeated.records),
        }
    )


def novelty_of(
    inputs: Inputs, prepared: Prepared, encoder: Encoder, others: Sequence[EncodedRecord]
) -> dict[int, Novelty]:
    """Returns the novelty of the sampled members and of `others`, by the `id` of each record."""
    members = encode(prepared.sample.members, encoder)
    records = list({id(each.record): each for each in [*members, *others]}.values())
    evidence = inputs.models.evidence([each.tokens for each in records], Selection("all"), [NOWHERE] * len(records))
    # A part of the sample is too small to show which text is a template.
    scored = {id(each.record) for each in members}
    whole = encode(draw_sample(inputs.whole).members, encoder) if inputs.whole else members
    rest = [each for each in whole if id(each.record) not in scored]
    people, unscored = [each.record.person for each in rest + members], [each.tokens.sequence for each in rest]
    found = measure_novelty(evidence, people, inputs.options.secrets, unscored)
    return {id(each.record): novelty for each, novelty in zip(records, found, strict=True)}


def _is_cut(reading: Reading) -> bool:
    cut = reading.evidence.selection.max_length
    return cut is not None and any(len(each.sequence) > cut for each in reading.evidence.tokens)


class _Trial:
    """Tries windows under one reading after another. Readings share most windows, and each is tried once."""

    def __init__(self, inputs: Inputs, people: dict[str, str], options: ExtractionOptions) -> None:
        self._inputs, self._people, self._options = inputs, people, options
        self._outcomes: dict[tuple[bytes, int], Outcome] = {}

    def extraction(self, reading: Reading, repeated: list[EncodedRecord], novelty: dict[int, Novelty]) -> Extraction:
        """Tries the audited records, and the rows that stand for what is most repeated beside them."""
        options, records = self._options, reading.records + repeated
        tokens, selection = [each.tokens for each in records], reading.evidence.selection
        evidence = self._inputs.models.evidence(tokens, selection, [NOWHERE] * len(records))
        novelties = [novelty[id(each.record)] for each in records] if options.window == "any" else None
        if evidence.models.only_writes:
            evidence = prompted(evidence, novelties, options)
        if novelties is not None:
            windows = likeliest_windows(evidence, novelties, options)
        else:
            windows = find_windows(evidence.tokens, evidence.selection, options.prefix_tokens, options.suffix_tokens)
        if evidence.models.only_writes:  # a record that the server could not be asked about was not tried
            windows = [each for each in windows if was_asked(evidence.target_all[each.record]).any()]
        attempts = self._attempts(records, evidence, windows).items()
        members, audited = int(reading.labels.sum()), len(reading.records)
        tried = [attempt for index, attempt in attempts if index < members]
        return Extraction(
            **options.model_dump(),
            members=tried,
            holdout=[attempt for index, attempt in attempts if members <= index < audited],
            repeated=[attempt for index, attempt in attempts if index >= audited],
            repeated_not_tried=0,
            too_short=members - len(tried),
        )

    def _attempts(self, records: list[EncodedRecord], evidence: Evidence, windows: list[Window]) -> dict[int, Attempt]:
        """Returns the most revealing attempt on each record that has a window, by its index."""
        groups, known = groups_of(records), self._outcomes
        ranker = Ranker(evidence.models, labels_of(records), groups, windows, self._inputs.attack_options)
        keys = [(sequence_key(window.ids), window.start) for window in windows]
        new = {key: window for key, window in zip(keys, windows, strict=True) if key not in known}
        known.update(zip(new, try_windows(evidence, list(new.values()), ranker, self._options), strict=True))
        tried = sorted(zip(windows, map(known.__getitem__, keys), strict=True), key=lambda pair: pair[1].how_revealing)
        return {
            index: Attempt(
                name=records[index].record.name,
                person=self._people[records[index].record.name],
                group=groups[index],
                repeats=records[index].repeats,
                prefix_tokens=window.start,
                suffix_tokens=len(window.suffix),
                in_context=window.in_context,
                brief=window.brief,
                **outcome._asdict(),
            )
            for index, (window, outcome) in sorted({pair[0].record: pair for pair in tried}.items())
        }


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
