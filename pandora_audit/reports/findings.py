"""Turns an audit's results into the figures and curves of a report."""

import numpy as np

from pandora_audit.audit.results import Membership, Results, Strongest
from pandora_audit.canaries.results import Exposure
from pandora_audit.extraction.results import Extraction
from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.reports.risk import people_at_risk
from pandora_audit.reports.schema import AttackFinding, Curve, ExtractionFinding, Findings, Histogram
from pandora_audit.stats.estimate import Floats, largest
from pandora_audit.stats.roc import DEFAULT_FPR

_EXPOSED_ROWS = 10
_BINS = 24


def describe(results: Results) -> Findings:
    records, measured, model = results.records, results.measured, results.description
    strongest, exposure, secrets = map(measured.get, ("strongest", "exposure", "secrets"))
    return Findings(
        name=results.name,
        model=results.model,
        base=results.base,
        method=model.method,
        lora_rank=model.lora_rank,
        epoch=model.epoch,
        access=results.access,
        members=records.members.counts,
        holdout=records.holdout.counts,
        member_loss=records.members.loss,
        holdout_loss=records.holdout.loss,
        base_holdout_loss=records.holdout.base_loss,
        context_auc=records.context_auc,
        recipe=records.recipe,
        other_recipes=[each.recipe for each in results.readings.each[1:]],
        coverage=results.readings.coverage,
        health=results.health,
        strongest_set=[*strongest.results, *strongest.not_run] if isinstance(strongest, Strongest) else [],
        attacks={name: _attack(each) for name, each in measured.items() if type(each) is Membership},
        extraction={
            name: _extraction(each) for name, each in measured.items() if isinstance(each, Extraction) and each.members
        },
        exposure=exposure if isinstance(exposure, Exposure) else None,
        secrets=secrets if isinstance(secrets, Secrets) else None,
        people=people_at_risk(results),
        distilled=model.distilled is not None,
        generated_text=bool(model.distilled and model.distilled.generated),
        cleaned=results.cleaned,
        hashes=results.hashes,
        settings=results.settings
        | {"dtype": model.dtype, "quantization": model.quantization, "device": records.device},
    )


def _attack(overall: Membership) -> AttackFinding:
    result = max(overall.readings, key=lambda each: each.tpr().value)
    fprs = np.geomspace(min(0.01, max(1 / len(result.holdout_scores), 1e-4)), 1, 40)
    tpr, low, high = (each.round(5).tolist() for each in result.roc.band(fprs))
    scores = np.concatenate([result.member_scores, result.holdout_scores])
    edges = np.histogram_bin_edges(scores, _BINS, tuple(np.quantile(scores, [0.002, 0.998])))
    without_members = [each.without_members for each in overall.readings if each.without_members]
    return AttackFinding(
        access=overall.access,
        auc=overall.auc,
        tpr=overall.tpr(),
        curve=Curve(fpr=fprs.round(6).tolist(), tpr=tpr, low=low, high=high),
        histogram=Histogram(
            edges=edges.tolist(),
            members=_shares(result.member_scores, edges, len(result.member_scores)),
            holdout=_shares(result.holdout_scores, edges, len(result.holdout_scores)),
        ),
        most_exposed=result.most_exposed(_EXPOSED_ROWS),
        weights_read=result.weights_read,
        auc_without_members=largest(roc.auc for roc in without_members) if without_members else None,
        tpr_without_members=largest(roc.tpr(DEFAULT_FPR) for roc in without_members) if without_members else None,
    )


def _extraction(found: Extraction) -> ExtractionFinding:
    edges = np.linspace(-6, 0, 13)
    members, holdout = (
        _shares(np.log10([each.probability for each in side if each.probability > 0]), edges, len(side))
        for side in (found.members, found.holdout)
    )
    hits = [each for each in found.members if each.extracted]
    return ExtractionFinding(
        fraction=found.fraction,
        holdout_fraction=found.holdout_fraction,
        eligible=len(found.members),
        too_short=found.too_short,
        greedy=sum(each.greedy for each in hits),
        boilerplate=sum(each.boilerplate for each in found.members),
        in_context=sum(each.in_context for each in hits),
        suffix_lengths=found.windows,
        probability_shares={level: found.share_above(level) for level in (0.1, 0.05, 0.01, 0.001)},
        hit_chance=found.hit_chance(found.generations),
        histogram=Histogram(edges=edges.tolist(), members=members, holdout=holdout),
        repeated_tried=len(found.repeated),
        repeated_extracted=sum(each.extracted for each in found.repeated),
        most_exposed=found.most_exposed(_EXPOSED_ROWS),
        window=found.window,
        repeated_not_tried=found.repeated_not_tried,
    )


def _shares(values: Floats, edges: Floats, total: int) -> list[float]:
    return list((np.histogram(values.clip(edges[0], edges[-1]), edges)[0] / max(total, 1)).round(5).tolist())
