"""Under `torchrun` or `accelerate launch`, the ranks share the scoring pass, the students and the gradients."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from pandora_audit.attacks import mimic
from pandora_audit.attacks.registry import STRONGEST, find_attack
from pandora_audit.audit.audit import Audit
from pandora_audit.audit.readings import plausible_encoders
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.models.interface import ShowingWeights, Tunable
from pandora_audit.models.ranks import Ranks
from pandora_audit.run.run import Run
from pandora_audit.support.secrecy import guarded


@guarded
def run_together(run: Run, ranks: Ranks, conclude: Callable[[], int]) -> int:
    """Rank 0 calls `conclude` for the exit status. If a rank dies with work unfinished, there is no verdict."""
    if run.workspace.cache.folder is None:
        raise InputError("Several processes share their work through the cache, so it cannot be turned off.")
    audits = [run.audit(name) for name in run.names]
    for audit in audits:
        models = audit.inputs.models
        encoders = plausible_encoders(audit.inputs, audit.prepared)
        sequences = sorted((each.tokens.sequence for way in encoders for each in audit.prepared.encoded(way)), key=len)
        for model in filter(None, (models.target, models.base)):
            models.score(model, sequences[ranks.rank :: ranks.size], wait=False)
    ranks.wait_for_all()
    students = [student for audit in audits for student in _students(run, audit)]
    for fit in students[ranks.rank :: ranks.size]:
        with suppress(NotMeasurableError):  # rank 0 meets it again, and says why
            fit()
    ranks.wait_for_all()
    if ranks.rank:
        targets = [audit.inputs.models.target for audit in audits]
        ranks.serve({target.name: target for target in targets if isinstance(target, ShowingWeights)})
        return 0
    status = conclude()
    ranks.dismiss()
    return status


def _students(run: Run, audit: Audit) -> Iterator[Callable[[], object]]:
    """Yields a call for each student that the gates will need, which leaves its scores in the cache."""
    named = {gate.request.attack or "" for gate in run.gates} - {""}
    wanted = any(name in (STRONGEST, "mimic") or "mimic" in find_attack(name).stacks for name in named)
    if wanted and audit.inputs.holdout is not None and isinstance(audit.inputs.models.base, Tunable):
        options = audit.inputs.attack_options(find_attack("mimic"))
        for reading in audit.readings:
            for fold in range(0 if reading.minor else mimic.FOLDS):
                yield partial(mimic.student_log_probs, reading.evidence, reading.groups, fold, **options)
