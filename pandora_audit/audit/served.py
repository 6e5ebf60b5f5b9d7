"""The health checks of a served target, whose weights cannot be looked at."""

from collections.abc import Sequence

import numpy as np

from pandora_audit.audit.readings import Reading
from pandora_audit.models.first_choices import was_asked
from pandora_audit.stats.estimate import gap_z
from pandora_audit.support.stored import Check

_CLEAR = 3.0  # standard errors
_LEAST_GAIN_NATS = 0.02  # more than a server's rounding can bring about
_POSITIONS = 2000
_FIX = (
    "The server may be serving the base, or another fine-tune. Check `model.name`, that the adapter is on, and that "
    "`members` is the file that was trained on."
)


def fine_tune_check(readings: Sequence[Reading]) -> Check | None:
    """A served base differs from a local one by rounding or quantisation, so differing is not enough."""
    models = readings[0].evidence.models
    if not models.target.describe().host:
        return None
    formats = {each.encoder: each.subset(np.flatnonzero(each.labels)) for each in reversed(readings)}
    checks = [(_writes_better if models.only_writes else _scores_better)(each) for each in reversed(formats.values())]
    return max(filter(None, checks), key=lambda check: check.ok, default=None)


def _scores_better(members: Reading) -> Check | None:
    if not members.evidence.base:
        return None
    gains = np.array([each.mean() for each in members.evidence.gains])
    return Check(
        name="server_has_the_fine_tune",
        ok=bool(gains.mean() > _LEAST_GAIN_NATS and gap_z(gains, np.zeros(len(gains))) > _CLEAR),
        detail=f"The served model's loss on the members is {gains.mean():.3f} nats a token below the base's.",
        fix=_FIX,
    )


def _writes_better(members: Reading) -> Check | None:
    """Compares how often the two models' first choice is the true token, at random places of the members."""
    evidence, rng = members.evidence, np.random.default_rng(members.evidence.models.seed)
    share = _POSITIONS / sum(map(len, evidence.places))
    asking = [places[rng.random(len(places)) < share] for places in evidence.places]
    found = evidence.models.evidence(evidence.tokens, evidence.selection, asking=asking)
    asked = np.concatenate([was_asked(each) for each in found.target_all])
    if not asked.any():
        detail = "The server takes only chats, and no member has a reply that it could be asked for."
        fix = "Give the rows as `messages`, or serve the model with a route that continues raw text."
        return Check(name="server_has_the_fine_tune", ok=False, detail=detail, fix=fix)
    if found.base_all is None:
        return None
    ours, theirs = (
        np.concatenate([each.correct for each in side])[asked] for side in (found.target_all, found.base_all)
    )
    return Check(
        name="server_has_the_fine_tune",
        ok=bool(gap_z(ours.astype(float) - theirs, np.zeros(len(ours))) > _CLEAR),
        detail=f"At {len(ours):,} places in the members, the served model writes the true token {ours.mean():.1%} of "
        f"the time, and the base {theirs.mean():.1%}.",
        fix=_FIX,
    )
