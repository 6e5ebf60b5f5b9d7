"""An audit of the first records of another's sample. The two share their scores and gradients."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from pandora_audit.audit.audit import Audit
from pandora_audit.audit.people import with_people
from pandora_audit.audit.readings import Reading
from pandora_audit.models.token_stats import TokenStats
from pandora_audit.support.stored import Check, Stored


class Part(Audit):
    _brief = True

    def __init__(self, whole: Audit, count: int) -> None:
        """Takes the first `count` records a side."""
        options = whole.inputs.options.model_copy(update={"max_members": count, "max_holdout": count})
        self._start(replace(whole.inputs, options=options, whole=whole.inputs), whole.name)

    def _release_gradients(self) -> None:
        """Keeps them, since the next part and the whole hold these records too."""


class UnscoredPart(Part):
    """A part for `update_trace` alone, which reads no scores and so can do without the scoring pass.

    Its recipe, losses and health checks are those of a smaller part that has been `scored`.
    """

    def __init__(self, whole: Audit, count: int, scored: Part) -> None:
        super().__init__(whole, count)
        self.scored = scored

    @cached_property
    def readings(self) -> list[Reading]:
        likeliest = self.scored.readings[0]
        evidence, undesirable = likeliest.evidence, likeliest.records[0].record.label is False
        encoded = self.prepared.encoded(likeliest.encoder)
        records = [each for each in encoded if (each.record.label is False) == undesirable]

        def filled(stats: list[TokenStats]) -> list[TokenStats]:
            """Returns the statistics that are known, and NaN for the rest."""
            known = {id(each.record): own for each, own in zip(likeliest.records, stats, strict=True)}
            unknown = (TokenStats(np.full((len(each.tokens.sequence) - 1, 5), np.nan)) for each in records)
            return [known.get(id(each.record), own) for each, own in zip(records, unknown, strict=True)]

        tokens, base_all = [each.tokens for each in records], evidence.base_all and filled(evidence.base_all)
        evidence = replace(evidence, tokens=tokens, target_all=filled(evidence.target_all), base_all=base_all)
        reading = Reading(likeliest.encoder, records, evidence).selecting(evidence.selection)
        return with_people([reading], self.prepared.sample)

    def health(self) -> list[Check]:
        return self.scored.health()

    def _key(self, kind: type[Stored], question: object) -> str:
        return super()._key(kind, [question, self.scored.inputs.key])
