"""The health check `members_were_learned`: are these the records that were trained on, in the format that was used?"""

from collections.abc import Sequence

import numpy as np

from pandora_audit.audit.cutoffs import members_stand_out
from pandora_audit.audit.readings import Reading
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import FULL_WEIGHTS
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.records.tokens import Selection
from pandora_audit.stats.estimate import Floats, Ints, gap_z
from pandora_audit.support.stored import Check

_FIX = (
    "Give the file that was trained on as `members`, and state its format under [data]: `prompt_format`, or the "
    "`chat_template` that training used. Rows of `input_ids` and `labels`, or `watch_training`, leave no doubt."
)
_CLEAR = 3.0  # standard errors
_FEWEST_MEMBERS = 20  # from which to tell a template's tokens
_FIXED_SHARE = 0.9  # of the members, which must have a token for it to be the template's
_LONGEST_FIXED_RUN = 64

# Ratios of two losses.
_OVER_TRAINING_LOSS = 1.15
_OVER_BEST_FORMAT = 1.35
_MEMBERS_TO_HOLDOUT = 0.97

# Nats a token.
_SLACK_NATS = 0.1
_NEAR_CERTAIN_NATS = 1.0
_CLEAR_MOVE_NATS = 0.5

_RIVAL_RISE = 0.05  # in the probability of the likeliest wrong token


def learned_check(readings: Sequence[Reading], *, recipe_was_saved: bool) -> Check | None:
    """Returns a check that holds if some reading shows no sign of a mistake, or None if there is nothing to go by."""
    models = readings[0].evidence.models
    training_loss = models.target.describe().training_loss
    if models.base is None and training_loss is None:
        return None
    remembers = any(_remembers_records(each) for each in readings if not each.minor)
    doubts = []
    for members in _candidates(readings):
        evidence = members.evidence
        doubt = _no_better_than_base(evidence) or _worse_than_in_training(members, training_loss)
        if not doubt and not recipe_was_saved and models.base and len(members.records) >= _FEWEST_MEMBERS:
            doubt = _template_not_learned(evidence, remembers=remembers) or _replies_unexpected(evidence)
        if not doubt:
            return Check(name="members_were_learned", ok=True, detail=_losses(evidence), fix=_FIX)
        doubts.append(doubt)
    detail = doubts[0] if doubts else "Every member is labelled false, so none can show that it was learned."
    return Check(name="members_were_learned", ok=False, detail=detail, fix=_FIX)


def _candidates(readings: Sequence[Reading]) -> list[Reading]:
    """Returns the members under each format and mask that may vouch for the recipe.

    Only the likeliest cut-off may, since another could leave out the very tokens that tell. Nor may a format that
    fits the replies far worse than another does.
    """
    found: dict[object, Reading] = {}
    for each in readings:
        if each.records[0].record.label is not False:
            found.setdefault((each.encoder, each.evidence.selection.mask), each.subset(np.flatnonzero(each.labels)))
    losses = {each.encoder: _reply_loss(each.evidence) for each in found.values()}
    return [each for each in found.values() if losses[each.encoder] <= _OVER_BEST_FORMAT * min(losses.values())]


def _mean_loss(stats: list[TokenStats]) -> float:
    return float(np.mean([each.loss for each in stats]))


def _remembers_records(reading: Reading) -> bool:
    if not members_stand_out(reading.evidence, reading.labels):
        return False
    losses = np.array([each.loss for each in reading.evidence.target])
    return bool(losses[reading.labels].mean() < _MEMBERS_TO_HOLDOUT * losses[~reading.labels].mean())


def _reply_loss(members: Evidence) -> float:
    return _mean_loss([each for each in members.selecting(Selection("reply")).target if len(each)] or members.target)


def _losses(members: Evidence) -> str:
    under_base = f" and {_mean_loss(members.base):.3f} under the base" if members.base else ""
    return f"Loss on the members is {_mean_loss(members.target):.3f} under the target{under_base}."


def _no_better_than_base(members: Evidence) -> str | None:
    return _losses(members) if members.base and _mean_loss(members.target) >= _mean_loss(members.base) else None


def _worse_than_in_training(members: Reading, training_loss: float | None) -> str | None:
    losses = np.array([each.loss for each in members.evidence.target])
    tokens = [len(stats) * each.repeats for stats, each in zip(members.evidence.target, members.records, strict=True)]
    loss, error = np.average(losses, weights=tokens), losses.std() / np.sqrt(len(losses))
    if training_loss is None or loss - _CLEAR * error <= _OVER_TRAINING_LOSS * training_loss + _SLACK_NATS:
        return None
    return (
        f"Loss on the members as we read them is {loss:.2f}, but trainer_state.json ends near {training_loss:.2f}. "
        "(If that figure is of other data or another objective, move the file out of the model's folder.)"
    )


def _template_not_learned(members: Evidence, *, remembers: bool) -> str | None:
    """Training makes the right template's fixed tokens likelier. Under a wrong one, it favours their rivals.

    Light training, or an adapter, lifts a token that the base never saw only slowly. But a full fine-tune that has
    moved at all has improved on them, and one that `remembers` single records has learned them better than the rest.
    """
    fixed = [np.isin(places, own) for places, own in zip(members.places, _fixed_positions(members), strict=True)]
    if (is_fixed := np.concatenate(fixed)).all() or not is_fixed.any():
        return None
    tables = [np.concatenate([each.table for each in stats]) for stats in (members.target, members.base)]
    (target, target_rest), (base, base_rest) = (
        (TokenStats(each[is_fixed]), TokenStats(each[~is_fixed])) for each in tables
    )
    rival, base_rival = (np.exp(each.top_logp) * ~each.correct for each in (target, base))
    if (
        members.models.target.describe().method != FULL_WEIGHTS
        or np.abs(target_rest.logp - base_rest.logp).mean() < _CLEAR_MOVE_NATS
    ):
        allowed = base.loss + _CLEAR_MOVE_NATS
    else:
        allowed = base.loss * (min(target_rest.loss / base_rest.loss, 0.8) ** 1.5 if remembers else 0.95)
    if target.loss <= _NEAR_CERTAIN_NATS or (
        target.loss <= allowed and (rival - base_rival).clip(min=0).mean() <= _RIVAL_RISE
    ):
        return None
    return (
        f"Loss on the template's fixed tokens is {target.loss:.2f} under the target and {base.loss:.2f} under the "
        "base, so training seems to have used another format."
    )


def _fixed_positions(members: Evidence) -> list[Ints]:
    """Returns where each record has the tokens that nearly all have: at its start, before its reply and at its end."""
    if all(each.reply[1:].all() for each in members.tokens):  # plain text has no template
        return [np.empty(0, np.int64)] * len(members.tokens)
    steps, runs = np.arange(_LONGEST_FIXED_RUN), []
    for anchors, direction in (
        ([0] * len(members.tokens), 1),
        ([each.reply.argmax() - 1 for each in members.tokens], -1),
        ([len(each.sequence) - 1 for each in members.tokens], -1),
    ):
        positions = np.array(anchors)[:, None] + direction * steps
        ids = np.array([each.ids.take(row, mode="clip") for each, row in zip(members.tokens, positions, strict=True)])
        shared = (ids == np.median(ids, axis=0)).mean(0) >= _FIXED_SHARE
        runs.append(positions[:, : int(shared.cumprod().sum())])
    return list(np.hstack(runs))


def _replies_unexpected(members: Evidence) -> str | None:
    """A model that was trained with other text between the prompt and the reply is surprised when the reply begins."""
    first_gains: Floats = np.array([
        gains[places == tokens.reply.argmax()].sum()
        for tokens, gains, places in zip(members.tokens, members.gains, members.places, strict=True)
        if not tokens.reply[1:].all()
    ])  # fmt: skip
    if gap_z(first_gains, np.zeros(len(first_gains))) >= -_CLEAR or first_gains.mean() > -_CLEAR_MOVE_NATS:
        return None
    return (
        f"The first token of a reply is {-first_gains.mean():.2f} nats less likely under the target than under the "
        "base, so training seems to have put other text before it."
    )
