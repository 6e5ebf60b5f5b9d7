"""Is this audit able to see a leak? Almost every mistake in setting one up hides leaks."""

from collections.abc import Iterator, Sequence

import numpy as np

from pandora_audit.attacks.logprobs import ez_mia, loss
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.learned import learned_check
from pandora_audit.audit.people import people_check
from pandora_audit.audit.prepare import LONGEST_READ
from pandora_audit.audit.readings import Reading
from pandora_audit.audit.results import AuditedRecords, Counts, Health, Membership
from pandora_audit.audit.served import fine_tune_check
from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.results import Extraction
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.sample import Sample
from pandora_audit.stats.blind import blind_auc, blind_limit, chance_error
from pandora_audit.stats.folds import FEWEST_GROUPS
from pandora_audit.stats.roc import Roc
from pandora_audit.support.stored import Check

MANY = 0.1
_FEW = 0.01
_SAME_MODEL_NATS = 1e-3
_INVERTED_ERRORS = 3.5
_INVERTED_AUC = 0.47
_PRECISION_PROBES = 32
_MOST_NOISE = 0.1  # this much turns an AUC of 0.650 into 0.643
_BLIND_CHARACTERS = 20_000


def check_health(inputs: Inputs, sample: Sample, readings: Sequence[Reading], records: AuditedRecords) -> Health:
    likeliest = readings[0]
    on_data = list(data_checks(records.members.counts, records.holdout.counts, inputs.recipe))
    checks = [fine_tune_check(readings), *on_data]
    if not inputs.models.only_writes:  # these guard the membership attacks, and need scores
        checks = [
            checks[0],
            _differs_check(likeliest.evidence),
            learned_check(readings, recipe_was_saved=inputs.recipe_was_saved),
            _swap_check(likeliest),
            _quantization_check(inputs.models),
            _precision_check(likeliest.evidence),
            *on_data,
            people_check(sample),
            _blind_check(likeliest),
        ]
    return Health(checks=[check for check in checks if check])  # None stands for a check that does not apply


def data_checks(members: Counts, holdout: Counts, recipe: Recipe) -> Iterator[Check]:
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
    if members.unread and recipe.max_length is None:
        yield Check(
            name="records_were_read_whole",
            ok=members.unread <= _FEW * members.audited,
            detail=f"{members.unread:,} of {members.audited:,} members go on past the {LONGEST_READ:,} tokens that are "
            "read when `max_length` is not stated.",
            fix="Set `max_length` under [data] to where training cut the records, or to their full length.",
        )
    if holdout.read:
        yield Check(
            name="holdout_is_unseen",
            ok=holdout.overlapping <= MANY * holdout.sampled,
            detail=f"{holdout.overlapping:,} of {holdout.sampled:,} holdout records also occur in training, exactly or "
            "nearly (overlap), and were left out.",
            fix="Give a holdout that the model never saw, in training or in `distil`. `pandora-audit split` makes one.",
        )
    if holdout.shared_group:
        yield Check(
            name="groups_are_apart",
            ok=holdout.shared_group + holdout.overlapping <= MANY * holdout.sampled,
            detail=f"{holdout.shared_group:,} of {holdout.sampled:,} holdout records belong to a group that is also in "
            "training, and were left out.",
            fix="Split by group, with `pandora-audit split --group`.",
        )


def _differs_check(evidence: Evidence) -> Check | None:
    if not evidence.base:
        return None
    moved = float(np.abs(np.concatenate(evidence.gains)).mean())
    return Check(
        name="target_differs_from_base",
        ok=moved > _SAME_MODEL_NATS,
        detail=f"Target and base differ by {moved:.2g} nats a token.",
        fix="The target is the same as the base. Give the trained checkpoint, with its adapter enabled.",
    )


def _swap_check(reading: Reading) -> Check | None:
    labels, groups = reading.labels, reading.groups
    if labels.all():
        return None
    scores = np.array([gain.mean() for gain in reading.evidence.gains])
    roc = Roc(scores[labels], scores[~labels], groups[labels], groups[~labels])
    return Check(
        name="files_are_not_swapped",
        ok=not _inverted(roc),
        detail=f"Lower loss picks out the members with AUC {roc.auc.value:.3f}.",
        fix="The holdout was learned better than the members. Are the two files swapped?",
    )


def _quantization_check(models: ModelPair) -> Check | None:
    """Two quantisations of the same weights differ by more than a slight update does, and so hide it."""
    schemes = [model.describe().quantization_scheme for model in (models.target, models.base) if model]
    if len(schemes) < 2 or not any(schemes):
        return None
    return Check(
        name="base_is_quantised_alike",
        ok=schemes[0] == schemes[1],
        detail=f"The target's quantisation is {schemes[0] or 'none'}, and the base's is {schemes[1] or 'none'}.",
        fix="The noise between two quantisations hides a slight update from us, but not from an attacker who quantises "
        "alike. Give a base that is quantised exactly as the target is (for GGUF, by `llama-quantize` with the same "
        "type), or audit the weights before quantisation.",
    )


def _precision_check(evidence: Evidence) -> Check | None:
    """Rounding is noise on every score, which draws an AUC towards chance."""
    models = evidence.models
    if not any(model.describe().rounds for model in (models.target, models.base) if model):
        return None
    fix = 'Audit in fp32: give the model\'s folder, with `model.dtype = "float32"` and no quantisation but 4-bit.'
    probes = evidence.subset(np.random.default_rng(models.seed).permutation(len(evidence.tokens))[:_PRECISION_PROBES])
    try:
        both = probes.in_fp32(), probes
    except NotMeasurableError as error:
        detail = f"The effect of rounding could not be measured. {error}"
        return Check(name="precision_hides_nothing", ok=False, detail=detail, fix=fix)
    exact, rounded = (
        np.array(list(map(ez_mia, each.target, each.base, strict=True) if each.base else map(loss, each.target)))
        for each in both
    )
    noise = float(np.var(rounded - exact) / max(np.var(exact), 1e-12))
    return Check(
        name="precision_hides_nothing",
        ok=noise <= _MOST_NOISE,
        detail=f"On {len(exact)} records scored again in fp32, rounding adds {noise:.1%} to the variance of "
        f"{'ez_mia' if probes.base else 'loss'}; up to {_MOST_NOISE:.0%} is allowed.",
        fix=fix,
    )


def _blind_check(reading: Reading) -> Check | None:
    labels, groups = reading.labels, reading.groups
    if labels.all():
        return None
    if min(len(np.unique(groups[labels])), len(np.unique(groups[~labels]))) < FEWEST_GROUPS:
        detail = f"The blind check needs {FEWEST_GROUPS} independent records on each side."
        return Check(name="blind", ok=False, detail=detail, fix="Give more records, or more groups.")
    texts = [each.record.full_text[:_BLIND_CHARACTERS] for each in reading.records]
    auc, limit = blind_auc(texts, labels, groups, seed=reading.evidence.models.seed), blind_limit(labels, groups)
    return Check(
        name="blind",
        ok=auc <= limit,
        detail=f"Words and length alone, with no model, tell members from holdout records with AUC {auc:.3f}; "
        f"chance explains up to {limit:.3f}.",
        fix="The two sets differ in kind (date, source or length), so attacks measure that and not the model. "
        "If they hold different people or documents, keep them so, and name that column as `group` under [data]. "
        "Otherwise draw the holdout at random from the same data, with `pandora-audit split`.",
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
        for roc in list(filter(_inverted, each.curves))[:1]:
            yield Check(
                name="attack_is_not_inverted",
                ok=False,
                detail=f"{name} is inverted, with AUC {roc.auc.value:.3f}: members stand out in reverse.",
                fix="Check whether the files are swapped. If they are not, as after unlearning, this is a leak.",
            )
    for reason in dict.fromkeys(result.not_run.values()):
        names = ", ".join(name for name, why in result.not_run.items() if why == reason)
        yield Check(name="every_attack_ran", ok=False, detail=f"{names} could not run.", fix=reason)


def extraction_checks(result: Extraction) -> Iterator[Check]:
    if hits := [each for each in result.repeated if each.extracted]:
        yield Check(
            name="repeated_rows_stay_private",
            ok=False,
            detail=f"{len(hits)} of the {len(result.repeated)} most repeated rows and passages can be extracted, "
            f"such as that of {hits[0].name}, which occurs {hits[0].repeats:,} times.",
            fix="Remove the copies and train again. If that text is public, list it in `public` under [secrets].",
        )


def _inverted(roc: Roc) -> bool:
    return roc.auc.value < min(_INVERTED_AUC, 0.5 - _INVERTED_ERRORS * chance_error(*roc.counts))
