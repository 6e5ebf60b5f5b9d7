"""`run` and `compare`."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pandora_audit.cli.options import Base, Config, Holdout, Members, NoCache, Report, Targets, open_release
from pandora_audit.errors import InputError, NotMeasurableError

if TYPE_CHECKING:
    from pandora_audit.release import Release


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
) -> int:
    """Run the gates, as `pytest --privacy-audit` does.

    With no policy, the default gates run: the strongest attack's AUC below 0.65, its true-positive rate below 5% at
    1% false positives, and under 1% of records extractable. Under torchrun, the ranks share the work.

    \b
    pandora-audit run --target out/lora --members train.jsonl --holdout validation.jsonl
    """
    together = int(os.environ.get("WORLD_SIZE", 1)) > 1
    folder = None if together and int(os.environ.get("RANK", 0)) else _cleared(report)
    data = {"base": base, "members": members, "holdout": holdout}
    release = open_release(
        targets, config=config, baseline=baseline, update_baseline=update_baseline, cache=not no_cache, **data
    )
    if together:
        from pandora_audit.distributed import run_together

        return run_together(release, lambda: gate(release, folder))
    return gate(release, folder)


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
    the second. Leaking less is not the same as being safe: `run` decides that.

    \b
    pandora-audit compare out/lora out/full --base distilbert/distilgpt2 \\
        --members train.jsonl --holdout validation.jsonl
    """
    from pandora_audit.gates.gate import Gate
    from pandora_audit.release import Duty

    folder = _cleared(report)
    data = {"base": base, "members": members, "holdout": holdout}
    release = open_release([candidate, other], config=config, cache=not no_cache, gates=False, **data)
    if len(release.names) != 2:
        raise InputError(f"Give two models. These folders hold {', '.join(release.names)}.")
    first, second = release.names
    release.duties = [
        Duty("comparison", first, Gate.parse({"metric": "leaks_less", "than": second, "fpr": fpr}, "compare"))
    ]
    for name in release.names:
        release.audit(name).extraction()
    return gate(release, folder)


def _cleared(report: str | None) -> Path | None:
    from pandora_audit.ledger import clear_report

    if report is None:
        return None
    clear_report(Path(report))
    return Path(report)


def gate(release: "Release", folder: Path | None) -> int:
    from pandora_audit.gates.baseline import record_entry
    from pandora_audit.gates.judging import judge
    from pandora_audit.ledger import Ledger, Page, findings_of
    from pandora_audit.reports.text import render_terminal

    ledger = Ledger(release)
    for duty in release.duties:
        audit = release.audit(duty.target)
        if duty.gate:
            other = release.audit(duty.gate.than) if duty.gate.than else None
            ledger.add(Page(duty=duty.id, results=[judge(duty.gate, audit, other)]))
            continue
        try:
            ledger.add(Page(duty=duty.id, baseline={duty.target: record_entry(audit)}))
        except NotMeasurableError as error:
            ledger.add(Page(problem=str(error)))
    ledger.add(Page(findings=findings_of(release.audits)))
    report = ledger.close(folder)
    typer.echo("\n".join(render_terminal(report, details=True, width=shutil.get_terminal_size((120, 24)).columns)))
    if folder:
        typer.echo(f"Details: {folder / 'report.html'}")
    return int(report.verdict != "pass")
