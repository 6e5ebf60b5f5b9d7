"""Whether a split can decide the membership gates, which is worth knowing before any training."""

from collections.abc import Iterator

from pandora_audit.audit.results import Counts, RecordCounts
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.models.interface import Size
from pandora_audit.run.policy import Policy


def split_outlook(independent: tuple[int, int], policy: Policy) -> Iterator[str]:
    """`independent` is what the members and the holdout are worth in independent records."""

    def side(source: str, count: int, most: int) -> Counts:
        audited = min(count, most)
        return Counts(source=source, distinct=count, sampled=audited, audited=audited, independent=audited)

    members, holdout = (
        side("the data", independent[0], policy.max_members),
        side("--holdout", independent[1], policy.holdout_size),
    )
    counts = RecordCounts(members=members, holdout=holdout, size=Size())
    for gate in DEFAULT_GATES if policy.gates is None else policy.gates:
        if gate.topic == "membership":
            yield f"{gate.label} below {gate.unit.limit(gate.limit)}: {gate.outlook(counts)}"
