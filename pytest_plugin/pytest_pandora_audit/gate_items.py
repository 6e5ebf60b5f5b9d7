"""Collected as if it were a test module, once for each task of the run."""

import pytest

from pandora_audit import Audit, GateError, NotMeasurableError
from pandora_audit.errors import printable
from pandora_audit.run.loop import Outcome, Task, run_task

TASK_OUTCOME = pytest.StashKey[Outcome]()


def test_gate(request: pytest.FixtureRequest, privacy_audit: Audit, privacy_task: Task) -> None:
    def audit_of(name: str) -> Audit:
        return privacy_audit if name == privacy_task.target else request.getfixturevalue("privacy_audits")[name]

    outcome = request.node.stash[TASK_OUTCOME] = run_task(privacy_task, audit_of)
    if outcome.problem:
        raise NotMeasurableError(outcome.problem)
    for result in outcome.results:
        if result.blocks_release:
            raise GateError(result)
        if result.verdict == "waived":  # it exits with 0, and is never counted as passed
            pytest.xfail(printable(result.summary))
