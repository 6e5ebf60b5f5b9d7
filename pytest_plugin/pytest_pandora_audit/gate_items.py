"""Collected as if it were a test module, once for each task of the run."""

import pytest

from pandora_audit import Audit, GateError, NotMeasurableError
from pandora_audit.errors import printable
from pandora_audit.run.loop import Outcome, Task, run_task
from pytest_pandora_audit.fixtures import RUN

TASK_OUTCOME = pytest.StashKey[Outcome]()


def test_gate(request: pytest.FixtureRequest, privacy_audit: Audit, privacy_task: Task) -> None:
    def audit_of(name: str) -> Audit:
        return privacy_audit if name == privacy_task.target else request.getfixturevalue("privacy_audits")[name]

    stop = request.config.stash[RUN].early_stop(privacy_task.target, privacy_audit)
    if stop and stop.task.id != privacy_task.id:
        pytest.skip(f"{stop.task.id} has clearly failed")
    outcome = request.node.stash[TASK_OUTCOME] = stop.outcome() if stop else run_task(privacy_task, audit_of)
    if outcome.problem:
        raise NotMeasurableError(outcome.problem)
    for result in outcome.results:
        if result.blocks_release:
            raise GateError(result)
        if result.verdict == "waived":  # it exits with 0, and is never counted as passed
            pytest.xfail(printable(result.summary))
