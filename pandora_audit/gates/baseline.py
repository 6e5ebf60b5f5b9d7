"""A small file, fit for git, from which a later run can be compared record by record.

A paired test needs each record's standing, but a file in git must not tell anyone which texts were members. So it keeps
one byte a record and no names or hashes of records, in an order that only someone with the whole sample can work out.
"""

import base64
import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pandora_audit.attacks.registry import STRONGEST
from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import AuditedRecords, Membership, Request, Results
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.extraction.options import ExtractionOptions, WindowKind
from pandora_audit.extraction.results import Extraction
from pandora_audit.stats.estimate import Estimate, Ints
from pandora_audit.stats.paired import auc_change, fraction_change, tpr_change
from pandora_audit.stats.roc import DEFAULT_FPR, Roc
from pandora_audit.support.files import digest, write_atomically
from pandora_audit.support.settings import Settings

DEFAULT_BASELINE = "privacy-baseline.json"
REQUEST = Request(STRONGEST, extraction=ExtractionOptions())
"""The measurements that a baseline keeps."""
_EXACT_PLACES = 128  # the rest of a byte's range is spread evenly over the remaining places
_TOO_SHORT = 2
_BEFORE_STACKING: dict[str, dict[str, Any]] = {"ensemble": {}, "update_trace": {"adaptive": False}}
_SINCE_STACKING = ("mimic", "served_ensemble")


class AttackEntry(Settings):
    auc: float
    tpr: float
    places: str


class BaselineEntry(Settings):
    sample: str
    members: int
    holdout: int
    attacks: dict[str, AttackEntry]
    extractable_fraction: float | None
    extracted: str
    window: WindowKind = "start"
    stacked: bool = False
    """Whether `ensemble` stacked other attacks. The first release's did not, and it had no `mimic`."""
    settings: dict[str, Any] | None = None
    """The settings that decide the figures. The first release did not record them."""


class Baseline(Settings):
    format: Literal[1]
    targets: dict[str, BaselineEntry]

    @classmethod
    def read(cls, path: str) -> Baseline:
        try:
            return cls.parse(json.loads(Path(path).read_bytes()), path)
        except FileNotFoundError:
            raise NotMeasurableError(
                f"There is no baseline at {path}. Write one with --privacy-update-baseline."
            ) from None
        except (OSError, ValueError) as error:
            # An unknown key is not named, since the file may be the user's data.
            reason = (
                "its `format` or its fields are not those of a baseline"
                if isinstance(error, InputError)
                else type(error).__name__
            )
            raise NotMeasurableError(f"The baseline {path} cannot be read: {reason}.") from None


def entries_to_keep(path: Path) -> dict[str, BaselineEntry]:
    """Returns the entries of the baseline that is about to be written. Raises if some other file is in its place."""
    try:
        return Baseline.read(str(path)).targets if os.path.lexists(path) else {}
    except NotMeasurableError:
        raise InputError(
            f"{path} is not a baseline that we can read, so we will not overwrite it. Name another file, or remove it."
        ) from None


def write_baseline(path: Path, entries: Mapping[str, BaselineEntry]) -> None:
    """Writes these entries. Targets that this run did not audit keep theirs."""
    targets = dict(sorted({**entries_to_keep(path), **entries}.items()))
    write_atomically(path, Baseline(format=1, targets=targets).model_dump_json(indent=1) + "\n")


def entry_of(results: Results) -> BaselineEntry:
    strongest, extraction, records = results.membership, results.extraction, results.records
    assert strongest
    assert extraction
    if failed := [check.name for check in [*results.health, *attack_checks(strongest)] if not check.ok]:
        raise NotMeasurableError(
            f"No baseline is written from an audit that fails a health check: {', '.join(failed)}."
        )
    return BaselineEntry(
        sample=records.fingerprint,
        members=len(records.members.names),
        holdout=len(records.holdout.names),
        attacks={
            name: AttackEntry(auc=round(each.auc.value, 4), tpr=round(each.tpr().value, 4), places=_pack(_places(each)))
            for name, each in strongest.attacks.items()
        },
        extractable_fraction=round(extraction.fraction.value, 4) if extraction.members else None,
        extracted=_pack(_extracted(extraction, records)),
        window=extraction.window,
        stacked=True,
        settings=_settings(results),
    )


def request_for(path: str) -> Request:
    """Returns the measurements that a comparison with this baseline takes."""
    try:
        entries = Baseline.read(path).targets.values()
    except NotMeasurableError:  # `changes_since` says why
        return REQUEST
    start_window = any(entry.window == "start" for entry in entries)
    variants = {} if all(entry.stacked for entry in entries) else _BEFORE_STACKING
    return replace(REQUEST, start_window=start_window, variants=variants)


def changes_since(path: str, results: Results) -> dict[str, Estimate]:
    """Returns this audit's figures minus the baseline's, by name."""
    targets = Baseline.read(path).targets
    entry = targets.get(results.name)
    if entry is None:
        raise NotMeasurableError(
            f"The baseline {path} has no target named {results.name}. It has {', '.join(targets)}. "
            "Give the model the same name in each release, as in NAME=MODEL."
        )
    records = results.records
    extraction = results.start_window if entry.window == "start" else results.extraction
    assert results.membership
    assert extraction
    if entry.sample != records.fingerprint:
        raise NotMeasurableError(
            f"The baseline {path} was measured on other records, so the two are not comparable. Use the same data, "
            "`seed` and `max_members`, or write a new baseline."
        )
    if changed := [key for key, value in _settings(results).items() if (entry.settings or {}).get(key, value) != value]:
        raise NotMeasurableError(
            f"The baseline {path} was measured with another `{changed[0]}`, so the two are not comparable. Use the "
            "same settings, or write a new baseline."
        )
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
    changes = {}
    for name, result in attacks.items():
        places = _places(result)
        new, old = (_curve(each, records) for each in (places, _unpack(entry.attacks[name].places, len(places), path)))
        changes[f"{name} AUC"] = auc_change(new, old)
        changes[f"{name} TPR at 1% FPR"] = tpr_change(DEFAULT_FPR)(new, old, 0.05)
    now = _extracted(extraction, records)
    before = _unpack(entry.extracted, len(now), path)
    if (eligible := now != _TOO_SHORT).any():
        groups = np.array(records.members.groups)[records.members.shuffle]
        changes["extractable fraction"] = fraction_change(now[eligible] == 1, before[eligible] == 1, groups[eligible])
    return changes


def _settings(results: Results) -> dict[str, Any]:
    recipe = {key: results.settings["data"][key] or None for key in ("loss", "max_length", "prompt_format", "group")}
    return {"reference": results.hashes.get("reference"), "attacks": digest(results.settings["attacks"]), **recipe}


def _places(attack: Membership) -> Ints:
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


def _extracted(extraction: Extraction, records: AuditedRecords) -> Ints:
    by_name = {attempt.name: int(attempt.extracted) for attempt in extraction.members}
    return np.array([by_name.get(records.members.names[place], _TOO_SHORT) for place in records.members.shuffle])


def _pack(values: Ints) -> str:
    return base64.b64encode(zlib.compress(values.astype(np.uint8).tobytes(), 9)).decode()


def _unpack(text: str, count: int, path: str) -> Ints:
    try:
        values = zlib.decompressobj().decompress(base64.b64decode(text), count + 1)
    except ValueError, zlib.error:
        values = b""
    if len(values) != count:
        raise NotMeasurableError(f"The baseline {path} is damaged. Restore it, or write a new one.")
    return np.frombuffer(values, np.uint8)
