"""Works out how the rows were trained where `[data]` does not say.

Tokens that carried no loss only dilute an attack. Every plausible loss mask and cut-off comes out of the same forward
pass, so the one that was evidently trained can be picked afterwards. A departure from TRL's default is taken only if
it makes members stand out more.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pandora_audit.attacks.logprobs import ez_mia
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import EncodedRecord, Prepared, encode, groups_of, labels_of
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.models.evidence import Evidence
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.tokens import Mask, View
from pandora_audit.stats.estimate import Bools, Floats, Ints, gap_z
from pandora_audit.stats.roc import Roc

_FORMAT_PROBES = 32
TRL_MAX_LENGTH = 1024
_CUTS = (16, 24, 32, 40, 48, 64, 80, 100, 128, 160, 200, 256, 320, 384, 512, 640, 768, 1536, 2048, 3072)
_CLEAR = 3.0  # standard errors


@dataclass(frozen=True, repr=False)
class Reading:
    """The sample under one recipe: a format, a loss mask and a cut-off."""

    encoder: Encoder
    records: list[EncodedRecord]
    evidence: Evidence

    @cached_property
    def labels(self) -> Bools:
        return labels_of(self.records)

    @cached_property
    def groups(self) -> Ints:
        return groups_of(self.records)

    def selecting(self, view: View) -> "Reading":
        """Returns the reading with other tokens selected, without the records that then have none."""
        kept = [index for index, each in enumerate(self.records) if len(view.places(each.tokens))]
        return Reading(
            self.encoder, [self.records[index] for index in kept], self.evidence.subset(kept).selecting(view)
        )


def choose_reading(inputs: Inputs, prepared: Prepared) -> Reading:
    models, sample, records = inputs.models, prepared.sample, prepared.records

    def reply_loss(encoder: Encoder) -> float:
        try:
            probes = [
                each
                for each in map(encoder.encode, sample.members.records[:_FORMAT_PROBES])
                if len(View().places(each))
            ]
        except InputError:
            return np.inf
        return (
            -np.concatenate([each.logp for each in models.evidence(probes, View()).target]).mean() if probes else np.inf
        )

    encoder = min(prepared.encoders, key=reply_loss) if len(prepared.encoders) > 1 else prepared.encoders[0]
    if encoder is not prepared.encoders[0]:
        records = encode(sample.members, encoder) + encode(sample.holdout, encoder, member=False)
    whole = Reading(encoder, records, models.evidence([each.tokens for each in records], View()))
    chats = any(each.record.shape in ("chat", "sharegpt", "instruction") for each in records)
    reading = whole.selecting(_infer_view(whole.evidence, whole.labels, inputs.recipe, chats=chats))
    if not reading.labels.any():
        raise NotMeasurableError("No member has a token that carried loss. Check `loss` and `max_length` under [data].")
    return reading


def _infer_view(evidence: Evidence, labels: Bools, recipe: Recipe, *, chats: bool) -> View:
    """`chats` says that TRL would train on every token of these rows, although they have replies."""
    stated: Mask | None = None if recipe.loss is None else "all" if recipe.loss == "all" else "reply"
    usual_length = recipe.max_length or TRL_MAX_LENGTH
    mask = stated or _mask(evidence, labels, usual_length, chats=chats)
    return View(mask, recipe.max_length or _cut(evidence.selecting(View(mask)), labels))


def _mask(evidence: Evidence, labels: Bools, length: int, *, chats: bool) -> Mask:
    context, reply, everything = (evidence.selecting(View(mask, length)) for mask in ("context", "reply", "all"))
    if not any(map(len, context.places)):
        return "all"
    if labels.all():
        # With no holdout to compare, "all" is safe: extraction then tries the context as well as the reply.
        return "all" if chats else "reply"
    if sum(len(places) == 0 for places in reply.places) > len(labels) / 2:
        return "all"
    context_trained = chats or _gap(_means(context.gains), labels) > _CLEAR
    return "all" if context_trained and _separation(everything, labels) > _separation(reply, labels) else "reply"


def _cut(evidence: Evidence, labels: Bools) -> int | None:
    """Training that stopped at c shows as a gap between members and holdout that falls away just after c."""
    gains = list(zip(evidence.gains, evidence.places, strict=True))
    longest = max(places.max(initial=0) for _, places in gains)
    if labels.all() and not evidence.base:
        return TRL_MAX_LENGTH

    def stretch(start: int, end: int) -> Floats:
        return _means([gain[slice(*np.searchsorted(places, [start, end]))] for gain, places in gains])

    drops = {}
    for cut in (cut for cut in _CUTS if cut < longest):
        before, after = stretch(cut // 2, cut), stretch(cut, 2 * cut)
        if _gap(before, labels) > _CLEAR + 1 and _gap(before - 2 * after, labels) > _CLEAR:
            drops[cut] = _gap(before - 2 * after, labels)
    options: list[int | None] = [TRL_MAX_LENGTH]
    if longest > TRL_MAX_LENGTH and _gap(stretch(TRL_MAX_LENGTH, longest + 1), labels) > _CLEAR:
        options.append(None)
    options += sorted(drops, key=drops.__getitem__)[-2:]
    if len(options) == 1 or labels.all():
        return options[-1]
    return max(options, key=lambda cut: _separation(evidence.selecting(View(evidence.view.mask, cut)), labels))


def _means(values: list[Floats]) -> Floats:
    return np.array([each.mean() if len(each) else np.nan for each in values])


def _gap(values: Floats, labels: Bools) -> float:
    """Members against holdout records, or against zero when there are none."""
    present = np.isfinite(values)
    return gap_z(values[present & labels], np.zeros(len(values)) if labels.all() else values[present & ~labels])


def _separation(evidence: Evidence, labels: Bools) -> float:
    """The AUC of `ez_mia`, which untrained tokens dilute most. With no base, that of `loss`."""
    if not evidence.base:
        scores = np.nan_to_num(_means(evidence.gains), nan=-1e9)
    else:
        pairs = zip(evidence.target, evidence.base, strict=True)
        scores = np.array([ez_mia(target, base) if len(target) else 0.5 for target, base in pairs])
    return Roc.of(scores[labels], scores[~labels]).auc.value
