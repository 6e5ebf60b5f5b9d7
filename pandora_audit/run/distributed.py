"""Under `torchrun` or `accelerate launch`, the ranks share the scoring pass and the gradients of `update_trace`."""

from collections.abc import Callable

from pandora_audit.audit.readings import plausible_encoders
from pandora_audit.errors import InputError
from pandora_audit.models.interface import ShowingWeights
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
    if ranks.rank:
        targets = [audit.inputs.models.target for audit in audits]
        ranks.serve({target.name: target for target in targets if isinstance(target, ShowingWeights)})
        return 0
    status = conclude()
    ranks.dismiss()
    return status
