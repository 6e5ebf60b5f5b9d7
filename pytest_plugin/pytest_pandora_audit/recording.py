"""Puts what a test measured on its report, and keeps record text out of its failure."""

from collections.abc import Generator
from typing import Any

import pytest

from pandora_audit import Audit, AuditError, GateError
from pandora_audit.errors import printable
from pandora_audit.gates.verdict import GateResult
from pandora_audit.run.loop import Outcome, findings_of, listening
from pandora_audit.run.run import Run
from pytest_pandora_audit.fixtures import PARTS
from pytest_pandora_audit.gate_items import TASK_OUTCOME

OUTCOME = "privacy_outcome"
_FIXTURES = {*PARTS, "privacy_audit", "privacy_audits"}


class Recording:
    def __init__(self, run: Run, report_folder: str | None) -> None:
        self._run = run
        self._details = report_folder
        self._results: list[GateResult] = []
        self._audits: list[Audit] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with listening(self._hear):
            return (yield)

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
                problem = " ".join(map(str, error.args))
            elif report.failed and not isinstance(error, GateError):
                problem = f"The test {item.nodeid} failed."
        if results or problem or call.when == "call":
            try:
                findings = findings_of([*self._run.audits, *audits])
            except AuditError as broken:
                findings, problem = [], " ".join(map(str, broken.args))
            own = item.stash.get(TASK_OUTCOME, Outcome()) if call.when == "call" else Outcome()
            notes = [
                *own.notes,
                *self._run.notes,
                *(note for audit in [*self._run.audits, *audits] for note in audit.notices()),
            ]
            outcome = own.model_copy(
                update={"results": results, "findings": findings, "problem": problem, "notes": notes}
            )
            setattr(report, OUTCOME, outcome.model_dump_json())
        return report

    def _failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
        """Returns the failure with no arguments or locals, whatever `-l` says, since a fixture may hold raw records."""
        if isinstance(excinfo.value, GateError):
            details = f"\n      Details: {printable(self._details)}/report.html" if self._details else ""
            return f"{excinfo.value}{details}"
        if isinstance(excinfo.value, AuditError):
            return f"ERROR  {excinfo.value}"
        excinfo.traceback = (
            excinfo.traceback.filter(
                lambda entry: (
                    "pytest" not in entry.frame.f_globals.get("__name__", "") and "pluggy" not in str(entry.path)
                )
            )
            or excinfo.traceback[-1:]
        )
        return excinfo.getrepr(showlocals=False, funcargs=False, style="short")
