"""Runs gates. The command line, each pytest item and every assertion come through here."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from pandora_audit.audit.audit import Audit
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.gates.base import Figure, Gate
from pandora_audit.gates.baseline import REQUEST, BaselineEntry, entry_of
from pandora_audit.gates.verdict import GateResult
from pandora_audit.reports.findings import describe
from pandora_audit.reports.schema import Findings
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.stored import Check, Stored

Listener = Callable[[GateResult, list[Audit]], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@dataclass(frozen=True)
class Task:
    """One gate on one target. With no gate, the task is to record the target's baseline."""

    id: str
    target: str
    gate: Gate | None


class Outcome(Stored):
    """What one task or one test adds to a run. It is plain JSON, so it can travel from an xdist worker."""

    task: str | None = None
    results: list[GateResult] = []
    findings: list[Findings] = []
    baseline: dict[str, BaselineEntry] = {}
    problem: str | None = None
    notes: list[str] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tells `listener` of each gate that runs inside the block, so that catching a failure cannot hide it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@guarded
def run_gate(gate: Gate, audit: Audit, other: Audit | None = None) -> GateResult:
    if not isinstance(audit, Audit):
        raise InputError(f"A gate takes an Audit, such as the `privacy_audit` fixture, not a {type(audit).__name__}.")
    try:
        figure = gate.read(audit.results(gate.request), other.results(gate.request) if other else None)
    except NotMeasurableError as error:
        figure = Figure(None, gate.label.replace("-", " "), basis=[str(error)])
    health: list[Check] = []
    with suppress(NotMeasurableError):  # the figure is then missing too, for the same reason
        health = audit.health()
    result = gate.judge(audit.name, figure, health)
    if listener := _listener.get():
        listener(result, [audit, other] if other else [audit])
    return result


@guarded
def run_task(task: Task, audit_of: Callable[[str], Audit]) -> Outcome:
    """Runs a gate, or records a baseline. `audit_of` gives a target's audit by its name."""
    audit, gate = audit_of(task.target), task.gate
    if gate:
        other = audit_of(gate.compared_with) if gate.compared_with else None
        return Outcome(task=task.id, results=[run_gate(gate, audit, other)], notes=audit.notices())
    try:
        return Outcome(task=task.id, baseline={task.target: entry_of(audit.results(REQUEST))})
    except NotMeasurableError as error:
        return Outcome(problem=str(error))


@guarded
def findings_of(audits: Iterable[Audit]) -> list[Findings]:
    return [describe(results) for audit in dict.fromkeys(audits) if (results := audit.results_so_far())]
