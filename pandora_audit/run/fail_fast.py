"""Looks for a clear failure in growing parts of the sample. It can only stop a run: a pass takes the whole sample."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pandora_audit.attacks.registry import STRONGEST, find_attack, strongest_set
from pandora_audit.audit.audit import Audit
from pandora_audit.errors import NotMeasurableError
from pandora_audit.gates.base import Gate
from pandora_audit.gates.membership import MembershipGate
from pandora_audit.run.loop import Outcome, Task, run_gate
from pandora_audit.support.secrecy import guarded

ROUNDS = (16, 48, 128, 320)
"""Records a side. Each round holds those before it, whose scores it reuses."""
ALPHA = 1e-4
"""For each look. Four rounds of 25 figures then stop under 1% of the models that are within their limits."""
_FEWEST_FOR_COSTLY_ATTACKS = 128


@dataclass(frozen=True)
class Stop:
    task: Task
    audit: Audit
    """The round in which its gate clearly failed."""
    gate: Gate
    """The task's gate, narrowed to the attack that failed it."""

    def outcome(self) -> Outcome:
        members, whole = self.audit.cohort().members.counts, self.audit.inputs.whole
        assert whole
        note = (
            f"This report is partial. The run stopped at the first clear failure, after {members.audited:,} of up to "
            f"{min(members.distinct, whole.options.max_members):,} members. A full run reuses their scores."
        )
        return Outcome(task=self.task.id, results=[run_gate(self.gate, self.audit)], notes=[note])


@guarded
def find_clear_failure(audit: Audit, tasks: Sequence[Task]) -> Stop | None:
    """`tasks` are those of the audit's target. A gate under a waiver is left to the whole sample."""
    gated = [
        (task, task.gate) for task in tasks if task.gate and (not task.gate.waiver or task.gate.waiver.has_expired)
    ]
    if audit.is_remembered:
        return None
    members = audit.census().members.audited
    for count in (each for each in ROUNDS if 3 * each <= members):
        part = audit.first(count)
        looks = [(cost, task, each) for task, gate in gated for cost, each in _narrowed(gate, part, count)]
        for _, task, gate in sorted(looks, key=lambda look: look[0]):
            with suppress(NotMeasurableError):  # the whole sample will say why
                if gate.topic and gate.clearly_fails(part.results(gate.request), ALPHA):
                    return Stop(task, part, gate)
    return None


def _narrowed(gate: Gate, audit: Audit, count: int) -> Iterator[tuple[int, Gate]]:
    """Yields the gate once for each attack that it stands for, with that attack's rank by cost."""
    if not isinstance(gate, MembershipGate):
        yield from [(0, gate)] * (gate.topic in ("secrets", "extraction"))
        return
    options = audit.inputs.options
    named = (
        strongest_set(options.access, pretrained=audit.inputs.models.base is None)
        if gate.attack == STRONGEST
        else [find_attack(gate.attack)]
    )
    for attack in named:
        cost = 1 if not (attack.runs_the_model or attack.stacks) else 2 if attack.access == "weights" else 3
        if not attack.stacks and (cost == 1 or count >= _FEWEST_FOR_COSTLY_ATTACKS):
            yield cost, gate.model_copy(update={"attack": attack.name})
