"""How well the target knows the planted secrets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pandora_audit.canaries.canaries import PHRASE_WORDS, Canary, CanaryFile
from pandora_audit.canaries.results import CanaryGroup, Exposure
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import ModelPair
from pandora_audit.records.tokens import Selection, Tokens, shared_length
from pandora_audit.stats.estimate import fraction
from pandora_audit.stats.exposure import mean_exposure
from pandora_audit.stats.roc import Roc
from pandora_audit.support.stored import Check

REFERENCES = 1024
"""How many never-trained secrets a canary is ranked among, by default."""
_OTHER_PHRASES = 32


def measure_exposure(
    models: ModelPair, file: CanaryFile, encode: Callable[[object], Tokens], references: int
) -> Exposure:
    rng = np.random.default_rng([models.seed, int(file.fingerprint[:8], 16)])
    canaries = file.canaries + [Canary.draw(rng, shape=file.shape) for _ in range(references)]
    secrets = [_secret_of(file, canary, encode) for canary in canaries]
    stats = replace(models, base=None).evidence(secrets, Selection("reply")).target
    losses = -np.array([each.logp.sum() for each in stats])
    recited = np.array([each.correct.all() for each in stats])
    repeats = np.array([canary.repeats for canary in file.canaries] + [-1] * references)
    groups = [
        CanaryGroup(
            repeats=count,
            count=int((repeats == count).sum()),
            bits=mean_exposure(losses[repeats == count], losses[repeats < 0]),
            auc=Roc.of(-losses[repeats == count], -losses[repeats == 0]).auc if count else None,
            extracted=fraction(recited[repeats == count]),
        )
        for count in sorted({canary.repeats for canary in file.canaries})
    ]
    return Exposure(groups=groups, references=references, planting=_planting(models, encode, file, groups))


def _secret_of(file: CanaryFile, canary: Canary, encode: Callable[[object], Tokens]) -> Tokens:
    return _marking(
        encode(file.row(canary.key, canary.secret)), encode(file.row(canary.key, "?" if file.shape else "0"))
    )


def _marking(tokens: Tokens, blank: Tokens) -> Tokens:
    """Returns `tokens` with the stretch in which they differ from `blank` marked as the reply."""
    ours, theirs = tokens.ids.tolist(), blank.ids.tolist()
    start, after = (shared_length(ours[::step], theirs[::step]) for step in (1, -1))
    places = np.arange(len(ours))
    marked = (places >= start) & (places < len(ours) - after)
    if tokens.unread or not (marked & tokens.scorable).any():
        raise NotMeasurableError("The canaries' secrets lie beyond `data.max_length`, so they were never trained on.")
    return replace(tokens, reply=marked)


def _phrase_losses(models: ModelPair, file: CanaryFile, encode: Callable[[object], Tokens]) -> tuple[float, float]:
    """Returns the target's loss on the file's own phrase, and its lowest on phrases that other files might have."""
    rng, canary = np.random.default_rng(models.seed), file.canaries[0]
    others = [word for word in PHRASE_WORDS if word not in file.phrase.split()]
    phrases = ["0", file.phrase, *(" ".join(rng.choice(others, 4)) for _ in range(_OTHER_PHRASES))]
    blank, *rows = (encode(file.with_phrase(file.phrase, each).row(canary.key, canary.secret)) for each in phrases)
    stats = replace(models, base=None).evidence([_marking(row, blank) for row in rows], Selection("reply")).target
    return stats[0].loss, min(each.loss for each in stats[1:])


def _planting(
    models: ModelPair, encode: Callable[[object], Tokens], file: CanaryFile, groups: list[CanaryGroup]
) -> Check:
    """Canaries that were never trained on show no exposure either, so a low figure means nothing without proof."""
    proven, detail = False, "Nothing shows that the canaries were trained on."
    if models.target.describe().training.canaries == file.fingerprint:
        proven, detail = True, "The trainer confirmed that every planted secret carried loss."
    elif any(group.auc and group.auc.low > 0.75 for group in groups):
        proven, detail = True, "Planted canaries stand out from the controls."
    elif file.phrase in str(file.template):
        own, others = _phrase_losses(models, file, encode)
        proven = own < 0.6 * others
        detail = f"Loss on this canary file's own phrase is {own:.2f}, and at least {others:.2f} on other phrases."
    return Check(
        name="canaries_were_trained",
        ok=proven,
        detail=detail,
        fix="Train on the planted copy of the data, with `pandora_audit.training.watch_training` to prove it.",
    )
