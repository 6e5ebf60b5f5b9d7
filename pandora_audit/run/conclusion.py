"""The end of a run: checks that no gate went missing, and writes the baseline and the report."""

import datetime
import os
from collections.abc import Iterable
from pathlib import Path

from pandora_audit.errors import InputError
from pandora_audit.gates.baseline import write_baseline
from pandora_audit.gates.verdict import GateResult, clearance_of, overall
from pandora_audit.reports.advice import next_steps
from pandora_audit.reports.html import render_html
from pandora_audit.reports.schema import Findings, Report
from pandora_audit.reports.text import render_markdown
from pandora_audit.run.loop import Outcome
from pandora_audit.run.run import Run
from pandora_audit.support.files import write_atomically
from pandora_audit.support.versions import versions

REPORT_FILES = ("report.json", "report.html", "report.md")


def clear_report(folder: Path) -> None:
    """Removes an old report. This is done first, so that a passing report never outlives a run that crashed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in REPORT_FILES:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from None


def conclude(run: Run, outcomes: Iterable[Outcome], folder: Path | None) -> Report:
    """Returns the run's report, and writes it to `folder`."""
    order = {task.id: index for index, task in enumerate(run.tasks)}
    outcomes = sorted(outcomes, key=lambda each: order.get(each.task or "", len(order)))
    done = {each.task for each in outcomes if each.results or each.baseline}
    problems = [each.problem for each in outcomes if each.problem]
    problems += [f"The gate {task} did not run." for task in order if task not in done]
    gates = [result for each in outcomes for result in each.results]
    targets: dict[str, Findings] = {}
    for findings in (findings for each in outcomes for findings in each.findings):
        targets[findings.name] = targets.get(findings.name, findings).with_more(findings)
    if not gates and not targets:
        problems.append("Nothing was audited.")
    if not gates:  # tests that judge figures in their own way still need a healthy audit
        problems += [f"{name}: {c.detail} {c.fix}" for name, each in targets.items() for c in each.health if not c.ok]
    try:
        if run.flags.update_baseline and not problems:
            write_baseline(run.baseline_path, {k: v for each in outcomes for k, v in each.baseline.items()})
        elif run.flags.update_baseline:
            problems.append("The baseline was not written, because the run was incomplete.")
        report = _report(gates, targets.values(), problems)
        _publish(report, folder)
    except OSError as error:
        report = _report(gates, targets.values(), [*problems, f"Cannot write the run's files: {error.strerror}."])
        if folder and folder.is_dir():
            clear_report(folder)
    return report


def _report(gates: list[GateResult], findings: Iterable[Findings], problems: list[str]) -> Report:
    targets = []
    for each in findings:
        clearance = clearance_of([gate for gate in gates if gate.target == each.name], complete=not problems)
        targets.append(each.model_copy(update={"clearance": clearance}))
    return Report(
        verdict=overall([*(gate.verdict for gate in gates), "inconclusive" if problems else "pass"]),
        gates=gates,
        problems=list(dict.fromkeys(problems)),
        targets=targets,
        next_steps=next_steps(targets),
        created=datetime.datetime.now(datetime.UTC).replace(microsecond=0),
        versions=versions(),
    )


def _publish(report: Report, folder: Path | None) -> None:
    markdown = render_markdown(report)
    if folder:
        contents = (report.model_dump_json(indent=1), render_html(report), markdown)
        for name, content in zip(REPORT_FILES, contents, strict=True):
            write_atomically(folder / name, content)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write(markdown)
