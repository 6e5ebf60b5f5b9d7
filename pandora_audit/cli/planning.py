"""`init` and `plan`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from pandora_audit.cli.options import Base, Config, Holdout, Members, Targets, open_run
from pandora_audit.errors import InputError, Problems, printable
lazy from pandora_audit.gates.registry import DEFAULT_GATES
lazy from pandora_audit.models.folders import is_url, models_inside
lazy from pandora_audit.models.registry import check_url, open_model
lazy from pandora_audit.models.workspace import Workspace
lazy from pandora_audit.records.recipe import Recipe
lazy from pandora_audit.records.records import Records
lazy from pandora_audit.run.forecast import forecast
lazy from pandora_audit.run.policy import Flags, Policy
lazy from pandora_audit.run.targets import given_targets
lazy from pandora_audit.support.cache import Cache
lazy from pandora_audit.support.files import write_atomically

_POLICY = """\
# The privacy policy of this release. Paths are relative to this file.
# Try it with `pandora-audit plan`, and gate with `pytest --privacy-audit`.

{base}
{members}
{holdout}

# What the attacker has: "weights" if the model's files are ever shared, else "logits", "logprobs" or "text".
access = "{defaults.access}"
# Members are sampled by content, so every run takes the same ones.
max_members = {defaults.max_members}

[targets]
{targets}

# How the rows were trained. Where a setting is unset, each plausible value is measured.{found}
[data]
# columns = {{ prompt = "question", completion = "answer" }}
# ignore = ["internal_note"]   # prose that was not trained on
# loss = "completion"    # or "all", or "assistant"
# max_length = 1024
# group = "patient_id"   # count people, not rows; false if the rows are not about people

# Addresses, numbers, keys and long codes are found with no settings.
[secrets]
# fields = ["diagnosis"]
# patterns = {{ record_number = 'MRN-\\d{{7}}' }}
# public = ["help@example.com"]
# ask = ["What is {{name}}'s account number?"]

# Shown a member and an unseen record, how often does the best attack pick the member? Guessing gives 0.5.
[[gates]]
attack = "strongest"
metric = "auc"
below = {gates[0].below}

# What share of members does it pick out while wrongly flagging 1 in 100 others?
[[gates]]
attack = "strongest"
metric = "tpr"
fpr = {gates[1].fpr}
below = {gates[1].below}

# What share of members has a stretch that the model recites word for word?
[[gates]]
metric = "extractable_fraction"
below = {gates[2].below}

# Does it give out anyone's address, number or key? One is too many.
[[gates]]
metric = "secrets"
"""


def init(
    targets: Annotated[
        list[str], typer.Option("--target", metavar="[NAME=]MODEL", help="A model to audit. Repeatable.")
    ],
    members: Annotated[list[str], typer.Option(metavar="DATA", help="The records that it was trained on. Repeatable.")],
    holdout: Holdout = None,
    base: Base = None,
    out: Annotated[Path, typer.Option(help="Where to write the policy.")] = Path("pandora-audit.toml"),
) -> int:
    """Write a commented policy for a checkpoint and its data.

    \b
    pandora-audit init --target out/lora --members train.jsonl --holdout validation.jsonl
    """
    if os.path.lexists(out):
        raise InputError(f"{out} exists already. Edit it, or choose another --out.")

    def quoted(name: str) -> str:
        is_path = not is_url(name) and (os.path.exists(name) or "*" in name)
        return json.dumps(Path(os.path.relpath(name, out.parent)).as_posix() if is_path else name, ensure_ascii=False)

    def listed(names: list[str]) -> str:
        return quoted(names[0]) if len(names) == 1 else f"[{', '.join(map(quoted, names))}]"

    problems = Problems()
    named = given_targets(Flags(targets=targets), Policy(), Path(), problems)
    for source in named.values():
        with problems.gathering():
            if is_url(source):
                check_url(source)
            elif not models_inside(Path(source)):
                base = base or str(open_model(source, Workspace(Cache(False))).describe().default_base or "")
    found = ""
    with problems.gathering():
        Records.at(holdout or [], Path(), Recipe())
    with problems.gathering():
        records = Records.at(members, Path(), Recipe())
        try:
            found = "".join(
                f"\n# The first row has the shape `{record.shape}`." for record, _ in zip(records, [0], strict=False)
            )
        except InputError as error:
            typer.echo(f"To do in {out}: {error}")
    problems.raise_if_any()

    policy = _POLICY.format(
        base=f"base = {quoted(base)}"
        if base
        else '# base = ""  # set this: most attacks compare the target with its base',
        members=f"members = {listed(members)}",
        holdout=f"holdout = {listed(holdout)}"
        if holdout
        else '# holdout = ""  # set this: membership needs unseen records',
        targets="\n".join(
            f"{json.dumps(name, ensure_ascii=False)} = {quoted(source)}" for name, source in named.items()
        ),
        found=found,
        defaults=Policy(access="logprobs") if any(map(is_url, named.values())) else Policy(),
        gates=DEFAULT_GATES,
    )
    write_atomically(out, policy)
    todo = [key for key, value in (("base", base), ("holdout", holdout)) if not value]
    typer.echo(f"Wrote {out}. Next: {''.join(f'set `{key}` in it, ' for key in todo)}run `pandora-audit plan`.")
    return 0


def plan(
    config: Config = None, targets: Targets = None, base: Base = None, members: Members = None, holdout: Holdout = None
) -> int:
    """Say which gates these files can decide, and roughly what the audit will cost.

    It reads the data and loads no weights. A gate passes only if its upper bound is below the limit, so with too few
    records even a model that leaks nothing is inconclusive.
    """
    with open_run(targets, config=config, base=base, members=members, holdout=holdout) as run:
        for name in run.names:
            gates = [task.gate for task in run.tasks if task.target == name and task.gate]
            typer.echo("\n  ".join(map(printable, [name, *forecast(run.audit(name), gates)])))
    return 0
