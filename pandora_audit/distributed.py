"""Under `torchrun` or `accelerate launch`, each rank scores its share of the records into the shared cache."""

import datetime
import os

from pandora_audit.errors import AuditError, InputError
from pandora_audit.records.tokens import View
from pandora_audit.release import Release
from pandora_audit.secrecy import guarded

_LONGEST_WAIT = datetime.timedelta(hours=12)


def world() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@guarded
def score_share(release: Release) -> None:
    """Returns once every rank has done its share. If one dies this raises, so that no verdict follows."""
    from torch import distributed

    if release.cache is False:
        raise InputError("Several processes share their work through the cache, so it cannot be turned off.")
    rank, size = world()
    distributed.init_process_group("gloo", timeout=_LONGEST_WAIT)  # only for the barrier: results go through files
    try:
        for name in release.names:
            examination = release.audit(name).examination
            tokens = sorted((entry.tokens for entry in examination.candidates), key=lambda each: len(each.ids))
            evidence = examination.evidence_on(tokens[rank::size], View())
            for model in filter(None, (evidence.target, evidence.base)):
                evidence.score(model, evidence.sequences(model))
        try:
            distributed.barrier()
        except RuntimeError:
            raise AuditError(
                "Another rank stopped, so there is no verdict. Run again: what was scored is kept."
            ) from None
    finally:
        distributed.destroy_process_group()
