"""`run` and `compare`."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from pandora_audit.cli.options import Base, Config, Holdout, Members, NoCache, Report, Targets, open_run
from pandora_audit.errors import InputError, printable
lazy from pandora_audit.gates.comparison import ComparisonGate
lazy from pandora_audit.models.ranks import Ranks
lazy from pandora_audit.reports.folder import clear_report
lazy from pandora_audit.reports.text import render_terminal
lazy from pandora_audit.run.conclusion import conclude
lazy from pandora_audit.run.distributed import run_together
lazy from pandora_audit.run.loop import Outcome, Task, findings_of, run_task
lazy from pandora_audit.run.run import Run


def run(
    config: Config = None,
    targets: Targets = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
    report: Report = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="PATH", help="Also fail on a rise since this baseline.")
    ] = None,
    update_baseline: Annotated[bool, typer.Option("--update-baseline", help="Write the baseline instead.")] = False,
    no_cache: NoCache = False,
    fail_fast: Annotated[bool, typer.Option("--fail-fast", help="Stop at the first clear failure.")] = False,
) -> int:
    """Run the gates, as `pytest --privacy-audit` does.

    With no policy, the default gates run: the strongest attack's AUC below 0.65, its true-positive rate below 5% at
    1% false positives, under 1% of records extractable, and no secret recited. Under torchrun, ranks share the work.

    \b
    pandora-audit run --target out/lora --members train.jsonl --holdout validation.jsonl
    """
    together = int(os.environ.get("WORLD_SIZE", 1)) > 1
    folder = None if together and int(os.environ.get("RANK", 0)) else _cleared(report)
    flags: dict[str, Any] = {
        "base": base,
        "members": members,
        "holdout": holdout,
        "config": config,
        "cache": not no_cache,
    }
    flags |= {"baseline": baseline, "update_baseline": update_baseline, "fail_fast": fail_fast}
    if not together:
        with open_run(targets, **flags) as opened:
            return run_gates(opened, folder)

    with Ranks() as ranks, open_run(targets, ranks, **flags) as opened:
        return run_together(opened, ranks, lambda: run_gates(opened, folder))


def compare(
    candidate: Annotated[
        str, typer.Argument(help="The model that should leak less: a target's name, or [NAME=]MODEL.")
    ],
    other: Annotated[str, typer.Argument(help="The model to compare it with.")],
    config: Config = None,
    base: Base = None,
    members: Members = None,
    holdout: Holdout = None,
    fpr: Annotated[float | None, typer.Option(help="Compare true-positive rates at this FPR, instead of AUC.")] = None,
    report: Report = None,
    no_cache: NoCache = False,
) -> int:
    """Show two models side by side, and test whether the first leaks less.

    Both are measured on the same records, and it takes every attack on the first to lie clearly below the strongest on
    the second. Leaking less is not the same as being within limits: `run` decides that.

    \b
    pandora-audit compare out/lora out/full --base distilbert/distilgpt2 \\
        --members train.jsonl --holdout validation.jsonl
    """
    folder = _cleared(report)
    data: dict[str, Any] = {"base": base, "members": members, "holdout": holdout}
    with open_run([candidate, other], config=config, cache=not no_cache, gates=False, **data) as opened:
        if len(opened.names) != 2:
            raise InputError(f"Give two models. These folders hold {', '.join(opened.names)}.")
        first, second = opened.names
        opened.tasks = [Task("comparison", first, ComparisonGate.parse({"than": second, "fpr": fpr}, "compare"))]
        opened.notes.append(
            "Leaking less than another model is not being within limits: `pandora-audit run` decides that."
        )
        for name in opened.names:
            opened.audit(name).extraction()
            opened.audit(name).secrets()
        return run_gates(opened, folder)


def _cleared(report: str | None) -> Path | None:
    if report is None:
        return None
    clear_report(Path(report))
    return Path(report)


def run_gates(run: Run, folder: Path | None) -> int:
    """Runs every task, shows the report, and returns the exit status."""
    outcomes, audits = [], []
    for task in run.tasks:
        stop = run.early_stop(task.target, run.audit(task.target))
        outcomes.append(stop.outcome() if stop else run_task(task, run.audit))
        audits += [stop.audit] if stop else []
        if run.flags.fail_fast and any(result.verdict == "fail" for result in outcomes[-1].results):
            break
    report = conclude(run, [*outcomes, Outcome(findings=findings_of([*run.audits, *audits]))], folder)
    typer.echo("\n".join(render_terminal(report, details=True, width=shutil.get_terminal_size((120, 24)).columns)))
    if folder:
        typer.echo(printable(f"Details: {folder / 'report.html'}"))
    return int(report.blocks_release)
