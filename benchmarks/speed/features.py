"""Extraction, gradient norms and every other feature, through the library."""

from functools import partial

import numpy as np

from benchmarks import plain
from benchmarks.measuring import header, measure, row
from benchmarks.speed.scoring import EIGHT
from pandora_audit import Audit, assert_leaks_less
from pandora_audit.attacks.gradient_features import feature_set
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.canaries.canaries import CanaryFile
from pandora_audit.canaries.planting import PLAIN_TEMPLATE


def subject_audit(subject, records, **options):
    sides = {side: subject / f"{side}.jsonl" for side in ("members", "holdout")}
    defaults = {"target": subject / "model", "max_members": records, "max_holdout": records, "cache": False}
    return Audit(**sides, **defaults | options)


def write_canaries(folder):
    path = folder / "canaries.json"
    path.write_text(CanaryFile.generate(PLAIN_TEMPLATE, 24, (1, 4, 16), 0).model_dump_json())
    return path


def extraction(args, folder):
    """The gate from cold, against generating 20 suffixes for each record in one batch."""
    header("Extraction", "Plain s a record", "Ours s a record", "Ratio", "Extracted")
    for subject in (args.light, args.memorised):
        audit = subject_audit(subject, 100, max_holdout=1)
        fast = measure(partial(audit.extraction, window="start"))
        models = plain.load(audit.inputs.models.base.name, subject / "model"), plain.load(audit.inputs.models.base.name)
        sequences = [tokens.sequence for tokens in audit.readings[0].evidence.tokens if len(tokens.sequence) >= 100][:3]
        slow = measure(partial(list, map(partial(plain.generate_then_rank, *models), sequences)))
        theirs, ours = slow.seconds / len(sequences), fast.seconds / len(fast.result.members)
        row(subject.name, theirs, ours, f"{theirs / ours:.0f}x", f"{fast.result.fraction.value:.0%}")


def gradients(args, folder):
    """Against two plain passes. The plain fp32 norms are themselves inexact, so both are compared with fp64."""
    audit = subject_audit(args.light, 10)
    evidence = audit.readings[0].evidence
    model = plain.load(audit.inputs.models.base.name, args.light / "model").merge_and_unload()

    def theirs(records):
        return np.array([plain.gradient_norms(model, tokens.sequence).ravel() for tokens in records])

    fast, slow = measure(partial(feature_set, evidence, "all")), measure(partial(theirs, evidence.tokens))
    model.double()
    exact = theirs(evidence.tokens[:4])
    header("Gradient norms", "Seconds a record", "Ratio", "GB", "Largest relative gap to fp64")
    for name, timed, norms in (("plain", slow, slow.result), ("ours", fast, np.exp(fast.result))):
        gap = np.abs(norms[: len(exact)] / exact - 1).max()
        row(name, timed.seconds / len(norms), f"{slow.seconds / timed.seconds:.1f}x", timed.gigabytes, f"{gap:.0e}")


def features(args, folder):
    """Each feature in turn, so that one which shares work with an earlier one pays only for the rest."""
    header("Feature", "Records a side", "Seconds", "Times the scoring pass", "GB")
    for records in args.records:
        audit = subject_audit(args.light, records, canaries=write_canaries(folder))
        other = subject_audit(args.light, records, target=args.memorised / "model", base=audit.inputs.models.base)
        steps = {"scoring pass": audit.cohort, "the eight attacks": partial(list, map(audit.membership, EIGHT))}
        steps |= {name: partial(audit.membership, name) for name in ATTACKS if name not in EIGHT}
        steps |= {
            "extraction": audit.extraction,
            "secrets": audit.secrets,
            "health checks": audit.health,
            "canaries (128 references)": partial(audit.exposure, references=128),
            "a second candidate's scoring pass": other.cohort,
            "comparison": partial(compare, audit, other),
        }
        found = {}
        for name, step in steps.items():
            found[name] = timed = measure(step)
            row(name, records, timed.seconds, timed.seconds / found["scoring pass"].seconds, timed.gigabytes)


def compare(audit, other):
    try:
        assert_leaks_less(audit, than=other, attack="ez_mia", fpr=0.01)
    except AssertionError as error:
        return error
