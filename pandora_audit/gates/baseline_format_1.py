"""Reads a baseline's entry of format 1, whose bytes are in an order that only the very same sample gives."""

import numpy as np

from pandora_audit.audit.results import AuditedRecords, Membership, Results
from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.results import Extraction
from pandora_audit.gates.baseline import TOO_SHORT, BaselineEntry, unpack
from pandora_audit.stats.estimate import Ints
from pandora_audit.stats.roc import Roc

_EXACT_PLACES = 128  # the rest of a byte's range is spread evenly over the remaining places


class SameSample:
    def __init__(self, entry: BaselineEntry, results: Results, path: str) -> None:
        self._entry, self._records, self._path = entry, results.records, path
        self.count = entry.members + entry.holdout
        if entry.sample != results.records.fingerprint:
            raise NotMeasurableError(
                f"The baseline {path} was measured on other records, and its format 1 needs the same ones. Use the "
                "same data, `seed` and `max_members`, or write a new baseline, which will survive a change of rows."
            )

    def curves(self, name: str, result: Membership) -> tuple[Roc, Roc]:
        new = places_of(result)
        old = unpack(self._entry.attacks[name].places, len(new), self._path)
        return _curve(new, self._records), _curve(old, self._records)

    def extracted(self, extraction: Extraction) -> tuple[Ints, Ints, Ints]:
        now, members = extracted_members(extraction, self._records), self._records.members
        return now, unpack(self._entry.extracted, len(now), self._path), np.array(members.groups)[members.shuffle]


def places_of(attack: Membership) -> Ints:
    """Returns how many holdout records outscore each record: exactly near the top, where a low FPR looks."""
    result = max(attack.comparable, key=lambda each: each.auc.value)
    members, holdout = result.roc.ranks
    shuffled = np.concatenate([members[result.records.members.shuffle], holdout[result.records.holdout.shuffle]])
    above = np.searchsorted(np.sort(holdout), shuffled)
    coarse = _EXACT_PLACES + (above - _EXACT_PLACES) * (256 - _EXACT_PLACES) // max(
        len(holdout) + 1 - _EXACT_PLACES, 128
    )
    return np.where(above < _EXACT_PLACES, above, coarse)


def _curve(places: Ints, records: AuditedRecords) -> Roc:
    members, holdout = np.split(places.astype(np.float64), [len(records.members.names)])
    groups = (np.array(side.groups)[side.shuffle] for side in (records.members, records.holdout))
    # A member at an exact place lies just above the holdout record of that place.
    return Roc(0.5 * (members < _EXACT_PLACES) - members, -holdout, next(groups), next(groups))


def extracted_members(extraction: Extraction, records: AuditedRecords) -> Ints:
    by_name = {attempt.name: int(attempt.extracted) for attempt in extraction.members}
    return np.array([by_name.get(records.members.names[place], TOO_SHORT) for place in records.members.shuffle])
