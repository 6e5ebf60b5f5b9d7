"""Looks for a clear failure in growing parts of the sample. It can only stop a run: a pass takes the whole sample."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pandora_audit.attacks.registry import STRONGEST, find_attack, strongest_set
from pandora_audit.audit.audit import Audit
from pandora_audit.audit.part import Part, UnscoredPart
from pandora_audit.errors import NotMeasurableError
from pandora_audit.gates.base import Gate
from pandora_audit.gates.membership import MembershipGate
from pandora_audit.run.loop import Outcome, Task, run_gate
from pandora_audit.support.secrecy import guarded

_TRACE = "update_trace"
_FEWEST_FOR_STUDENTS = 128
_LARGEST_SHARE = 1 / 3  # of the sample, for a round


@dataclass(frozen=True)
class Round:
    records: int
    """On each side. A round holds the records of the smaller ones, and reuses their scores or gradients."""
    traces: bool = False
    """Whether it runs `update_trace` alone, in place of the scoring pass and all that rests on that."""

    @property
    def alpha(self) -> float:
        """The chance of error of each look. A round that scores has a dozen looks for each gate."""
        return 2e-3 if self.traces else 1e-4


ROUNDS = (
    Round(16),
    *(Round(records, traces=True) for records in (64, 96, 144)),
    Round(48),
    Round(216, traces=True),
    Round(128),
    Round(320, traces=True),
    Round(320),
)


@dataclass(frozen=True)
class Stop:
    task: Task
    audit: Part
    """The round in which its gate clearly failed."""
    gate: Gate
    """The task's gate, narrowed to the attack that failed it."""

    def outcome(self) -> Outcome:
        members, whole = self.audit.cohort().members.counts, self.audit.inputs.whole
        assert whole
        note = (
            f"This report is partial. The run stopped at the first clear failure, after {members.audited:,} of up to "
            f"{min(members.distinct, whole.options.max_members):,} members. "
        )
        if isinstance(self.audit, UnscoredPart):
            note += f"Its losses and health checks are of {self.audit.scored.cohort().members.counts.audited} members."
        else:
            note += "A full run reuses their scores."
        return Outcome(task=self.task.id, results=[run_gate(self.gate, self.audit)], notes=[note])


@guarded
def find_clear_failure(audit: Audit, tasks: Sequence[Task]) -> Stop | None:
    """`tasks` are those of the audit's target. A gate under a waiver is left to the whole sample."""
    gated = [
        (task, task.gate) for task in tasks if task.gate and (not task.gate.waiver or task.gate.waiver.has_expired)
    ]
    if audit.is_remembered:
        return None
    members, scored = audit.census().members.audited, None
    for each in (each for each in ROUNDS if each.records <= _LARGEST_SHARE * members):
        part = UnscoredPart(audit, each.records, scored) if scored and each.traces else Part(audit, each.records)
        scored = scored if each.traces else part
        looks = [(cost, task, look) for task, gate in gated for cost, look in _looks(gate, audit, each)]
        for _, task, gate in sorted(looks, key=lambda look: look[0]):
            with suppress(NotMeasurableError):  # the whole sample will say why
                if gate.clearly_fails(part.results(gate.request), each.alpha):
                    return Stop(task, part, gate)
    return None


def _looks(gate: Gate, audit: Audit, this: Round) -> Iterator[tuple[int, Gate]]:
    """Yields the gate once for each of its attacks that the round runs, with that attack's rank by cost."""
    if not isinstance(gate, MembershipGate):
        if gate.topic in ("secrets", "extraction") and not this.traces:
            yield 0, gate
        return
    inputs = audit.inputs
    strongest = strongest_set(inputs.options.access, pretrained=inputs.models.base is None)
    attacks = strongest if gate.attack == STRONGEST else [find_attack(gate.attack)]
    # No later run can reuse a round's students, so they are fitted only where `update_trace` cannot stand in.
    affordable = this.records >= _FEWEST_FOR_STUDENTS and find_attack(_TRACE) not in attacks
    for attack in attacks:
        runs_on_scores = attack.name != _TRACE and not attack.stacks and (affordable or not attack.runs_the_model)
        if attack.name == _TRACE if this.traces else runs_on_scores:
            yield 1 + attack.runs_the_model, gate.model_copy(update={"attack": attack.name})
