"""The tables that the terminal, Markdown and HTML all show. The first row is the header."""

from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.gates.wording import AUC, BITS, SHARE, percent, row_list
from pandora_audit.reports.schema import ExtractionFinding, Findings, Report

Table = list[list[str]]
NOT_MEASURED = "not measured"


def clearance(target: Findings) -> str:
    """Returns what the target's gates allow, in a few words."""
    words = {"pass": "within limits for {}", "fail": "over a limit for {}", "inconclusive": "undecided for {}"}
    words["waived"] = "under a waiver for {}"
    uses = {"serving": target.clearance.serving, "publishing": target.clearance.publishing}
    if uses["serving"] == uses["publishing"]:
        uses = {"serving and for publishing": uses["serving"]}
    return "; ".join((words[each] if each else "not fully tested for {}").format(use) for use, each in uses.items())


def comparison(report: Report) -> Table:
    """Returns the targets side by side. Rows that no target has are left out."""
    rows: dict[str, list[str | None]] = {}
    for target in report.targets:
        extraction, loss = target.worst_extraction, target.holdout_loss
        cells = {
            "Model": target.method + (f", epoch {target.epoch:.3g}" if target.epoch else ""),
            "Holdout loss": loss
            and f"{loss:.3f}" + (f" (base {target.base_holdout_loss:.3f})" if target.base_holdout_loss else ""),
        }
        for access, weights in (("Served", False), ("Weights published", True)):
            for label, unit in (("AUC", AUC), ("TPR at 1% FPR", SHARE)):
                worst = target.worst("auc" if unit is AUC else "tpr", weights=weights)
                cells[f"{access}: {label}"] = worst and f"{unit.figure(worst[1].value)} ({worst[0]})"
        cells["Extractable"] = percent(extraction.fraction.value) if extraction else None
        cells["Secrets recited"] = f"{found.recited:,} of {found.tried:,}" if (found := target.secrets) else None
        cells["Canary exposure"] = BITS.figure(target.exposure.bits.value) if target.exposure else None
        cells["At these limits"] = clearance(target)
        for label, cell in cells.items():
            rows.setdefault(label, []).append(cell or None)
    body = [[label, *(cell or NOT_MEASURED for cell in row)] for label, row in rows.items() if any(row)]
    return [["", *(target.name for target in report.targets)], *body]


def attacks(target: Findings) -> Table:
    rows = [["Attack", "Needs", "AUC", "TPR at 1% FPR"]]
    for name, each in sorted(target.attacks.items(), key=lambda pair: -pair[1].auc.value):
        rows.append([name, each.access, AUC.bounded(each.auc), SHARE.bounded(each.tpr)])
        if (auc := each.auc_without_members) and (tpr := each.tpr_without_members):
            rows.append([f"{name}, knowing no members", each.access, AUC.bounded(auc), SHARE.bounded(tpr)])
    return rows


def canaries(target: Findings) -> Table:
    return [["Times planted", "Canaries", "Exposure", "AUC against controls", "Secret recited"]] + [
        [
            str(group.repeats or "never (controls)"),
            str(group.count),
            BITS.bounded(group.bits),
            AUC.bounded(group.auc) if group.auc else "",
            percent(group.extracted.value),
        ]
        for group in (target.exposure.groups if target.exposure else [])
    ]


def secrets(found: Secrets) -> Table:
    rows = [["Kind", "Tried", "Recited", "Most exposed"]]
    for kind in dict.fromkeys([*(each.kind for each in found.leaks), *found.tried_by_kind]):
        leaks = [each.rows[0] for each in found.leaks if each.kind == kind]
        rows.append([kind, f"{found.tried_by_kind.get(kind, 0):,}", f"{len(leaks):,}", row_list(leaks[:5])])
    return rows


def people(target: Findings) -> Table:
    return [["The person of", "Rows examined", "Secrets recited", "Rows recited", "Unseen rows that score as high"]] + [
        [
            row_list(each.rows),
            f"{each.rows_examined:,}",
            f"{each.secrets_recited:,}" if target.secrets else NOT_MEASURED,
            f"{each.rows_recited:,}" if target.extraction else NOT_MEASURED,
            NOT_MEASURED if each.outscored_by is None else percent(each.outscored_by),
        ]
        for each in target.people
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
    """Says which tokens were scored, and which records were left out."""
    recipe, members, holdout = target.recipe, target.members, target.holdout
    note = f"Scored {recipe}" + (f" (not stated: {', '.join(recipe.inferred)})." if recipe.inferred else ".")
    if members.truncated:
        note += f" That cuts {members.truncated:,} members short."
    if others := target.other_recipes:
        listed = f": {'; '.join(map(str, others))}" if len(others) <= 3 else ""
        note += f" Figures are the worst of that and {len(others)} more reading{'s' * (len(others) > 1)}{listed}."
    if left_out := holdout.overlapping + holdout.shared_group:
        note += f" {left_out:,} holdout records were left out because they, or their group, occur in training."
    if unusable := sum(side.empty + side.unusable for side in (members, holdout)):
        note += f" {unusable:,} rows had nothing to score."
    if target.context_auc is not None:
        note += f" Prompts and user turns alone give AUC {target.context_auc:.3f}."
    return note


def extraction(found: ExtractionFinding) -> Table:
    where = "at any stretch" if found.window == "any" else "at their start"
    return [
        ["Figure", "Value"],
        ["Members extracted", SHARE.bounded(found.fraction)],
        [
            "Holdout records extracted",
            SHARE.bounded(found.holdout_fraction) if found.holdout_fraction else NOT_MEASURED,
        ],
        [f"Members tried {where}; with too little to try", f"{found.eligible:,}; {found.too_short:,}"],
        ["Tokens in a suffix", f"{min(found.suffix_lengths)} to {max(found.suffix_lengths)}"],
        ["Extracted greedily; in a prompt or user turn", f"{found.greedy:,}; {found.in_context:,}"],
        ["Left out as boilerplate that the base gives too", f"{found.boilerplate:,}"],
        ["Most repeated rows and passages extracted", f"{found.repeated_extracted} of {found.repeated_tried}"],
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
