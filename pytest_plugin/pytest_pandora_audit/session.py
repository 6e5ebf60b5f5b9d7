"""A run under `--privacy-audit`: its set-up, and its verdict. Under xdist only the controller concludes it."""

import os
import tempfile
from pathlib import Path
from typing import Any

import pytest

from pandora_audit import AuditError
from pandora_audit.errors import printable
from pandora_audit.reports.folder import clear_report
from pandora_audit.reports.progress import Display
from pandora_audit.reports.schema import Report
from pandora_audit.reports.text import render_terminal
from pandora_audit.run.conclusion import conclude
from pandora_audit.run.loop import Outcome
from pandora_audit.run.policy import Flags
from pandora_audit.run.run import Run
from pytest_pandora_audit.collection import ASSERTING_TESTS, Collection
from pytest_pandora_audit.fixtures import RUN
from pytest_pandora_audit.recording import OUTCOME, Recording

_SHARED_CACHE = "privacy_cache"


def start(config: pytest.Config) -> None:
    option, here = config.option, config.invocation_params.dir
    worker = getattr(config, "workerinput", None)
    report = _one_value(config, "report")
    folder = here / report if report else None
    cache: bool | str = not option.privacy_no_cache
    if worker is not None:
        cache = worker[_SHARED_CACHE]
    elif not cache and getattr(option, "dist", "no") != "no":  # workers still need a place to share their work
        scratch = tempfile.TemporaryDirectory(prefix="pandora-audit-")
        config.add_cleanup(scratch.cleanup)
        cache = scratch.name
    flags = Flags(
        folder=here,
        config=_one_value(config, "config"),
        targets=option.privacy_target or (),
        base=_one_value(config, "base"),
        members=option.privacy_members or (),
        holdout=option.privacy_holdout or (),
        baseline=_one_value(config, "baseline"),
        update_baseline=option.privacy_update_baseline,
        cache=cache,
        fail_fast=option.maxfail == 1,
    )
    # Capture is suspended now, so this copy of stderr still reaches the terminal while tests run.
    stderr = os.fdopen(os.dup(2), "w")
    config.add_cleanup(stderr.close)
    display = Display(stderr, bar=worker is None)
    config.add_cleanup(display.close)
    try:
        if folder and worker is None and not option.collectonly:
            clear_report(folder)
        run = config.stash[RUN] = Run(flags, display, config.rootpath)
    except AuditError as error:
        raise pytest.UsageError(f"pandora-audit: {error}") from None
    config.pluginmanager.register(collection := Collection(run))
    config.pluginmanager.register(Recording(run, report))
    if worker is None and not option.collectonly:
        config.pluginmanager.register(Closing(run, folder, collection.asserting_tests))


def _one_value(config: pytest.Config, flag: str) -> str | None:
    """Returns a flag's value. A second one would silently replace the first, so it is refused."""
    values: list[str | None] = config.getoption(f"privacy_{flag}") or [None]
    if len(set(values)) > 1 or values[0] == "":
        raise pytest.UsageError(
            f"pandora-audit: --privacy-{flag} takes one value, and is {'repeated' if values[0] else 'empty'}."
        )
    return values[0]


class Closing:
    """Gathers every test's outcome, and gives the verdict."""

    def __init__(self, run: Run, folder: Path | None, asserting_tests: set[str]) -> None:
        self._run = run
        self._folder = folder
        self._outcomes: list[Outcome] = []
        self._asserting_tests, self._ran = asserting_tests, set[str]()
        self._report: Report | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED_CACHE] = self._run.flags.cache

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._asserting_tests.update(getattr(node, "workeroutput", {}).get(ASSERTING_TESTS, []))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or (report.when == "call" and report.passed):
            self._ran |= {report.nodeid, report.nodeid.rpartition("@")[0]}  # xdist appends the name of a group
        if outcome := getattr(report, OUTCOME, None):
            self._outcomes.append(Outcome.model_validate_json(outcome))
        elif report.failed and report.when not in ("setup", "call", "teardown"):
            self._outcomes.append(Outcome(problem=f"A worker crashed in {report.nodeid}."))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        if exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR) or session.shouldfail:
            self._outcomes.append(Outcome(problem="The run was cut short."))
        self._outcomes += [
            Outcome(problem=f"The test {test} did not run.") for test in sorted(self._asserting_tests - self._ran)
        ]
        if session.config.getoption("lf", False) and not self._run.tasks:  # it passes over whole files unseen
            self._outcomes.append(
                Outcome(problem="Under --last-failed, the tests that passed before may not have run.")
            )
        self._report = conclude(self._run, self._outcomes, self._folder)
        if self._report.blocks_release and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
        if self._report:
            passed = self._report.verdict == "pass"
            terminalreporter.write_sep("=", "privacy audit", green=passed, red=self._report.blocks_release)
            for line in render_terminal(self._report, details=False, width=config.get_terminal_writer().fullwidth):
                terminalreporter.write_line(line)
            if self._folder:
                terminalreporter.write_line(printable(f"Details: {config.option.privacy_report[0]}/report.html"))
