"""A small file, fit for git, from which a later run can be compared record by record.

A paired test needs each record's standing, but a file in git must not tell anyone which texts were members. So it keeps
one byte for each record and attack, no labels, and no hash that can be looked up: see `pairing`.
"""

import base64
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pandora_audit.attacks.registry import STRONGEST
from pandora_audit.audit.health import attack_checks
from pandora_audit.audit.results import AuditedRecords, Membership, Request, Results
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.extraction.options import ExtractionOptions, WindowKind
from pandora_audit.extraction.results import Extraction
from pandora_audit.gates import pairing
from pandora_audit.stats.estimate import Ints
from pandora_audit.stats.roc import share_outranked
from pandora_audit.support.files import digest, write_atomically
from pandora_audit.support.settings import Settings

DEFAULT_BASELINE = "privacy-baseline.json"
REQUEST = Request(STRONGEST, extraction=ExtractionOptions())
"""The measurements that a baseline keeps."""
TOO_SHORT = 2


class AttackEntry(Settings):
    auc: float
    tpr: float
    places: str


class BaselineEntry(Settings):
    sample: str | None = None
    """In format 1, the fingerprint of the only sample that it compares with."""
    members: int
    holdout: int
    attacks: dict[str, AttackEntry]
    extractable_fraction: float | None
    extracted: str
    locks: str | None = None
    tags: str | None = None
    window: WindowKind = "start"
    stacked: bool = False
    """Whether `ensemble` stacked other attacks. The first release's did not, and it had no `mimic`."""
    settings: dict[str, Any] | None = None
    """The settings that decide the figures. The first release did not record them."""


class Baseline(Settings):
    format: Literal[1, 2]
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
    write_atomically(path, Baseline(format=2, targets=targets).model_dump_json(indent=1, exclude_unset=True) + "\n")


def entry_of(results: Results) -> BaselineEntry:
    strongest, extraction, records = results.membership, results.extraction, results.records
    assert strongest
    assert extraction
    if failed := [check.name for check in [*results.health, *attack_checks(strongest)] if not check.ok]:
        raise NotMeasurableError(
            f"No baseline is written from an audit that fails a health check: {', '.join(failed)}."
        )
    key, locks = pairing.lock(hashes := record_hashes(records))
    tags = pairing.tags(hashes, key)
    order = sorted(range(len(tags)), key=tags.__getitem__)
    return BaselineEntry(
        members=len(records.members.names),
        holdout=len(records.holdout.names),
        attacks={
            name: AttackEntry(
                auc=round(max(reading.auc.value for reading in each.comparable), 4),
                tpr=round(each.tpr().value, 4),
                places=pack(levels(each)[order]),
            )
            for name, each in strongest.attacks.items()
        },
        locks=pack(np.frombuffer(locks, np.uint8)),
        tags=pack(np.frombuffer(b"".join(sorted(tags)), np.uint8)),
        extractable_fraction=round(extraction.fraction.value, 4) if extraction.members else None,
        extracted=pack(extracted(extraction, records)[order]),
        window=extraction.window,
        stacked=True,
        settings=settings_of(results),
    )


def settings_of(results: Results) -> dict[str, Any]:
    recipe = {key: results.settings["data"][key] or None for key in ("loss", "max_length", "prompt_format", "group")}
    return {"reference": results.hashes.get("reference"), "attacks": digest(results.settings["attacks"]), **recipe}


def record_hashes(records: AuditedRecords) -> list[bytes]:
    """Returns those of the members and then of the holdout, which is the order of `levels` and `extracted` too."""
    return [bytes.fromhex(each) for each in records.members.hashes + records.holdout.hashes]


def levels(attack: Membership) -> Ints:
    """Returns each record's rank among all as one byte: 0 for the highest, and finest near the top."""
    roc = max(attack.comparable, key=lambda each: each.auc.value).roc
    scores = np.concatenate([roc.members, roc.holdout])
    return np.asarray(256 * np.sqrt(1 - share_outranked(scores, scores)), np.int64)


def extracted(extraction: Extraction, records: AuditedRecords) -> Ints:
    """Returns 1 for a record that was extracted, 0 for one that was not, and `TOO_SHORT` for one that was not tried."""
    sides = (extraction.members, records.members), (extraction.holdout, records.holdout)
    found = []
    for attempts, side in sides:
        by_name = {attempt.name: int(attempt.extracted) for attempt in attempts}
        found += [by_name.get(name, TOO_SHORT) for name in side.names]
    return np.array(found)


def pack(values: Ints) -> str:
    return base64.b64encode(zlib.compress(values.astype(np.uint8).tobytes(), 9)).decode()


def unpack(text: str, count: int | None, path: str) -> Ints:
    """Returns so many bytes, or with no `count` any number up to a megabyte."""
    try:
        values = zlib.decompressobj().decompress(base64.b64decode(text), (count or 1 << 20) + 1)
    except ValueError, zlib.error:
        values = b""
    if not values or count not in (None, len(values)):
        raise NotMeasurableError(f"The baseline {path} is damaged. Restore it, or write a new one.")
    return np.frombuffer(values, np.uint8)
