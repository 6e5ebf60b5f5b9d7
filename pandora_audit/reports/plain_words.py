"""The first screen of the report, for a privacy officer."""

from dataclasses import dataclass, replace

from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.gates.secrets import guess_in_words, recited_kinds, secrets_basis
from pandora_audit.gates.verdict import GateResult, Verdict
from pandora_audit.gates.wording import counted, odds, percent, round_percent
from pandora_audit.reports.schema import Findings, Report

CAVEAT = "A pass is evidence against the attacks that were tried. It is not a guarantee."
HEADLINES = {
    "pass": "No leak above the limits was found",
    "waived": "Not within the limits: released only under a waiver",
    "fail": "Do not release: training data can leak",
    "inconclusive": "Not cleared for release: the audit could not decide",
    None: "Not cleared for release: this run did not apply its gates",
}
_ATTACKERS = {
    "text": "can query the model and see only the text that it writes",
    "logprobs": "can query the model and see how likely it finds each word",
    "logits": "can query the model and see its full scores for every possible next word",
    "weights": "has a copy of the model's weights",
}
_ANSWERS = {
    "fail": "Yes",
    "waived": "A risk that was accepted",
    "pass": "Not beyond the limit",
    "inconclusive": "Undecided",
}
_CONFOUNDING = ("blind", "files_are_not_swapped")


@dataclass(frozen=True)
class Answer:
    question: str
    verdict: Verdict | None
    short: str
    lines: list[str]


def answers(report: Report, target: Findings) -> list[Answer]:
    gates = report.gates_of(target)
    membership = [gate for gate in gates if gate.topic == "membership"]
    extraction = [gate for gate in gates if gate.topic in ("extraction", "canaries")]
    used, recovered = target.clearance.membership, target.clearance.extraction
    secrets = [gate for gate in gates if gate.topic == "secrets"]
    details = _answer(
        "Can someone get a person's details out of it?", target.clearance.secrets, secrets, _secrets(target)
    )
    if details.verdict == "pass":
        details = replace(details, short="None came out")
    elif details.verdict == "fail" and target.secrets and target.secrets.people:
        details = replace(details, short=f"Yes, of {counted(target.secrets.people, 'person', 'people')}")
    told = _answer(
        "Can someone tell that a person's record was used?", used, membership, _membership(target, membership)
    )
    if used == "fail" and any(not check.ok and check.name in _CONFOUNDING for check in target.health):
        doubt = "But the training records and the others differ in more than having been trained on, so the attacks "
        doubt += "may be measuring that. Mend the failed health check, and audit again."
        told = replace(told, short="Possibly: this test is unsound", lines=[*told.lines, doubt])
    return [
        details,
        told,
        _answer("Can they recover its words?", recovered, extraction, _extraction(target, extraction)),
    ]


def _answer(question: str, verdict: Verdict | None, gates: list[GateResult], lines: list[str]) -> Answer:
    if verdict == "inconclusive":
        reason = (
            "a check on the audit itself failed"
            if any(g.failed_checks for g in gates)
            else "it could not be measured"
            if all(g.value is None for g in gates if g.verdict == "inconclusive")
            else "there were too few suitable records"
        )
        lines = [*lines, f"This is undecided because {reason}. The gates below say what to do."]
    short = _ANSWERS[verdict] if verdict else "No limit was set" if lines else "Not tested"
    return Answer(question, verdict, short, lines)


def _secrets(target: Findings) -> list[str]:
    if (found := target.secrets) is None:
        return []
    if not found.leaks:
        return list(secrets_basis(found))
    lines = [
        f"Given the words before, the model gives out {found.recited:,} of the {counted(found.tried, 'secret')} tried: "
        f"{recited_kinds(found)}."
    ]
    if found.not_tried:
        lines.append(f"Another {found.not_tried:,} were not tried, so more people may be affected.")
    return lines + [guess_in_words(each) for each in found.guesses if each.gives_away]


def _membership(target: Findings, gates: list[GateResult]) -> list[str]:
    served, published = (target.worst("tpr", weights=weights) for weights in (False, True))
    worst, rows = published or served, target.members.read
    if worst is None:
        return []
    lines = [
        f"The best attack picks out {odds(worst[1].value)} training records ({percent(worst[1].value)}) while wrongly "
        f"flagging 1 in 100 others. That is about {round(worst[1].value * rows):,} of your {rows:,} rows."
    ]
    if served and published and published[1].value > served[1].value:
        lines.append(f"That takes the weights. From the model's outputs alone it is {percent(served[1].value)}.")
    by_auc = [gate.value for gate in gates if not gate.fpr and gate.verdict == "fail"]
    if by_auc and all(gate.verdict != "fail" for gate in gates if gate.fpr):
        lines.append(f"Shown one used and one unused record, it picks the right one {by_auc[0]:.0%} of the time.")
    return lines + _allowance([gate for gate in gates if gate.fpr], rows)


def _extraction(target: Findings, gates: list[GateResult]) -> list[str]:
    lines, found, rows = [], target.worst_extraction, target.members.read
    if found:
        share = found.fraction.value
        lines.append(
            f"Given what comes before, the model recited a stretch of {odds(share)} records ({percent(share)}). "
            f"That is about {round(share * rows):,} of your {rows:,} rows."
            if share
            else f"Given what comes before, the model recited no stretch of the {found.eligible:,} records tried."
        )
        if found.repeated_extracted:
            lines.append(
                f"It also recites {found.repeated_extracted} of the rows and passages that are repeated most often."
            )
    if target.exposure:
        recited = max(group.extracted.value for group in target.exposure.groups if group.repeats)
        lines.append(f"Of the made-up secrets planted as a test, it recites up to {percent(recited)}.")
    return lines + _allowance([gate for gate in gates if gate.topic == "extraction"], rows)


def _allowance(gates: list[GateResult], rows: int) -> list[str]:
    return [
        f"The limit is {round_percent(gate.limit)}. "
        f"Staying below it still allows {round(gate.limit * rows):,} of your {rows:,} rows."
        for gate in gates[:1]
    ]


def attacker(target: Findings) -> list[str]:
    """Returns what the attacks that were run take someone to hold."""
    ran = {label.split()[0] for label in target.attacks}
    base = ", and has the model it was trained from" if target.base else ""
    lines = [
        f"Someone who {_ATTACKERS[target.access]}{base}.",
        "They hold the record in question, or what comes before a part of it.",
    ]
    if ran & {"mimic", "update_trace"}:
        lines.append("They also hold many other records of the same kind, some of which were trained on.")
    if any(ATTACKS[name].learns for name in ran & ATTACKS.keys()):
        lines.append("The attacks that learn are told, for most of the other audited records, which were trained on.")
    if found := next((each.tpr_without_members for each in target.attacks.values() if each.tpr_without_members), None):
        lines.append(
            f"With the weights but no other training record, they pick out {percent(found.value)} of the records "
            "while wrongly flagging 1 in 100."
        )
    return lines


def not_tested(report: Report) -> list[str]:
    targets, gaps = report.targets, []
    if any(target.members.audited < target.members.distinct for target in targets):
        gaps.append("Rows outside the random sample. A rare row can be exposed more than the average shows.")
    if any(target.worst("auc", weights=True) is None for target in targets):
        gaps.append("Attacks on the weights, which matter if the model's files are shared.")
    if any(not target.extraction for target in targets):
        gaps.append("Recovery of records' words.")
    if any(not target.secrets for target in targets):
        gaps.append("Secrets such as addresses and account numbers.")
    return [*gaps, "Paraphrases, inferred facts, crafted prompts, and what the base model knew already."]
