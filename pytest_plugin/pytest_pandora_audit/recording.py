"""Puts what a test measured on its report, and keeps record text out of its failure."""

from collections.abc import Generator
from typing import Any

import pytest

from pandora_audit import Audit, AuditError, GateError, assertions
from pandora_audit.gates.verdict import GateResult
from pandora_audit.ledger import Page, findings_of
from pandora_audit.release import Release
from pandora_audit.reports.text import printable
from pytest_pandora_audit.fixtures import PARTS
from pytest_pandora_audit.gate_items import BASELINE

PAGE = "privacy_page"
_FIXTURES = {*PARTS, "privacy_audit", "privacy_audits"}


class Recording:
    def __init__(self, config: pytest.Config, release: Release) -> None:
        self._release = release
        self._details = config.getoption("privacy_report")
        self._results: list[GateResult] = []
        self._audits: list[Audit] = []
        assertions.listeners.append(self._hear)
        config.add_cleanup(lambda: assertions.listeners.remove(self._hear))

    def _hear(self, result: GateResult, audits: list[Audit]) -> None:
        self._results.append(result)
        self._audits += audits

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        results, audits, self._results, self._audits = self._results, self._audits, [], []
        for result in results:
            figures = result.model_dump(
                include={"target", "attack", "metric", "fpr", "limit", "value", "low", "high", "verdict"}
            )
            item.user_properties += [(f"privacy_{key}", value) for key, value in figures.items() if value is not None]
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if not (results or _FIXTURES & {*getattr(item, "fixturenames", ())} or isinstance(error, AuditError)):
            return report

        problem = None
        if call.excinfo and not isinstance(report.longrepr, tuple):
            report.longrepr = self._failure(call.excinfo)
            if isinstance(error, AuditError) and report.failed:
                problem = str(error)
            elif report.failed and not isinstance(error, GateError):
                problem = f"The test {item.nodeid} failed."
        if results or problem or call.when == "call":
            duty = getattr(getattr(item, "callspec", None), "params", {}).get("privacy_duty")
            try:
                findings = findings_of([*self._release.audits, *audits])
            except AuditError as broken:
                findings, problem = [], str(broken)
            page = Page(
                duty=duty and duty.id,
                results=results,
                findings=findings,
                baseline=item.stash.get(BASELINE, {}),
                problem=problem,
            )
            setattr(report, PAGE, page.model_dump_json())
        return report

    def _failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
        """With no arguments and no locals, whatever `-l` and `--full-trace` say: a fixture may hold raw records."""
        if isinstance(excinfo.value, GateError):
            details = f"\n      Details: {self._details}/report.html" if self._details else ""
            return printable(f"{excinfo.value}{details}")
        if isinstance(excinfo.value, AuditError):
            return printable(f"ERROR  {excinfo.value}")
        excinfo.traceback = (
            excinfo.traceback.filter(
                lambda entry: (
                    "pytest" not in entry.frame.f_globals.get("__name__", "") and "pluggy" not in str(entry.path)
                )
            )
            or excinfo.traceback[-1:]
        )
        return excinfo.getrepr(showlocals=False, funcargs=False, style="short")
