"""Measures what a gate is about, and says what the result means."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import numpy as np

from pandora_audit.audit import Audit
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.gates import wording
from pandora_audit.gates.baseline import changes_since
from pandora_audit.gates.gate import Gate
from pandora_audit.gates.verdict import GateResult, decide
from pandora_audit.health import attack_checks, extraction_checks
from pandora_audit.results import Check, Membership
from pandora_audit.stats import paired, power
from pandora_audit.stats.estimate import Estimate, effective_count, largest
from pandora_audit.stats.exposure import CHANCE_BITS
from pandora_audit.stats.roc import Roc
from pandora_audit.support.secrecy import guarded


@dataclass
class Reading:
    estimate: Estimate | None
    subject: str
    meaning: list[str] = field(default_factory=list)
    """Said when the gate fails."""
    basis: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    worst: str | None = None
    served: Estimate | None = None
    shortfall: Callable[[], str] | None = None


@guarded
def judge(gate: Gate, audit: Audit, other: Audit | None = None) -> GateResult:
    if not isinstance(audit, Audit):
        raise InputError(f"A gate takes an Audit, such as the `privacy_audit` fixture, not a {type(audit).__name__}.")
    try:
        reading = _read(gate, audit, other)
    except NotMeasurableError as error:
        reading = Reading(None, gate.label.replace("-", " "), basis=[str(error)])
    try:
        checks = [*audit.health(), *reading.checks]
    except NotMeasurableError:
        checks = reading.checks
    estimate, limit = reading.estimate, gate.limit
    verdict = decide(estimate, limit, checks)

    unit = "change" if gate.metric in ("leaks_less", "regression") else gate.metric
    headline, details = f"{reading.subject} was not measured", reading.basis
    if estimate:
        headline = (
            f"{reading.subject} is {wording.bounded(estimate, unit)}; the limit is {wording.limit_figure(limit, unit)}"
        )
        if verdict == "fail":
            details = reading.meaning + details
        elif estimate.high >= limit:
            certified = f"These records can certify only a limit above {wording.figure(estimate.high, unit)}."
            details = [f"{certified} {reading.shortfall()}" if reading.shortfall else certified, *details]
    return GateResult(
        target=audit.name,
        attack=gate.attack if gate.uses_attack else None,
        metric=gate.metric,
        fpr=gate.rate,
        limit=limit,
        **(asdict(estimate) if estimate else dict.fromkeys(["value", "low", "high"])),
        verdict=verdict,
        verdict_if_served=decide(reading.served, limit, checks) if reading.served else None,
        worst=reading.worst,
        headline=headline,
        details=details,
        failed_checks=[check for check in checks if not check.ok],
    )


def _read(gate: Gate, audit: Audit, other: Audit | None) -> Reading:
    match gate.metric:
        case "auc" | "tpr":
            return _membership(gate, audit)
        case "extractable_fraction":
            return _extraction(gate, audit)
        case "exposure":
            return _exposure(gate, audit)
        case "regression":
            return _regression(gate, audit)
    assert other is not None
    return _comparison(gate, audit, other)


def _membership(gate: Gate, audit: Audit) -> Reading:
    result, fpr = audit.membership(gate.attack, **gate.options), gate.rate
    estimates = {name: each.tpr(fpr) if fpr else each.auc for name, each in result.attacks.items()}
    estimate = largest(estimates.values())
    name = max(estimates, key=lambda name: estimates[name].value)
    worst, members, holdout = result.attacks[name], result.cohort.members.counts, result.cohort.holdout.counts
    served = [estimates[name] for name, each in result.attacks.items() if each.access != "weights"]

    attacker = "this model's weights" if worst.access == "weights" else "this model"
    attacker += " and its base" if audit.inputs.base else ""
    if fpr:
        meaning = [
            f"Someone with {attacker} could pick out {wording.odds(estimate.value)} training records while wrongly "
            f"flagging {wording.odds(fpr).removeprefix('about ')} others."
        ]
    else:
        meaning = [
            f"Shown a training record and an unseen one, someone with {attacker} could tell which is which "
            f"{estimate.value:.0%} of the time; guessing gives 50%."
        ]
    if served and worst.access == "weights":
        meaning.append(
            f"Without the weights, the strongest attack reaches {wording.bounded(largest(served), gate.metric)}."
        )
    meaning.append(f"Most exposed: {wording.row_list(worst.most_exposed())}.")
    bound = power.tpr_bound(estimate.value, fpr) if fpr else power.auc_bound(estimate.value)
    aim = gate.limit - (gate.limit - estimate.value) / 4  # the estimate will move too
    subject = f"TPR at {wording.round_percent(fpr)} FPR" if fpr else "AUC"
    return Reading(
        estimate,
        f"{name} {subject}" if len(estimates) == 1 else f"{gate.attack} ({name}) {subject}",
        meaning,
        [f"Measured on {members.audited:,} members and {holdout.audited:,} holdout records."],
        list(attack_checks(result)),
        name,
        largest(served) if served else None,
        lambda: wording.more_records(bound, aim, members, holdout, members.independent),
    )


def _extraction(gate: Gate, audit: Audit) -> Reading:
    found = audit.extraction(
        prefix_tokens=gate.prefix_tokens,
        suffix_tokens=gate.suffix_tokens,
        generations=gate.generations,
        ranker=gate.ranker,
    )
    estimate, members = found.fraction, audit.cohort().members.counts
    basis = f"Measured on {len(found.members):,} members"
    basis += f" ({found.too_short:,} more were too short)" if found.too_short else ""
    if found.holdout_fraction:
        basis += f"; the same figure on the holdout is {wording.percent(found.holdout_fraction.value)}"
    counted = round(effective_count(np.array([each.group for each in found.members])))
    return Reading(
        estimate,
        "the extractable fraction",
        [
            f"Given how they begin, this model writes out up to {gate.suffix_tokens} more tokens of "
            f"{wording.odds(estimate.value)} training records word for word.",
            f"Most exposed: {wording.row_list(found.most_exposed())}.",
        ],
        [basis + "."],
        list(extraction_checks(found)),
        served=estimate,
        shortfall=lambda: wording.more_records(
            power.fraction_bound(estimate.value), gate.limit, members, None, counted
        ),
    )


def _exposure(gate: Gate, audit: Audit) -> Reading:
    found = audit.exposure()
    if gate.limit > np.log2(found.references):
        raise InputError(
            f"Exposure is at most {np.log2(found.references):g} bits, so a limit above that could never fail."
        )
    worst = max((group for group in found.groups if group.repeats), key=lambda group: group.bits.value)
    return Reading(
        found.bits,
        f"the exposure of canaries planted {worst.repeats}x",
        [f"This model makes such a secret about {2 ** (worst.bits.value - CHANCE_BITS):,.0f} times easier to guess."],
        [f"Measured on {worst.count} canaries; those never planted average {found.groups[0].bits.value:.1f} bits."],
        [found.planting],
        served=found.bits,
    )


def _regression(gate: Gate, audit: Audit) -> Reading:
    assert gate.baseline
    changes = changes_since(gate.baseline, audit)
    name = max(changes, key=lambda name: (changes[name].value, changes[name].high))
    return Reading(
        largest(changes.values()),
        f"the largest change from the baseline ({name})",
        [f"This model leaks more than the one recorded in {gate.baseline}."],
        [f"Compared on the same records, over {len(changes)} figures."],
        list(attack_checks(audit.membership())),
        name,
    )


def _comparison(gate: Gate, audit: Audit, other: Audit) -> Reading:
    ours, theirs = audit.membership(gate.attack), other.membership(gate.attack)
    data = [[each.inputs.digests[side] for side in ("members", "holdout")] for each in (audit, other)]
    if ours.cohort.fingerprint != theirs.cohort.fingerprint and data[0] != data[1]:
        raise NotMeasurableError(
            f"{audit.name} and {other.name} were audited on different records, so they are not comparable."
        )
    first, second = _on_shared_records(ours, theirs)
    change = paired.tpr_change(gate.rate) if gate.rate else paired.auc_change
    subject = f"TPR at {wording.round_percent(gate.rate)} FPR" if gate.rate else "AUC"
    return Reading(
        paired.strongest_change(first, second, change),
        f"its {gate.attack} {subject} minus that of {other.name}",
        [f"{audit.name} does not leak less than {other.name}."],
        [f"Compared on the same {len(first[0].members):,} members and {len(first[0].holdout):,} holdout records."],
        [*attack_checks(ours), *attack_checks(theirs), *(check for check in other.health() if not check.ok)],
    )


def _on_shared_records(ours: Membership, theirs: Membership) -> list[list[Roc]]:
    """Two tokenizers may disagree on which rows have anything to score."""
    picks = []
    for first, second in ((ours.cohort.members, theirs.cohort.members), (ours.cohort.holdout, theirs.cohort.holdout)):
        if ours.cohort.fingerprint == theirs.cohort.fingerprint:
            picks.append([np.array(first.shuffle), np.array(second.shuffle)])
            continue
        shared, *places = np.intersect1d(first.names, second.names, return_indices=True)
        if len(shared) < 0.9 * max(len(first.names), len(second.names)):
            raise NotMeasurableError(
                "The two audits drew different samples, so they are not comparable. Use one `seed`."
            )
        picks.append(places)
    members, holdout = picks
    groups = ours.roc.member_groups[members[0]], ours.roc.holdout_groups[holdout[0]]
    return [
        [
            Roc(each.member_scores[members[side]], each.holdout_scores[holdout[side]], *groups)
            for each in result.attacks.values()
        ]
        for side, result in enumerate((ours, theirs))
    ]
