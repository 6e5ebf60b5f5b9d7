"""`mimic`: what does the target know of a record that a student, who imitates it on other records, does not?

Nearly all that a fine-tune changes is about the kind of text, and that drowns what it learned from one record. A
student on the base learns the first from other records, and cannot learn the second. With t and s the log-probabilities
that target and student give a record's n tokens:

    z_i = t_i - s_i, in units of its mean size, clipped and centred
    score = sum of z_i / sqrt(n * how often token i stands in the record)
"""

from functools import partial
from typing import Annotated

import numpy as np
import xxhash
from pydantic import Field

from pandora_audit.attacks.registry import Needs, joint_attack
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import Fit, Lesson, Remote, Tunable
from pandora_audit.models.token_stats import TokenStats, sequence_key
from pandora_audit.records.tokens import Selection
from pandora_audit.stats.estimate import Floats, Ints
from pandora_audit.support.files import digest
from pandora_audit.support.versions import code_digest

FOLDS = 2
_LARGEST_Z = 3.0


@joint_attack("mimic", needs=Needs.BASE | Needs.STUDENT, in_strongest=True)
def mimic(evidence: Evidence, groups: Ints, *, epochs: Annotated[int, Field(ge=1)] = 1) -> Floats:
    """Scores each half of the records with a student that was fitted on the other half. No label plays a part."""
    scores = np.empty(len(groups))
    for fold in range(FOLDS):
        students = student_log_probs(evidence, groups, fold, epochs=epochs)
        scores[list(students)] = _scores(evidence.subset(students), list(students.values()))
    return scores


def student_log_probs(evidence: Evidence, groups: Ints, fold: int, *, epochs: int) -> dict[int, Floats]:
    """Returns, for each record of the fold, the log-probabilities of a student that saw neither it nor its group.

    The student is fitted on every token before the cut-off, so loss masks share it.
    """
    evidence, models, cache = evidence.truncated(), evidence.models, evidence.models.workspace.cache
    assert models.base
    codes = np.unique(groups, return_inverse=True)[1]
    if codes.max() + 1 < FOLDS:
        raise NotMeasurableError("A student needs records of at least two groups.")
    folds = np.random.default_rng(models.seed).permutation(codes.max() + 1)[codes] % FOLDS
    keys = [sequence_key(each.sequence).hex() for each in evidence.tokens]
    order = np.argsort(keys, kind="stable")  # so that the order of the rows changes nothing
    fitted, scored = order[folds[order] != fold].tolist(), order[folds[order] == fold].tolist()

    sides = [[keys[index] for index in side] for side in (fitted, scored)]
    teacher = models.target.fingerprint(cache)
    if isinstance(models.target, Remote):  # its fingerprint lasts one run, but its answers may last longer
        teacher = xxhash.xxh3_128_hexdigest(
            np.concatenate([evidence.target_all[index].table for index in fitted]).tobytes()
        )
    name = digest(sides, teacher, models.base.fingerprint(cache), epochs, models.seed)
    imitate = partial(_imitate, evidence.subset(fitted), evidence.subset(scored), epochs, f"{fold + 1} of {FOLDS}")
    stored = models.workspace.once(
        ("student", name), lambda: cache.remember(f"students-{code_digest()[:16]}/{name}", imitate)
    )
    ends = np.cumsum([len(evidence.target_all[index]) for index in scored])
    return dict(zip(scored, np.split(np.frombuffer(stored, np.float32), ends[:-1]), strict=True))


def lessons_of(evidence: Evidence) -> list[Lesson]:
    """Returns what the target says of the selected tokens, as far as they fit in one context."""
    models, lessons = evidence.models, []
    assert models.base
    for tokens, places, teacher in zip(evidence.tokens, evidence.places, evidence.target_all, strict=True):
        if len(places := places[: np.searchsorted(places, models.context_length or len(tokens.ids))]):
            lessons.append(Lesson((models.readable(tokens.sequence, models.base), places), teacher.at(places)))
    return lessons


def _imitate(fitted: Evidence, scored: Evidence, epochs: int, label: str) -> bytes:
    models, base = fitted.models, fitted.models.base
    assert isinstance(base, Tunable)
    fitted = fitted.selecting(Selection("all"))
    lessons = lessons_of(fitted)
    progress = partial(models.workspace.progress, f"Imitating {models.target.name}, student {label}")
    fit = Fit(max(fitted.shift, 1e-6), epochs, models.seed, progress)

    def score(windows: list[Ints]) -> list[TokenStats]:
        return [TokenStats(each[:, None]) for each in base.imitate(lessons, windows, fit)]

    found = models.in_windows(base, [each.sequence for each in scored.tokens], score)
    return np.concatenate([each.logp for each in found]).astype(np.float32).tobytes()


def _scores(evidence: Evidence, students: list[Floats]) -> Floats:
    """Returns the scores of one fold. A token in an opening that many records share says nothing."""
    student = np.concatenate([each[places - 1] for each, places in zip(students, evidence.places, strict=True)])
    known = ~np.isnan(student)
    residuals = (np.concatenate([each.logp for each in evidence.target]) - student)[known]
    z = (residuals / (np.abs(residuals).mean() + 1e-12)).clip(-_LARGEST_Z, _LARGEST_Z)
    records = np.repeat(np.arange(len(students)), list(map(len, evidence.places)))[known]
    ids = np.concatenate([each.ids[places] for each, places in zip(evidence.tokens, evidence.places, strict=True)])
    _, pair, repeats = np.unique(records << 32 | ids[known], return_inverse=True, return_counts=True)
    terms = (z - z.mean()) / np.sqrt(repeats[pair])  # the student errs alike on each use of a word in one record
    sums, counts = (np.bincount(records, each, len(students)) for each in (terms, None))
    return np.asarray(sums / np.sqrt(counts.clip(min=1)))
