"""Counts and names the audited records, with none of their text."""

import hashlib
from collections.abc import Sequence

import numpy as np

from pandora_audit.attacks.registry import ATTACKS
from pandora_audit.audit.inputs import Inputs
from pandora_audit.audit.prepare import EncodedRecord, Prepared, encode, groups_of, people_of
from pandora_audit.audit.readings import Reading
from pandora_audit.audit.results import AuditedRecords, Counts, Coverage, Readings, RecipeUsed, RecordCounts, Side
from pandora_audit.extraction.options import ExtractionOptions
from pandora_audit.extraction.windows import find_windows
from pandora_audit.models.interface import Description
from pandora_audit.records.sample import Sample
from pandora_audit.records.tokens import Selection
from pandora_audit.stats.estimate import effective_count
from pandora_audit.stats.roc import Roc
from pandora_audit.support.files import digest


def count_records(inputs: Inputs, prepared: Prepared) -> RecordCounts:
    """Returns what can be said before any weights load, assuming TRL's defaults."""
    selection = Selection("all" if inputs.recipe.loss == "all" else "reply")
    records = prepared.encoded(prepared.encoders[0])
    members, holdout = (_counts(inputs, prepared.sample, records, selection, member=side) for side in (True, False))
    return RecordCounts(members=members, holdout=holdout, size=inputs.models.target.size())


def summarise(inputs: Inputs, prepared: Prepared, readings: Sequence[Reading]) -> Readings:
    each = [_audited_records(inputs, prepared.sample, reading) for reading in readings]
    each[0] = each[0].model_copy(update={"context_auc": _context_auc(readings[0])})
    return Readings(each=each, coverage=_coverage(prepared, readings))


def _coverage(prepared: Prepared, readings: Sequence[Reading]) -> Coverage:
    members = {id(each.record): each for each in encode(prepared.sample.members, readings[0].encoder)}
    scored = {key: np.zeros(len(each.tokens.ids), bool) for key, each in members.items()}
    for reading in readings:
        for each, places in zip(reading.records, reading.evidence.places, strict=True):
            if id(each.record) in members and np.array_equal(each.tokens.ids, members[id(each.record)].tokens.ids):
                scored[id(each.record)][places] = True
    tokens = [each.tokens for each in members.values()]
    total = sum(len(each.sequence) - 1 + each.unread for each in tokens)
    prompts = sum(
        int((~each.reply & ~own)[1 : len(each.sequence)].sum())
        for each, own in zip(tokens, scored.values(), strict=True)
    )
    sample = prepared.sample
    return Coverage(
        rows=sum(each.repeats for key, each in members.items() if scored[key].any()),
        tokens=sum(int(each.sum()) for each in scored.values()) / total,
        prompt_tokens=prompts / total,
        cut_tokens=sum(each.unread for each in tokens) / total,
        fields_left_out=list(sample.members.left_out),
        base_verified=prepared.base_verified,
        hidden_by_server=_hidden_by_server(readings[0].evidence.models.target.describe()),
    )


def _hidden_by_server(model: Description) -> list[str]:
    gaps = {
        "whether the server's weights are quantised": model.host
        and not (model.only_writes or model.quantization_scheme),
        "what only sampling would bring out": model.only_writes,
        "prompts and user turns, which a chat API does not continue": model.only_chats,
    }
    return [gap for gap, applies in gaps.items() if applies]


def _audited_records(inputs: Inputs, sample: Sample, reading: Reading) -> AuditedRecords:
    records, evidence, encoder = reading.records, reading.evidence, reading.encoder
    # A baseline lists records in an order keyed by `secret`, which takes the whole sample to work out.
    keys = [
        hashlib.sha256(bytes([each.member]) + each.record.text.encode(errors="replace")).digest() for each in records
    ]
    secret = hashlib.sha256(b"".join(sorted(keys))).digest()

    people = people_of(sample)

    def side(*, member: bool) -> Side:
        indices = np.flatnonzero(reading.labels == member).tolist()
        loss, base_loss = (
            float(np.nanmean([stats[index].loss for index in indices])) if indices and stats else None
            for stats in ([] if inputs.models.only_writes else evidence.target, evidence.base)
        )
        shuffled = [hashlib.sha256(secret + keys[index]).digest() for index in indices]
        return Side(
            counts=_counts(inputs, sample, records, evidence.selection, member=member, by_person=reading.by_person),
            names=[records[index].record.name for index in indices],
            people=[people[records[index].record.name] for index in indices],
            groups=reading.groups[indices].tolist(),
            repeats=[records[index].repeats for index in indices],
            hashes=[digest(records[index].record.text, records[index].record.details) for index in indices],
            shuffle=sorted(range(len(indices)), key=shuffled.__getitem__),
            loss=loss,
            base_loss=base_loss,
        )

    shapes = sorted({each.record.shape for each in records})
    guessable = ["loss", "max_length"] + ["prompt_format"] * (
        encoder.prompt_format is not None and not inputs.recipe_was_saved
    )
    label = records[0].record.label
    variants = [
        encoder.variant,
        None if label is None else f"rows labelled {str(label).lower()}",
        f"by person (`{sample.members.person_column}`)" if reading.by_person else None,
    ]
    recipe = RecipeUsed(
        shapes=list(shapes),
        loss="all tokens" if evidence.selection.mask == "all" else "replies only",
        max_length=min(evidence.selection.max_length or encoder.limit, encoder.limit),
        prompt_format=encoder.prompt_format,
        chat_template=digest(encoder.template) if encoder.template else None,
        inferred=[key for key in guessable if getattr(inputs.recipe, key) is None],
        tokens_new_to_base=len(encoder.foreign),
        variant=", ".join(filter(None, variants)),
    )
    return AuditedRecords(
        members=side(member=True),
        holdout=side(member=False),
        recipe=recipe,
        fingerprint=hashlib.sha256(secret).hexdigest()[:16],
        device=inputs.models.target.size().device,
        minor=reading.minor,
    )


def _context_auc(reading: Reading) -> float | None:
    context = reading.selecting(Selection("context", reading.evidence.selection.max_length))
    labels = context.labels
    if labels.all() or not labels.any() or reading.evidence.models.only_writes:
        return None
    if np.isnan([each.loss for each in context.evidence.target]).any():
        return None
    attack = ATTACKS["flora" if context.evidence.base else "loss"]
    scores = np.array(attack.scores(context.evidence, labels, context.groups, {}).values)
    return Roc.of(scores[labels], scores[~labels]).auc.value


def _counts(
    inputs: Inputs,
    sample: Sample,
    records: Sequence[EncodedRecord],
    selection: Selection,
    *,
    member: bool,
    by_person: bool = False,
) -> Counts:
    source, drawn = (inputs.members, sample.members) if member else (inputs.holdout, sample.holdout)
    side, window = [each for each in records if each.member == member], ExtractionOptions()
    tokens, kinds = [each.tokens for each in side], {each.record.label is False for each in records}
    apart = by_person and not member
    shared = [each for each in drawn.records if apart and each.person in sample.people_in_training]
    return Counts(
        source="" if source is None else source.name,
        read=drawn.read,
        empty=drawn.empty,
        distinct=drawn.distinct,
        sampled=len(drawn.records) + drawn.overlapping + drawn.shared_group,
        overlapping=drawn.overlapping,
        shared_group=drawn.shared_group + len(shared),
        unusable=sum((each.label is False) in kinds for each in drawn.records)
        - sum((each.label is False) in kinds for each in shared)
        - len(side),
        truncated=sum(each.unread > 0 or len(each.sequence) > (selection.max_length or np.inf) for each in tokens),
        unread=sum(each.unread > 0 for each in tokens),
        audited=len(side),
        independent=round(effective_count(groups_of(side, by_person=by_person))) if side else 0,
        long_enough=len(
            {each.record for each in find_windows(tokens, selection, window.prefix_tokens, window.suffix_tokens)}
        ),
        tokens=sum(len(each.sequence) for each in tokens),
    )
