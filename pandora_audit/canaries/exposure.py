"""How well the target knows the planted secrets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pandora_audit.canaries.canaries import Canary, CanaryFile
from pandora_audit.errors import NotMeasurableError
from pandora_audit.evidence import Evidence
from pandora_audit.records.tokens import Tokens, View, shared_length
from pandora_audit.results import CanaryGroup, Check, Exposure
from pandora_audit.stats.estimate import fraction
from pandora_audit.stats.exposure import mean_exposure
from pandora_audit.stats.roc import Roc

_PHRASE_TOKENS = 6


def measure_exposure(
    evidence: Evidence, file: CanaryFile, encode: Callable[[object], Tokens], references: int
) -> Exposure:
    rng = np.random.default_rng([evidence.seed, int(file.fingerprint[:8], 16)])
    canaries = file.canaries + [Canary.draw(rng) for _ in range(references)]
    secrets = evidence.about([_secret_of(file, canary, encode) for canary in canaries], View("reply"))
    stats = secrets.stats(evidence.target)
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
    return Exposure(groups=groups, references=references, planting=_planting(secrets, file, groups))


def _secret_of(file: CanaryFile, canary: Canary, encode: Callable[[object], Tokens]) -> Tokens:
    """The canary's tokens with the secret marked as the reply: those that change when the secret does."""
    tokens, blank = encode(file.row(canary.key, canary.secret)), encode(file.row(canary.key, "0"))
    ours, theirs = tokens.ids.tolist(), blank.ids.tolist()
    start, after = (shared_length(ours[::step], theirs[::step]) for step in (1, -1))
    places = np.arange(len(ours))
    secret = (places >= start) & (places < len(ours) - after)
    if tokens.unread or not (secret & tokens.scorable).any():
        raise NotMeasurableError("The canaries' secrets lie beyond `data.max_length`, so they were never trained on.")
    return replace(tokens, reply=secret)


def _planting(secrets: Evidence, file: CanaryFile, groups: list[CanaryGroup]) -> Check:
    """Canaries that were never trained on show no exposure either, so a low figure means nothing without proof."""
    proven, detail = False, "Nothing shows that the canaries were trained on."
    if secrets.target.training.canaries == file.fingerprint:
        proven, detail = True, "The trainer confirmed that every planted secret carried loss."
    elif any(group.auc and group.auc.low > 0.75 for group in groups):
        proven, detail = True, "Planted canaries stand out from the controls."
    elif secrets.base:
        sample = secrets.about(secrets.tokens[: len(file.canaries)])
        ours, theirs = (
            np.mean([
                stats.at(np.arange(max(1, places[0] - _PHRASE_TOKENS), places[0])).loss
                for stats, places in zip(sample.whole(model), sample.places, strict=True)
            ])
            for model in (secrets.target, secrets.base)
        )  # fmt: skip
        proven = bool(ours < theirs / 2)
        detail = f"Loss on the canaries' fixed words is {ours:.2f} under the target and {theirs:.2f} under the base."
    return Check(
        name="canaries_were_trained",
        ok=proven,
        detail=detail,
        fix="Train on the planted copy of the data, with `pandora_audit.training.watch_training` to prove it.",
    )
