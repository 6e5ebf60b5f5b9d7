"""Under `torchrun` or `accelerate launch`, the ranks share the scoring pass and the gradients of `update_trace`."""

import datetime
from collections.abc import Callable

from torch import distributed

from pandora_audit.errors import InputError
from pandora_audit.examination import Examination
from pandora_audit.models.crew import Crew, every_rank_alive
from pandora_audit.records.tokens import View
from pandora_audit.release import Release
from pandora_audit.support.secrecy import guarded

_LONGEST_WAIT = datetime.timedelta(hours=12)


@guarded
def run_together(release: Release, conclude: Callable[[], int]) -> int:
    """Rank 0 calls `conclude` for the exit status. If a rank dies with work unfinished, there is no verdict."""
    if release.cache is False:
        raise InputError("Several processes share their work through the cache, so it cannot be turned off.")
    distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        rank, size = distributed.get_rank(), distributed.get_world_size()
        examinations = [release.audit(name).examination for name in release.names]
        crew = Crew({each.inputs.target.name: each.inputs.target for each in examinations})
        for examination in examinations:
            examination.crew = crew
            _score_share(examination, slice(rank, None, size))
        with every_rank_alive():
            distributed.barrier()
        if rank:
            crew.serve()
            return 0
        status = conclude()
        crew.dismiss()
        return status
    finally:
        distributed.destroy_process_group()


def _score_share(examination: Examination, share: slice) -> None:
    tokens = sorted((entry.tokens for entry in examination.candidates), key=lambda each: len(each.ids))
    evidence = examination.evidence_on(tokens[share], View())
    for model in filter(None, (evidence.target, evidence.base)):
        evidence.score(model)
