"""Collects what a run measured, checks that no gate went missing, and closes with the report."""

import datetime
import os
from pathlib import Path

from pandora_audit.audit import Audit
from pandora_audit.errors import InputError
from pandora_audit.gates.baseline import Entry, write_baseline
from pandora_audit.gates.verdict import GateResult, Verdict, overall
from pandora_audit.inputs import versions
from pandora_audit.release import Release
from pandora_audit.reports.advice import next_steps
from pandora_audit.reports.findings import describe
from pandora_audit.reports.html import render_html
from pandora_audit.reports.schema import Findings, Report
from pandora_audit.reports.text import render_markdown
from pandora_audit.results import Stored
from pandora_audit.support.files import write_atomically

REPORT_FILES = ("report.json", "report.html", "report.md")


class Page(Stored):
    """What one test or one gate adds. It is plain JSON, so it can travel from an xdist worker."""

    duty: str | None = None
    results: list[GateResult] = []
    findings: list[Findings] = []
    baseline: dict[str, Entry] = {}
    problem: str | None = None


def findings_of(audits: list[Audit]) -> list[Findings]:
    return [describe(audit) for audit in dict.fromkeys(audits) if audit.measured]


def clear_report(folder: Path) -> None:
    """Done first, so that a passing report never outlives a run that crashed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in REPORT_FILES:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from None


class Ledger:
    def __init__(self, release: Release) -> None:
        self._release = release
        self._pages: list[Page] = []

    def add(self, page: Page) -> None:
        self._pages.append(page)

    def close(self, folder: Path | None) -> Report:
        order = {duty.id: place for place, duty in enumerate(self._release.duties)}
        pages = sorted(self._pages, key=lambda page: order.get(page.duty or "", len(order)))
        done = {page.duty for page in pages if page.results or page.baseline}
        problems = [page.problem for page in pages if page.problem]
        problems += [f"The gate {duty} did not run." for duty in order if duty not in done]
        gates = [result for page in pages for result in page.results]
        targets: dict[str, Findings] = {}
        for findings in (findings for page in pages for findings in page.findings):
            targets[findings.name] = (
                targets[findings.name].with_more(findings) if findings.name in targets else findings
            )
        if not gates and not targets:
            problems.append("Nothing was audited.")
        if not gates:  # tests that judge figures in their own way still need a healthy audit
            problems += [
                f"{name}: {c.detail} {c.fix}" for name, each in targets.items() for c in each.health if not c.ok
            ]

        def report() -> Report:
            verdicts: list[Verdict] = [gate.verdict for gate in gates]
            return Report(
                verdict=overall([*verdicts, "inconclusive" if problems else "pass"]),
                gates=gates,
                problems=list(dict.fromkeys(problems)),
                targets=list(targets.values()),
                next_steps=next_steps(gates, list(targets.values())),
                created=datetime.datetime.now(datetime.UTC).replace(microsecond=0),
                versions=versions(),
            )

        try:
            if self._release.flags.update_baseline and not problems:
                write_baseline(self._release.baseline_path, {k: v for page in pages for k, v in page.baseline.items()})
            elif self._release.flags.update_baseline:
                problems.append("The baseline was not written, because the run was incomplete.")
            _publish(report(), folder)
        except OSError as error:
            problems.append(f"Cannot write the run's files: {error.strerror}.")
            if folder and folder.is_dir():
                clear_report(folder)
        return report()


def _publish(report: Report, folder: Path | None) -> None:
    markdown = render_markdown(report)
    if folder:
        contents = (report.model_dump_json(indent=1), render_html(report), markdown)
        for name, content in zip(REPORT_FILES, contents, strict=True):
            write_atomically(folder / name, content)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            file.write(markdown)
