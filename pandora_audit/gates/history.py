"""Compares an audit with its baseline, figure by figure, on the records that both hold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from pandora_audit.audit.results import Membership, Request, Results
from pandora_audit.errors import NotMeasurableError
from pandora_audit.extraction.results import Extraction
from pandora_audit.gates import baseline as baselines
from pandora_audit.gates import baseline_format_1, pairing
from pandora_audit.gates.baseline import REQUEST, TOO_SHORT, Baseline, BaselineEntry, unpack
from pandora_audit.stats.estimate import Estimate, Ints
from pandora_audit.stats.paired import auc_change, fraction_change, tpr_change
from pandora_audit.stats.roc import DEFAULT_FPR, Roc

_BEFORE_STACKING: dict[str, dict[str, Any]] = {"ensemble": {}, "update_trace": {"adaptive": False}}
_SINCE_STACKING = ("mimic", "served_ensemble")

AUC_MARGIN = 0.05
_LEAST_TPR_MARGIN, _TPR_DEVIATIONS = 0.05, 0.7
_LEAST_EXTRACTION_MARGIN, _EXTRACTION_DEVIATIONS, _FEWEST_RECORDS = 0.01, 0.3, 4


@dataclass(frozen=True)
class Rise:
    """One figure now minus the same figure in the baseline."""

    estimate: Estimate
    margin: float


@dataclass(frozen=True)
class Comparison:
    rises: dict[str, Rise]
    shared: int
    """How many records both hold."""


def request_for(path: str) -> Request:
    """Returns the measurements that a comparison with this baseline takes."""
    try:
        entries = Baseline.read(path).targets.values()
    except NotMeasurableError:  # `compare` says why
        return REQUEST
    start_window = any(entry.window == "start" for entry in entries)
    return replace(
        REQUEST, start_window=start_window, variants={} if all(each.stacked for each in entries) else _BEFORE_STACKING
    )


def compare(path: str, results: Results) -> Comparison:
    entry = _entry_for(path, results)
    extraction = results.start_window if entry.window == "start" else results.extraction
    assert extraction
    pairs = _SharedRecords(entry, results, path) if entry.tags else baseline_format_1.SameSample(entry, results, path)
    rises: dict[str, Rise] = {}
    for name, result in _attacks(entry, results, path).items():
        rises |= {f"{name} {figure}": rise for figure, rise in curve_rises(*pairs.curves(name, result)).items()}
    now, before, groups = pairs.extracted(extraction)
    if (eligible := now != TOO_SHORT).any():
        least = max(_LEAST_EXTRACTION_MARGIN, _FEWEST_RECORDS / eligible.sum())  # fewer can never be ruled out
        rises["extractable fraction"] = Rise(
            fraction_change(now[eligible] == 1, before[eligible] == 1, groups[eligible]),
            _share_margin(float((before[eligible] == 1).mean()), _EXTRACTION_DEVIATIONS, least),
        )
    return Comparison(rises, pairs.count)


def curve_rises(new: Roc, old: Roc) -> dict[str, Rise]:
    tpr_margin = _share_margin(old.tpr(DEFAULT_FPR).value, _TPR_DEVIATIONS, _LEAST_TPR_MARGIN)
    return {
        "AUC": Rise(auc_change(new, old), AUC_MARGIN),
        "TPR at 1% FPR": Rise(tpr_change(DEFAULT_FPR)(new, old, 0.05), tpr_margin),
    }


def _share_margin(share: float, deviations: float, least: float) -> float:
    """Returns the rise that shifting normal scores by so many standard deviations would bring.

    On that scale the noise between two runs is about the same at every share, where in points it is largest near 50%.
    """
    share = min(share, 0.5)  # a share that falls from near 100% has more room to rise again than it seems
    return max(least, float(special.ndtr(special.ndtri(share) + deviations)) - share)


def _entry_for(path: str, results: Results) -> BaselineEntry:
    targets = Baseline.read(path).targets
    if (entry := targets.get(results.name)) is None:
        raise NotMeasurableError(
            f"The baseline {path} has no target named {results.name}. It has {', '.join(targets)}. "
            "Give the model the same name in each release, as in NAME=MODEL."
        )
    settings = baselines.settings_of(results)
    if changed := [key for key, value in settings.items() if (entry.settings or {}).get(key, value) != value]:
        raise NotMeasurableError(
            f"The baseline {path} was measured with another `{changed[0]}`, so the two are not comparable. Use the "
            "same settings, or write a new baseline."
        )
    return entry


def _attacks(entry: BaselineEntry, results: Results, path: str) -> dict[str, Membership]:
    assert results.membership
    attacks = results.membership.attacks
    if not entry.stacked:
        attacks = {
            name: each for name, each in {**attacks, **results.variants}.items() if each.attack not in _SINCE_STACKING
        }
    if attacks.keys() != entry.attacks.keys():
        differing = ", ".join(sorted(attacks.keys() ^ entry.attacks.keys()))
        raise NotMeasurableError(
            f"The baseline {path} was measured with other attacks ({differing}), so the two are not comparable. Use "
            "the same `access`, or write a new baseline."
        )
    return attacks


class _SharedRecords:
    """Pairs by tags. The file has no labels, so each record is taken to be on the side that it is on now."""

    def __init__(self, entry: BaselineEntry, results: Results, path: str) -> None:
        assert entry.tags
        assert entry.locks
        self._entry, self._records, self._path = entry, results.records, path
        self._stored = entry.members + entry.holdout
        hashes, sides = baselines.record_hashes(results.records), (results.records.members, results.records.holdout)
        key = pairing.unlock(hashes, unpack(entry.locks, None, path).tobytes())
        old_tags = unpack(entry.tags, self._stored * pairing.TAG_BYTES, path).reshape(self._stored, -1)
        row_of = {tag.tobytes(): row for row, tag in enumerate(old_tags)}
        # In the file's order, so that the order of the rows changes nothing.
        pairs = sorted(
            (row_of[tag], now) for now, tag in enumerate(pairing.tags(hashes, key) if key else ()) if tag in row_of
        )
        self._old, self._new = np.array(pairs, np.int64).reshape(-1, 2).T
        self._is_member, self.count = self._new < len(sides[0].names), len(pairs)
        self._groups = np.concatenate([side.groups for side in sides])[self._new]
        if self._is_member.all() or not self._is_member.any():
            raise NotMeasurableError(
                f"The baseline {path} was measured mostly on other records, so the two are not comparable. Keep `seed` "
                "and `max_members`, and grow the data with `split --previous`. Or write a new baseline."
            )

    def curves(self, name: str, result: Membership) -> tuple[Roc, Roc]:
        stored = self._entry.attacks[name]
        old = self._curve(unpack(stored.places, self._stored, self._path)[self._old])
        if old.auc.value < stored.auc - max(0.02, 2 * (old.auc.value - old.auc.low)):
            raise NotMeasurableError(
                f"Records have changed sides since the baseline {self._path} was written, so the two are not "
                "comparable. Grow the data with `split --previous`, or write a new baseline."
            )
        return self._curve(baselines.levels(result)[self._new]), old

    def _curve(self, levels: Ints) -> Roc:
        members, scores = self._is_member, -levels.astype(np.float64)
        return Roc(scores[members], scores[~members], self._groups[members], self._groups[~members])

    def extracted(self, extraction: Extraction) -> tuple[Ints, Ints, Ints]:
        now = baselines.extracted(extraction, self._records)[self._new]
        before = unpack(self._entry.extracted, self._stored, self._path)[self._old]
        return now[self._is_member], before[self._is_member], self._groups[self._is_member]
