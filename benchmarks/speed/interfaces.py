"""Whole audits as users start them, each in a new process and with its report."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.corpus import pieces, write_sides
from benchmarks.measuring import header, measure, row
from benchmarks.speed.features import write_canaries
from benchmarks.speed.scale import gate_silently
from benchmarks.speed.scoring import SMALL
from pandora_audit import Records
from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.run.policy import Flags
from pandora_audit.run.run import Run

# The library has no policy file, so this program makes the calls that the gates stand for.
LIBRARY = """
import tomllib, pandora_audit as p
policy = tomllib.load(open("pandora-audit.toml", "rb"))
keys = {key: policy.get(key) for key in ("members", "holdout", "canaries", "cache")}
audits = {name: p.Audit(folder, **keys) for name, folder in policy["targets"].items()}
for gate in policy["gates"]:
    given = {key: gate[key] for key in ("below", "attack", "than") if key in gate}
    limit = [given.pop("below")] if "below" in given else []
    check = {"leaks_less": "assert_leaks_less"}.get(gate["metric"], f"assert_{gate['metric']}_below")
    try:
        getattr(p, check)(audits["light"], *limit, **{k: audits[v] if k == "than" else v for k, v in given.items()})
    except p.GateError:
        pass
print("Privacy verdict")
"""
COMMANDS = {
    "pytest": ["-m", "pytest", "--privacy-audit", "--privacy-report=report"],
    "command line": ["-m", "pandora_audit", "run", "--report=report"],
    "library": ["-c", LIBRARY],
}
DEFAULT = [{"metric": each.metric} | each.model_dump(include={"below"}) for each in DEFAULT_GATES]
EVERY = [
    *DEFAULT,
    *({"metric": "auc", "attack": name, "below": 0.65} for name in ATTACKS),
    {"metric": "exposure", "below": 5.0},
    {"metric": "leaks_less", "attack": "ez_mia", "than": "memorised"},
]


def write_policy(args, folder, gates, scale=1.0):
    """`scale` multiplies every limit."""
    lines = ['members = "members.jsonl"', 'holdout = "holdout.jsonl"', 'cache = "cache"']
    targets = {"light": args.light}
    if gates is EVERY:
        lines.append(f"canaries = {json.dumps(write_canaries(folder).name)}")
        targets["memorised"] = args.memorised
    lines += ["[targets]", *(f"{name} = {json.dumps(str(path / 'model'))}" for name, path in targets.items())]
    for each in gates:
        scaled = each | {"target": "light"} | ({"below": each["below"] * scale} if "below" in each else {})
        lines += ["[[gates]]", *(f"{key} = {json.dumps(value)}" for key, value in scaled.items())]
    (folder / "pandora-audit.toml").write_text("\n".join(lines))


def timed_run(command, folder):
    run = partial(subprocess.run, [sys.executable, *command], cwd=folder, capture_output=True, text=True)
    timed = measure(run, children=True)
    if "Privacy verdict" not in timed.result.stdout:
        raise SystemExit(timed.result.stdout + timed.result.stderr)
    return timed


def interfaces(args, folder):
    header("Interface", "Gates", "Records a side", "First run s", "Repeat s", "New limits s", "GB")
    sides = [[row for row, _ in Records(args.light / f"{side}.jsonl").rows()] for side in ("members", "holdout")]
    cases = [*(("default", DEFAULT, records) for records in args.records), ("every feature", EVERY, min(args.records))]
    for label, gates, records in cases:
        for name, command in COMMANDS.items():
            here, runs = Path(tempfile.mkdtemp(dir=folder)), []
            write_sides(here, *(side[:records] for side in sides))
            for scale in (1, 1, 1.1):
                write_policy(args, here, gates, scale)
                runs.append(timed_run(command, here))
            row(name, label, records, *(run.seconds for run in runs), runs[0].gigabytes)


def default_audit(args, folder):
    """2,000 members and 1,000 holdout records of 128 tokens. The first run is in this process, to time its parts."""
    texts = pieces(args.corpora / "wikitext.jsonl", AutoTokenizer.from_pretrained(SMALL), 128)
    write_sides(folder, texts[0:3000:3] + texts[1:3000:3], texts[2:3000:3])
    write_policy(args, folder, DEFAULT)
    run = Run(Flags(folder))
    audit = run.audit("light")
    steps = {
        "scoring pass": audit.cohort,
        "update_trace": partial(audit.membership, "update_trace"),
        "all else": partial(gate_silently, run, folder / "report"),
    }
    found = {name: measure(step) for name, step in steps.items()}
    header(
        f"The default audit of {len(audit.readings[0].records):,} records", "Seconds", "Times the scoring pass", "GB"
    )
    whole, unit = sum(timed.seconds for timed in found.values()), found["scoring pass"].seconds
    for name, timed in found.items():
        row(name, timed.seconds, timed.seconds / unit, timed.gigabytes)
    row("the whole", whole, whole / unit, "")
    for name, command in COMMANDS.items():
        row(f"a repeat ({name})", timed_run(command, folder).seconds, "", "")
