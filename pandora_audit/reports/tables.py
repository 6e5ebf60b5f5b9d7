"""The tables that the terminal, Markdown and HTML all show. The first row is the header."""

from pandora_audit.gates.verdict import overall
from pandora_audit.gates.wording import bounded, figure, percent
from pandora_audit.reports.advice import served_verdict
from pandora_audit.reports.schema import ExtractionFinding, Findings, Report

Table = list[list[str]]
NOT_MEASURED = "not measured"


def reading(report: Report, target: Findings) -> str:
    """The target's gates in a few words."""
    gates = report.gates_of(target)
    verdict, served = overall(gate.verdict for gate in gates), served_verdict(gates)
    if not gates:
        return "no gate"
    if served is None:
        return verdict
    if served == "fail":
        return "not safe to serve or publish"
    if served == "inconclusive" or report.problems:
        return "not safe to publish; serving undecided" if verdict == "fail" else "undecided"
    if not any(gate.attack == "strongest" and gate.metric in ("auc", "tpr") for gate in gates):
        return verdict  # a pass under some attacks says little about safety
    if target.access != "weights":
        return "safe to serve; publishing not tested" if verdict == "pass" else verdict
    if verdict == "pass":
        return "safe to serve and publish"
    on_weights = overall(gate.verdict for gate in gates if gate.metric in ("auc", "tpr"))
    return {"fail": "safe to serve, not safe to publish", "inconclusive": "safe to serve; publishing undecided"}.get(
        on_weights, verdict
    )


def comparison(report: Report) -> Table:
    """One column a target. Rows that no target has are left out."""
    rows: dict[str, list[str | None]] = {}
    for target in report.targets:
        extraction, loss = target.worst_extraction, target.holdout_loss
        cells = {
            "Model": target.method + (f", epoch {target.epoch:.3g}" if target.epoch else ""),
            "Holdout loss": loss
            and f"{loss:.3f}" + (f" (base {target.base_holdout_loss:.3f})" if target.base_holdout_loss else ""),
        }
        for access, weights in (("Served", False), ("Weights published", True)):
            for label, metric in (("AUC", "auc"), ("TPR at 1% FPR", "tpr")):
                worst = target.worst("auc" if metric == "auc" else "tpr", weights=weights)
                cells[f"{access}: {label}"] = worst and f"{figure(worst[1].value, metric)} ({worst[0]})"
        cells["Extractable"] = percent(extraction.fraction.value) if extraction else None
        cells["Canary exposure"] = figure(target.exposure.bits.value, "exposure") if target.exposure else None
        cells["At these limits"] = reading(report, target)
        for label, cell in cells.items():
            rows.setdefault(label, []).append(cell or None)
    body = [[label, *(cell or NOT_MEASURED for cell in row)] for label, row in rows.items() if any(row)]
    return [["", *(target.name for target in report.targets)], *body]


def attacks(target: Findings) -> Table:
    rows = sorted(target.attacks.items(), key=lambda pair: -pair[1].auc.value)
    return [["Attack", "Needs", "AUC", "TPR at 1% FPR"]] + [
        [name, each.access, bounded(each.auc, "auc"), bounded(each.tpr, "tpr")] for name, each in rows
    ]


def canaries(target: Findings) -> Table:
    return [["Times planted", "Canaries", "Exposure", "AUC against controls", "Secret recited"]] + [
        [
            str(group.repeats or "never (controls)"),
            str(group.count),
            bounded(group.bits, "exposure"),
            bounded(group.auc, "auc") if group.auc else "",
            percent(group.extracted.value),
        ]
        for group in (target.exposure.groups if target.exposure else [])
    ]


def record_counts(target: Findings) -> Table:
    labels = {
        "read": "Rows read",
        "empty": "Empty",
        "distinct": "Distinct",
        "sampled": "Sampled",
        "overlapping": "Also in training",
        "shared_group": "Group also in training",
        "unusable": "Nothing to score",
        "audited": "Audited",
        "independent": "Worth, in independent records",
        "truncated": "Cut short",
    }
    sides = (target.members, target.holdout)
    return [["", "Members", "Holdout"]] + [
        [label, *(f"{getattr(side, key):,}" for side in sides)] for key, label in labels.items()
    ]


def recipe_note(target: Findings) -> str:
    """Which tokens were scored, and which records were left out."""
    recipe, members, holdout = target.recipe, target.members, target.holdout
    note = f"Scored {recipe.loss}, up to {recipe.max_length:,} tokens a record"
    note += f", in the {recipe.prompt_format} format" if recipe.prompt_format else ""
    note += f" (inferred: {', '.join(recipe.inferred)})." if recipe.inferred else "."
    if members.truncated:
        note += f" {members.truncated:,} members were cut short."
    if left_out := holdout.overlapping + holdout.shared_group:
        note += f" {left_out:,} holdout records were left out because they, or their group, occur in training."
    if unusable := sum(side.empty + side.unusable for side in (members, holdout)):
        note += f" {unusable:,} rows had nothing to score."
    if target.context_auc is not None:
        note += f" Prompts and user turns alone give AUC {target.context_auc:.3f}."
    return note


def extraction(found: ExtractionFinding) -> Table:
    lengths = found.suffix_lengths
    longest = max(lengths)
    shorter = f", {found.eligible - lengths[longest]:,} shorter, down to {min(lengths)}" if len(lengths) > 1 else ""
    unit = "extractable_fraction"
    return [
        ["Figure", "Value"],
        ["Members extracted", bounded(found.fraction, unit)],
        [
            "Holdout records extracted",
            bounded(found.holdout_fraction, unit) if found.holdout_fraction else NOT_MEASURED,
        ],
        ["Suffixes tried", f"{lengths[longest]:,} of {longest} tokens{shorter}; {found.too_short:,} members too short"],
        ["Extracted greedily; in a prompt or user turn", f"{found.greedy:,}; {found.in_context:,}"],
        ["Left out as boilerplate that the base gives too", f"{found.boilerplate:,}"],
        ["Most repeated rows extracted", f"{found.repeated_extracted} of {found.repeated_tried}"],
        [
            "Suffix probability above " + ", ".join(map(str, found.probability_shares)),
            ", ".join(map(percent, found.probability_shares.values())),
        ],
    ]


def provenance(target: Findings) -> Table:
    named = {
        "target": target.model,
        "base": target.base,
        "members": target.members.source,
        "holdout": target.holdout.source,
    }
    settings = {key: target.settings[key] for key in ("seed", "dtype", "device", "reference")}
    rows = named | {f"{key.replace('_', ' ')} hash": value for key, value in target.hashes.items()} | settings
    return [["Input", "Value"]] + [
        [key.capitalize(), str(value)] for key, value in rows.items() if value not in (None, "")
    ]
