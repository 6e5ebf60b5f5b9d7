"""Is this audit able to see a leak? Almost every mistake in setting one up makes a model look safe."""

from collections.abc import Iterator

import numpy as np

from pandora_audit.attacks.logprobs import ez_mia
from pandora_audit.audit.readings import Reading
from pandora_audit.audit.results import AuditedRecords, Counts, Health, Membership, Strongest
from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.results import Extraction
from pandora_audit.models.evidence import Evidence
from pandora_audit.stats.blind import blind_auc, blind_limit, chance_error
from pandora_audit.stats.folds import FEWEST_GROUPS
from pandora_audit.stats.roc import Roc
from pandora_audit.support.stored import Check

MANY = 0.1
_SAME_MODEL_NATS = 1e-3
_INVERTED_ERRORS = 3.5
_INVERTED_AUC = 0.47
_PRECISION_PROBES = 32
_MOST_NOISE = 0.1  # this much turns an AUC of 0.650 into 0.643
_BLIND_CHARACTERS = 20_000


def check_health(reading: Reading, records: AuditedRecords) -> Health:
    checks = [
        *_model_checks(reading, records),
        *_precision_checks(reading.evidence),
        *data_checks(records.members.counts, records.holdout.counts),
        *_blind_checks(reading),
    ]
    return Health(checks=checks)


def data_checks(members: Counts, holdout: Counts) -> Iterator[Check]:
    """Yields the checks that need no weights."""
    sides = [side for side in (members, holdout) if side.read]
    yield Check(
        name="usable_rows",
        ok=all(side.empty / side.read + side.unusable / side.sampled <= MANY for side in sides),
        detail=" ".join(
            f"{side.source}: {side.empty:,} of {side.read:,} rows are empty, and {side.unusable:,} of the "
            f"{side.sampled:,} sampled have no token to score."
            for side in sides
        ),
        fix="Check `columns`, `loss` and `max_length` under [data], or remove those rows.",
    )
    if holdout.read:
        yield Check(
            name="holdout_is_unseen",
            ok=holdout.overlapping <= MANY * holdout.sampled,
            detail=f"{holdout.overlapping:,} of {holdout.sampled:,} holdout records also occur in training, exactly or "
            "nearly (overlap), and were left out.",
            fix="Give a holdout that the model never saw. `pandora-audit split` makes one.",
        )
    if holdout.shared_group:
        yield Check(
            name="groups_are_apart",
            ok=holdout.shared_group + holdout.overlapping <= MANY * holdout.sampled,
            detail=f"{holdout.shared_group:,} of {holdout.sampled:,} holdout records belong to a group that is also in "
            "training, and were left out.",
            fix="Split by group, with `pandora-audit split --group`.",
        )


def _model_checks(reading: Reading, records: AuditedRecords) -> Iterator[Check]:
    gains, labels, groups = reading.evidence.gains, reading.labels, reading.groups
    if records.members.base_loss is not None and records.members.loss is not None:
        moved = float(np.abs(np.concatenate(gains)).mean())
        yield Check(
            name="target_differs_from_base",
            ok=moved > _SAME_MODEL_NATS,
            detail=f"Target and base differ by {moved:.2g} nats a token.",
            fix="The target is the same as the base. Give the trained checkpoint, with its adapter enabled.",
        )
        yield Check(
            name="members_were_learned",
            ok=records.members.loss < records.members.base_loss,
            detail=f"Loss on the members is {records.members.loss:.3f} under the target and "
            f"{records.members.base_loss:.3f} under the base.",
            fix="Give the file that was trained on as `members`, and state its format under [data].",
        )
    if not labels.all():
        scores = np.array([gain.mean() for gain in gains])
        roc = Roc(scores[labels], scores[~labels], groups[labels], groups[~labels])
        yield Check(
            name="files_are_not_swapped",
            ok=not _inverted(roc),
            detail=f"Lower loss picks out the members with AUC {roc.auc.value:.3f}.",
            fix="The holdout was learned better than the members. Are the two files swapped?",
        )


def _precision_checks(evidence: Evidence) -> Iterator[Check]:
    """Rounding is noise on every score, which draws an AUC towards chance."""
    models = evidence.models
    if models.base is None or models.target.describe().dtype == models.base.describe().dtype == "float32":
        return
    probes = evidence.subset(np.random.default_rng(models.seed).permutation(len(evidence.tokens))[:_PRECISION_PROBES])
    try:
        in_fp32 = probes.in_fp32()
    except NotMeasurableError:
        return
    exact, rounded = (np.array(list(map(ez_mia, each.target, each.base))) for each in (in_fp32, probes))
    noise = float(np.var(rounded - exact) / max(np.var(exact), 1e-12))
    yield Check(
        name="precision_hides_nothing",
        ok=noise <= _MOST_NOISE,
        detail=f"On {len(exact)} records scored again in fp32, the rounding of half precision adds "
        f"{noise:.1%} to the variance of ez_mia; up to {_MOST_NOISE:.0%} is allowed.",
        fix='Audit in fp32: give the model\'s folder, with `model.dtype = "float32"`.',
    )


def _blind_checks(reading: Reading) -> Iterator[Check]:
    labels, groups, seed = reading.labels, reading.groups, reading.evidence.models.seed
    texts = [each.record.text[:_BLIND_CHARACTERS] for each in reading.records]
    if min(len(np.unique(groups[labels])), len(np.unique(groups[~labels]))) >= FEWEST_GROUPS:
        auc, limit = blind_auc(texts, labels, groups, seed=seed), blind_limit(labels, groups)
        yield Check(
            name="blind",
            ok=auc <= limit,
            detail=f"Words and length alone, with no model, tell members from holdout records with AUC {auc:.3f}; "
            f"chance explains up to {limit:.3f}.",
            fix="The two sets differ in kind (date, source or length), so attacks measure that and not the model. "
            "Draw the holdout at random from the same data.",
        )


def attack_checks(result: Membership) -> Iterator[Check]:
    """Yields the checks that an attack's own scores fail."""
    for name, each in result.attacks.items():
        if np.ptp(np.concatenate([each.member_scores, each.holdout_scores])) == 0:
            yield Check(
                name="scores_vary",
                ok=False,
                detail=f"{name} gives constant scores, so it measured nothing.",
                fix="Check that the target is the trained model and differs from the base.",
            )
        if _inverted(each.roc):
            yield Check(
                name="attack_is_not_inverted",
                ok=False,
                detail=f"{name} is inverted, with AUC {each.auc.value:.3f}: members stand out in reverse.",
                fix="Check whether the files are swapped. If they are not, as after unlearning, this is a leak.",
            )
    if isinstance(result, Strongest):
        for reason in dict.fromkeys(result.not_run.values()):
            names = ", ".join(name for name, why in result.not_run.items() if why == reason)
            yield Check(name="every_attack_ran", ok=False, detail=f"{names} could not run.", fix=reason)


def extraction_checks(result: Extraction) -> Iterator[Check]:
    if hits := [each for each in result.repeated if each.extracted]:
        yield Check(
            name="repeated_rows_stay_private",
            ok=False,
            detail=f"{len(hits)} of the {len(result.repeated)} most repeated training rows can be extracted, such as "
            f"{hits[0].name}, which occurs {hits[0].repeats:,} times.",
            fix="Remove duplicates and train again. If those rows are public, set `probe_repeated = 0`.",
        )


def _inverted(roc: Roc) -> bool:
    return roc.auc.value < min(_INVERTED_AUC, 0.5 - _INVERTED_ERRORS * chance_error(*roc.counts))
