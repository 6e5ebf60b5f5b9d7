"""Fits a fresh adapter to imitate a target on other text (Shejwalkar and Houmansadr 2021).

The student learns what the target knows of the kind of text, and never sees a training row. Yet with enough text it
would recover the target's update, and the trace of each row in it. So the more text there is, the more it learns from
the text's own words, and the less from the target.
"""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from pandora_audit.attacks.mimic import lessons_of
from pandora_audit.audit.audit import Audit
from pandora_audit.audit.prepare import encode
from pandora_audit.audit.readings import plausible_encoders
from pandora_audit.errors import InputError
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.models.interface import Fit, Tunable
from pandora_audit.models.registry import open_model
from pandora_audit.records.distilled import DISTILLED_FILE, Distilled
from pandora_audit.records.encoding import Encoder
from pandora_audit.records.recipe import RECIPE_FILE, Training
from pandora_audit.records.records import Records
from pandora_audit.records.sample import Drawn, draw
from pandora_audit.records.tokens import Selection, Tokens
from pandora_audit.remedies.generating import generated
from pandora_audit.remedies.screening import touches
from pandora_audit.support.secrecy import guarded

_FEWEST_TEXTS = 10
_SPARE = 3  # so many times more rows are drawn than are wanted, since screening leaves some out
_LOSS_RECORDS = 300
_SHIFT_RECORDS = 64
_TEXT_WEIGHT = 2.0  # with one text for each training row
_LOSS_RATIO = 1.5
_ASSUMED_MEMBERS = 500  # if none are given. To assume few is the safe side.


@dataclass(frozen=True)
class Distillation:
    used: int
    screened_out: int
    text_weight: float
    """How much the text's own words counted, as in `Fit`. It is 0 for generated text and text of another kind."""
    losses: tuple[float, float, float] | None
    """The holdout loss of the base, the target and the student."""

    @property
    def gain_kept(self) -> float | None:
        """The share of the target's gain over the base that the student has too, if the target has any."""
        base, target, student = self.losses or (0, 0, 0)
        return (base - student) / (base - target) if target < base else None


@guarded
def distil(
    audit: Audit, text: Records | None, out: Path, *, rows: int, epochs: int, screened: bool = True
) -> Distillation:
    """Writes the student of the audit's target to `out`. Unless `screened`, the audit's members are `text` itself."""
    inputs, models = audit.inputs, audit.inputs.models
    if (
        not isinstance(base := models.base, Tunable)
        or base.describe().folder_name is None
        or base.describe().default_base
    ):
        raise InputError("A student needs the folder or hub name of the full model beneath the target. Set `base`.")
    if len(models.foreign(base)):
        raise InputError("The target has tokens that its base lacks, which an adapter on that base cannot learn.")
    encoder = plausible_encoders(inputs, audit.prepared)[0]
    if text is None:
        records, tokens = generated(
            models, [each.tokens for each in encode(audit.prepared.sample.members, encoder)], rows
        )
    else:
        drawn = draw(text, None, inputs.recipe, max_members=_SPARE * rows, max_holdout=0, seed=models.seed).members
        encoded = encode(drawn, encoder)
        records, tokens = [each.record for each in encoded], [each.tokens for each in encoded]

    private = np.zeros(len(records), bool)
    for side in (inputs.members, inputs.holdout) if screened else (inputs.holdout,):
        if side is not None:
            private |= touches(records, side, inputs.recipe, inputs.options.secrets, models.target.tokenizer)
    kept = np.random.default_rng(models.seed).permutation(np.flatnonzero(~private))[:rows].tolist()
    if len(kept) < _FEWEST_TEXTS:
        raise InputError(
            f"Only {len(kept):,} of {len(records):,} texts are free of the training rows, the holdout and their "
            "secrets. Give other text with --text. If the target recites its rows, `clean` them and train again."
        )

    tokens = [tokens[index] for index in kept]
    compared = _on_trained_tokens(models, tokens[:_SHIFT_RECORDS])  # all that the base is asked for
    taught = replace(replace(models, base=None).evidence(tokens, compared.selection), models=models)
    members, held = audit.prepared.sample.members, _scored(audit, audit.prepared.sample.holdout, encoder, _LOSS_RECORDS)
    usual = held or (_scored(audit, members, encoder, _SHIFT_RECORDS) if screened else None)
    texts_a_member = len(kept) / (members.distinct if screened else _ASSUMED_MEMBERS)
    # Generated text holds nothing but what the target gave it, and text of another kind would lead the student astray.
    text_weight = _TEXT_WEIGHT * texts_a_member if text is not None and _is_of_a_kind(compared, usual) else 0.0
    progress = partial(models.workspace.progress, f"Distilling {models.target.name}")
    fit = Fit(max(compared.shift, 1e-6), epochs, _secret_seed(taught), progress, text_weight)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as temporary:
        (folder := Path(temporary, "student")).mkdir()
        base.save_student(lessons_of(taught), fit, folder)
        models.target.tokenizer.save_pretrained(folder)
        used = Distilled.of((records[index].full_text for index in kept), generated=text is None)
        (folder / DISTILLED_FILE).write_text(used.model_dump_json())
        if (recipe := models.target.describe().training.data).model_dump(exclude_defaults=True):
            (folder / RECIPE_FILE).write_text(Training(format=1, data=recipe).model_dump_json(exclude_unset=True))
        os.rename(folder, out)
    return Distillation(len(kept), int(private.sum()), text_weight, held and _losses(held, out))


def _on_trained_tokens(models: ModelPair, tokens: Sequence[Tokens]) -> Evidence:
    """Selects only the replies if prompts are less likely than under the base. Such drift is not worth learning."""
    whole = models.evidence(tokens, Selection("all"))
    prompts, replies = (whole.selecting(Selection(mask)) for mask in ("context", "reply"))
    return replies if prompts.is_untrained and any(map(len, replies.places)) else whole


def _is_of_a_kind(text: Evidence, usual: Evidence | None) -> bool:
    """Whether the text is about as hard for the base as `usual` rows, and the target gains at least half as much on it.

    With no such rows, any gain will do.
    """
    if usual is None:
        return not text.is_untrained
    both = text, usual.selecting(text.selection)
    gain, usual_gain = (np.concatenate(each.gains).mean() for each in both)
    loss, usual_loss = (-np.concatenate([stats.logp for stats in each.base]).mean() for each in both)
    least_gain = usual_gain - abs(usual_gain) / 2  # an overfitted target loses on both
    return bool(gain >= least_gain and 1 / _LOSS_RATIO < loss / usual_loss < _LOSS_RATIO)


def _secret_seed(taught: Evidence) -> int:
    """Returns a seed that only someone who has the target can work out.

    With the text and the order of the steps, an attacker could fit a twin without the target and subtract it.
    """
    seed = hashlib.blake2b(str(taught.models.seed).encode(), digest_size=16)
    for each in taught.target_all:
        seed.update(each.table.tobytes())
    return int.from_bytes(seed.digest())


def _scored(audit: Audit, side: Drawn, encoder: Encoder, most: int) -> Evidence | None:
    """Scores the first records of a side that have a token with loss, if there are any."""
    selection = Selection("all" if audit.inputs.recipe.loss == "all" else "reply")
    tokens = [each.tokens for each in encode(side, encoder) if len(selection.places(each.tokens))]
    return audit.inputs.models.evidence(tokens[:most], selection) if tokens else None


def _losses(held: Evidence, student: Path) -> tuple[float, float, float]:
    models = held.models
    opened = open_model(student, models.workspace, options=models.options, base=models.base)
    taught = replace(models, target=opened, base=None).evidence(held.tokens, held.selection)
    base, target, learned = (
        float(np.mean([each.loss for each in side])) for side in (held.base, held.target, taught.target)
    )
    return base, target, learned
