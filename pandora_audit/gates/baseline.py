"""A small file, fit for git, from which a later run can be compared record by record.

A paired test needs each record's standing, but a file in git must not tell anyone which texts were members. So it keeps
one byte a record and no names or hashes of records, in an order that only someone with the whole sample can work out.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from pandora_audit.audit import Audit
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.gates.gate import DEFAULT_FPR
from pandora_audit.health import attack_checks
from pandora_audit.results import Cohort, Extraction, Membership
from pandora_audit.stats.estimate import Estimate, Ints
from pandora_audit.stats.paired import auc_change, fraction_change, tpr_change
from pandora_audit.stats.roc import Roc
from pandora_audit.support.files import write_atomically
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.settings import Settings

DEFAULT_BASELINE = "privacy-baseline.json"
_EXACT_PLACES = 128  # the rest of a byte's range is spread evenly over the remaining places
_TOO_SHORT = 2


class AttackEntry(Settings):
    auc: float
    tpr: float
    places: str


class Entry(Settings):
    sample: str
    members: int
    holdout: int
    attacks: dict[str, AttackEntry]
    extractable_fraction: float | None
    extracted: str


class Baseline(Settings):
    format: Literal[1]
    targets: dict[str, Entry]

    @classmethod
    def read(cls, path: str) -> "Baseline":
        try:
            return cls.parse(json.loads(Path(path).read_bytes()), path)
        except FileNotFoundError:
            raise NotMeasurableError(
                f"There is no baseline at {path}. Write one with --privacy-update-baseline."
            ) from None
        except (OSError, ValueError) as error:
            reason = error if isinstance(error, InputError) else type(error).__name__
            raise NotMeasurableError(f"The baseline {path} cannot be read: {reason}") from None


def write_baseline(path: Path, entries: Mapping[str, Entry]) -> None:
    """Targets that this run did not audit keep their entries."""
    try:
        kept = Baseline.read(str(path)).targets
    except NotMeasurableError:
        kept = {}
    targets = dict(sorted({**kept, **entries}.items()))
    write_atomically(path, Baseline(format=1, targets=targets).model_dump_json(indent=1) + "\n")


@guarded
def record_entry(audit: Audit) -> Entry:
    strongest, extraction, cohort = audit.membership(), audit.extraction(), audit.cohort()
    if failed := [check.name for check in [*audit.health(), *attack_checks(strongest)] if not check.ok]:
        raise NotMeasurableError(
            f"No baseline is written from an audit that fails a health check: {', '.join(failed)}."
        )
    return Entry(
        sample=cohort.fingerprint,
        members=len(cohort.members.names),
        holdout=len(cohort.holdout.names),
        attacks={
            name: AttackEntry(auc=round(each.auc.value, 4), tpr=round(each.tpr().value, 4), places=_pack(_places(each)))
            for name, each in strongest.attacks.items()
        },
        extractable_fraction=round(extraction.fraction.value, 4) if extraction.members else None,
        extracted=_pack(_extracted(extraction, cohort)),
    )


def changes_since(path: str, audit: Audit) -> dict[str, Estimate]:
    """This audit minus the baseline, for each figure by name."""
    targets = Baseline.read(path).targets
    entry = next(iter(targets.values())) if len(targets) == 1 else targets.get(audit.name)
    if entry is None:
        raise NotMeasurableError(f"The baseline {path} has no target named {audit.name}. It has {', '.join(targets)}.")
    cohort = audit.cohort()
    if entry.sample != cohort.fingerprint:
        raise NotMeasurableError(
            f"The baseline {path} was measured on other records, so the two are not comparable. Use the same data, "
            "`seed` and `max_members`, or write a new baseline."
        )
    attacks = audit.membership().attacks
    if attacks.keys() != entry.attacks.keys():
        differing = ", ".join(sorted(attacks.keys() ^ entry.attacks.keys()))
        raise NotMeasurableError(
            f"The baseline {path} was measured with other attacks ({differing}), so the two are not comparable. Use "
            "the same `access`, or write a new baseline."
        )
    changes = {}
    for name, result in attacks.items():
        places = _places(result)
        new, old = (_curve(each, cohort) for each in (places, _unpack(entry.attacks[name].places, len(places), path)))
        changes[f"{name} AUC"] = auc_change(new, old)
        changes[f"{name} TPR at 1% FPR"] = tpr_change(DEFAULT_FPR)(new, old, 0.05)
    now = _extracted(audit.extraction(), cohort)
    before = _unpack(entry.extracted, len(now), path)
    if (eligible := now != _TOO_SHORT).any():
        groups = np.array(cohort.members.groups)[cohort.members.shuffle]
        changes["extractable fraction"] = fraction_change(now[eligible] == 1, before[eligible] == 1, groups[eligible])
    return changes


def _places(result: Membership) -> Ints:
    """For each record, how many holdout records score higher: exactly near the top, where a low FPR looks."""
    members, holdout = result.roc.ranks
    shuffled = np.concatenate([members[result.cohort.members.shuffle], holdout[result.cohort.holdout.shuffle]])
    above = np.searchsorted(np.sort(holdout), shuffled)
    coarse = _EXACT_PLACES + (above - _EXACT_PLACES) * (256 - _EXACT_PLACES) // max(
        len(holdout) + 1 - _EXACT_PLACES, 128
    )
    return np.where(above < _EXACT_PLACES, above, coarse)


def _curve(places: Ints, cohort: Cohort) -> Roc:
    members, holdout = np.split(places.astype(np.float64), [len(cohort.members.names)])
    groups = (np.array(side.groups)[side.shuffle] for side in (cohort.members, cohort.holdout))
    # A member at an exact place lies just above the holdout record of that place.
    return Roc(0.5 * (members < _EXACT_PLACES) - members, -holdout, next(groups), next(groups))


def _extracted(extraction: Extraction, cohort: Cohort) -> Ints:
    by_name = {attempt.name: int(attempt.extracted) for attempt in extraction.members}
    return np.array([by_name.get(cohort.members.names[place], _TOO_SHORT) for place in cohort.members.shuffle])


def _pack(values: Ints) -> str:
    return base64.b64encode(zlib.compress(values.astype(np.uint8).tobytes(), 9)).decode()


def _unpack(text: str, count: int, path: str) -> Ints:
    try:
        values = zlib.decompressobj().decompress(base64.b64decode(text), count + 1)
    except (ValueError, zlib.error):
        values = b""
    if len(values) != count:
        raise NotMeasurableError(f"The baseline {path} is damaged. Restore it, or write a new one.")
    return np.frombuffer(values, np.uint8)
