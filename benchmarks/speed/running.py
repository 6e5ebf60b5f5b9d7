"""Runs an audit as users start it, in a new process and with its report."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.measuring import measure
from pandora_audit.gates.registry import DEFAULT_GATES

# The library has no policy file, so this program makes the calls that the gates stand for.
_LIBRARY = """
import tomllib, pandora_audit as p
policy = tomllib.load(open("pandora-audit.toml", "rb"))
targets, gates = policy.pop("targets"), policy.pop("gates")
audits = {name: p.Audit(source, **policy) for name, source in targets.items()}
for gate in gates:
    given = {key: audits[gate[key]] if key == "than" else gate[key] for key in ("attack", "than") if key in gate}
    names = {"leaks_less": "assert_leaks_less", "secrets": "assert_no_secret_recited"}
    check = getattr(p, names.get(gate["metric"], f"assert_{gate['metric']}_below"))
    try:
        check(audits["target"], *[gate["below"]] if "below" in gate else [], **given)
    except p.GateError:
        pass
print("Privacy verdict")
"""
COMMAND_LINE = ["-m", "pandora_audit", "run", "--report=report"]
INTERFACES = {
    "pytest": ["-m", "pytest", "--privacy-audit", "--privacy-report=report"],
    "Command line": COMMAND_LINE,
    "Library": ["-c", _LIBRARY],
}
DEFAULT = [{"metric": each.metric} | each.model_dump(include={"below"}) for each in DEFAULT_GATES]


def write_policy(folder, target, gates=DEFAULT, **keys):
    """A dotted key, such as "data.group", goes into that table."""

    def lines(table):
        return [f"{key} = {json.dumps(value, default=str)}" for key, value in table.items()]

    usual = {"members": "members.jsonl", "holdout": "holdout.jsonl", "cache": "cache", "targets.target": target}
    tables = [line for gate in gates for line in ["[[gates]]", *lines(gate | {"target": "target"})]]
    (folder / "pandora-audit.toml").write_text("\n".join([*lines(usual | keys), *tables]))


def timed_run(arguments, folder, sign="Privacy verdict"):
    """Runs Python, whose output must hold `sign`."""
    run = partial(subprocess.run, [sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    timed = measure(run, children=True)
    if sign not in timed.result.stdout:
        raise SystemExit(timed.result.stdout + timed.result.stderr)
    return timed
