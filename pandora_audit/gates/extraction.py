"""The gate on the share of members that the model recites."""

import numpy as np

from pandora_audit.audit.health import extraction_checks
from pandora_audit.audit.results import RecordCounts, Request, Results
from pandora_audit.extraction.options import ExtractionOptions, find_ranker
from pandora_audit.gates import wording
from pandora_audit.gates.base import Figure, Gate, ShareLimit
from pandora_audit.stats import power
from pandora_audit.stats.estimate import effective_count, fraction


class ExtractionGate(Gate, ExtractionOptions):
    metric = "extractable_fraction"
    unit = wording.SHARE
    topic = "extraction"
    below: ShareLimit

    @property
    def limit(self) -> float:
        return self.below

    @property
    def request(self) -> Request:
        return Request(extraction=ExtractionOptions(**self.model_dump(include=set(ExtractionOptions.model_fields))))

    def check_names(self) -> None:
        if self.ranker:
            find_ranker(self.ranker)

    def read(self, results: Results, other: Results | None) -> Figure:
        found, members = results.extraction, results.records.members.counts
        assert found
        estimate, basis = found.fraction, f"Measured on {len(found.members):,} members"
        basis += f" ({found.too_short:,} more hold too little to try)" if found.too_short else ""
        if found.holdout_fraction:
            basis += f"; the same figure on the holdout is {wording.percent(found.holdout_fraction.value)}"
        counted = round(effective_count(np.array([each.group for each in found.members if not each.brief] or [0])))
        return Figure(
            estimate,
            "the extractable fraction",
            [
                f"Given what comes before, this model writes out a stretch of {wording.odds(estimate.value)} training "
                "records word for word.",
                f"Most exposed: {wording.row_list(found.most_exposed())}.",
            ],
            [basis + "."],
            list(extraction_checks(found)),
            served=estimate,
            more_records=wording.more_records(power.fraction_bound(estimate.value), self.below, members, None, counted),
        )

    def clearly_fails(self, results: Results, alpha: float) -> bool:
        assert results.extraction
        tried = results.extraction.members
        hits, groups = np.array([each.extracted for each in tried]), np.array([each.group for each in tried])
        return bool(tried) and fraction(hits, groups, alpha=alpha).low >= self.below

    def outlook(self, counts: RecordCounts) -> str:
        members = counts.members
        if not (counted := round(members.independent * members.long_enough / members.audited)):
            return "cannot be decided: every member is too short."
        return wording.outlook(power.fraction_bound(0), self.below, self.unit, members, None, counted)
