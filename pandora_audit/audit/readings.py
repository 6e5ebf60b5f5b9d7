"""The second step of an audit: score the sample, and list the recipes under which it may have been trained.

Tokens that carried no loss dilute an attack, and a wrong format hides everything. So each plausible format, loss mask
and cut-off that `[data]` leaves unstated gives a reading, and a gate takes the worst figure over all of them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, permutations

import numpy as np

from pandora_audit.attacks.logprobs import ez_mia
from pandora_audit.audit.cutoffs import Cut, members_stand_out, plausible_cuts
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import EncodedRecord, Prepared, groups_of, labels_of
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.first_choices import NOWHERE
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.tokens import Mask, Selection, Tokens
from pandora_audit.stats.estimate import Bools, Floats, Ints, gap_z
from pandora_audit.stats.roc import Roc

_FORMAT_PROBES = 48
_RULED_OUT = 4.0  # standard errors
_NEARLY_THE_SAME = 0.02  # as a share of the selected tokens


@dataclass(frozen=True, repr=False)
class Reading:
    """The sample under one recipe: a format, a loss mask and a cut-off. Each label of KTO rows has its own."""

    encoder: Encoder
    records: list[EncodedRecord]
    evidence: Evidence
    minor: bool = False
    """The attacks that run the model again leave it out: it nearly repeats another, or nothing points to it."""
    by_person: bool = False
    """It is measured as if the column that looks like a person's id were the stated `group`."""

    @cached_property
    def labels(self) -> Bools:
        return labels_of(self.records)

    @cached_property
    def groups(self) -> Ints:
        return groups_of(self.records, by_person=self.by_person)

    @cached_property
    def marks(self) -> Ints:
        """One number for each selected token, made of its record, its position and its id."""
        parts = zip(self.records, self.evidence.places, strict=True)
        return np.concatenate([id(each.record) * 7919 + (each.tokens.ids[at] << 44) + (at << 28) for each, at in parts])

    def subset(self, indices: Iterable[int]) -> Reading:
        kept = list(indices)
        return replace(self, records=[self.records[index] for index in kept], evidence=self.evidence.subset(kept))

    def selecting(self, selection: Selection) -> Reading:
        """Returns the reading with other tokens selected, without the records that then have none."""
        kept = self.subset(index for index, each in enumerate(self.records) if len(selection.places(each.tokens)))
        return replace(kept, evidence=kept.evidence.selecting(selection))


def find_readings(inputs: Inputs, prepared: Prepared) -> list[Reading]:
    """Returns every plausible reading, the likeliest first."""
    if inputs.models.only_writes:
        return [_unscored_reading(inputs, prepared, encoder) for encoder in prepared.encoders]
    readings: list[Reading] = []
    for encoder in plausible_encoders(inputs, prepared):
        records = prepared.encoded(encoder)
        whole = Reading(encoder, records, inputs.models.evidence([each.tokens for each in records], Selection("all")))
        for undesirable in (False, True):  # training moves the two labels in opposite directions, so they would cancel
            part = whole.subset(i for i, each in enumerate(records) if (each.record.label is False) == undesirable)
            for reading in _by_mask_and_cut(part, inputs.recipe) if part.labels.any() else ():
                changed = [len(np.setxor1d(reading.marks, other.marks)) for other in readings]
                near = [count <= _NEARLY_THE_SAME * len(reading.marks) for count in changed]
                if all(changed):
                    repeats_one = any(close and not other.minor for close, other in zip(near, readings, strict=True))
                    readings.append(replace(reading, minor=bool(readings) and (reading.minor or repeats_one)))
    if not readings:
        raise NotMeasurableError("No member has a token that carried loss. Check `loss` and `max_length` under [data].")
    return readings


def _unscored_reading(inputs: Inputs, prepared: Prepared, encoder: Encoder) -> Reading:
    """With no scores to tell recipes apart, every format is tried, on every token that may have been trained."""
    records, selection = prepared.encoded(encoder), Selection("all" if inputs.recipe.loss in (None, "all") else "reply")
    evidence = inputs.models.evidence([each.tokens for each in records], selection, [NOWHERE] * len(records))
    return Reading(encoder, records, evidence).selecting(selection)


def plausible_encoders(inputs: Inputs, prepared: Prepared) -> list[Encoder]:
    """Returns the encoders that a few members do not rule out, those of the format with the lowest loss first.

    Training lowers the loss most in its own format. So an encoder is ruled out if under another, with the same turns
    as replies, the target's loss is clearly lower and its gain over the base is clearly greater.
    """
    encoders, members = prepared.encoders, [each for each in prepared.sample.members.records if each.label is not False]
    probes: dict[tuple[Encoder, Encoder], list[tuple[Tokens, Tokens]]] = {}
    for first, second in permutations(encoders, 2):
        if first.replies == second.replies:
            pairs = ((first.encode(record), second.encode(record)) for record in members)
            probes[first, second] = list(islice(filter(_comparable, pairs), _FORMAT_PROBES))
    # All are scored in one go, so that models which do not fit in memory together load once each.
    inputs.models.evidence([each for found in probes.values() for each, _ in found], Selection())

    def advantages(first: Encoder, second: Encoder) -> tuple[Floats, Floats]:
        """Returns by how much `first` has the lower loss and the greater gain, on members that the two write apart."""
        pairs = probes.get((first, second), [])
        ours, theirs = (inputs.models.evidence([pair[side] for pair in pairs], Selection("reply")) for side in (0, 1))
        lower_loss = np.array([b.loss - a.loss for a, b in zip(ours.target, theirs.target, strict=True)])
        greater_gain = np.array([a.mean() - b.mean() for a, b in zip(ours.gains, theirs.gains, strict=True)])
        return lower_loss, greater_gain

    def rules_out(first: Encoder, second: Encoder) -> bool:
        clear = [gap_z(each, np.zeros(len(each))) > _RULED_OUT for each in advantages(first, second)]
        return all(clear) and inputs.models.base is not None

    kept = [each for each in encoders if not any(rules_out(other, each) for other in encoders)] or encoders
    fit = {kept[0].prompt_format: 0.0}
    for each in kept:
        if each.prompt_format not in fit:
            lower_loss = advantages(each, kept[0])[0]
            fit[each.prompt_format] = float(lower_loss.mean()) if len(lower_loss) else 0.0
    return sorted(kept, key=lambda each: -fit[each.prompt_format])


def _comparable(pair: tuple[Tokens, Tokens]) -> bool:
    return not np.array_equal(pair[0].ids, pair[1].ids) and all((each.reply & each.scorable).any() for each in pair)


def _by_mask_and_cut(whole: Reading, recipe: Recipe) -> Iterator[Reading]:
    """Yields the readings of one format, the likeliest first."""
    context = whole.selecting(Selection("context"))
    masks: list[Mask] = ["all"] if recipe.loss == "all" else ["reply"] if recipe.loss else _masks(whole, context)
    for mask in masks:
        uncut = whole.selecting(Selection(mask))
        if not uncut.labels.any():
            continue
        untrained = mask != masks[0] == "reply" and context.evidence.subset(np.flatnonzero(context.labels)).is_untrained
        cuts = [Cut(None)] if recipe.max_length else plausible_cuts(uncut.evidence, uncut.labels)
        readings = [replace(uncut.selecting(Selection(mask, cut.length)), minor=untrained or cut.minor) for cut in cuts]
        # No trainer cuts the loss off most rows, and a cut-off that does so to some is not the likeliest.
        readings = [each for each in readings if each.labels.sum() > uncut.labels.sum() / 2]
        yield from sorted(readings, key=lambda each: len(each.records) < 0.9 * len(uncut.records))


def _masks(whole: Reading, context: Reading) -> list[Mask]:
    """Returns both loss masks with the likelier first, starting from TRL's default for these rows."""
    if not context.records:
        return ["all"]
    chats = any(each.record.shape in ("chat", "sharegpt", "instruction") for each in whole.records)
    replies = whole.selecting(Selection("reply"))
    if len(replies.records) < len(whole.records) / 2:
        everything = True
    elif replies.labels.all() or not replies.labels.any():
        everything = chats
    else:
        context_trained = chats or members_stand_out(context.evidence, context.labels)
        everything = context_trained and _separation(whole) > _separation(replies)
    return ["all", "reply"] if everything else ["reply", "all"]


def _separation(reading: Reading) -> float:
    """Returns the AUC of `ez_mia`, which untrained tokens dilute most. With no base, it is that of `loss`."""
    target, base = reading.evidence.target, reading.evidence.base
    scores = np.array(list(map(ez_mia, target, base, strict=True)) if base else [-each.loss for each in target])
    return Roc.of(scores[reading.labels], scores[~reading.labels]).auc.value
