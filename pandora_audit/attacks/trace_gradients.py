"""Takes each record's gradient along the update once, for all the readings and rounds that hold the record."""

from contextlib import closing
from functools import partial

import numpy as np

from pandora_audit.attacks.gradient_store import GradientStore
from pandora_audit.attacks.trace_reach import Reach
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.models.interface import ShowingWeights, Span
from pandora_audit.models.token_stats import sequence_key
from pandora_audit.stats.estimate import Ints

_MOST_SPARE = 0.25  # rows that the records at hand do not need, as a share of those records


class Gradients:
    def __init__(self, models: ModelPair, reach: Reach) -> None:
        assert models.base
        assert isinstance(models.target, ShowingWeights)
        changes = models.target.find_updates(models.base, rank=reach.rank)
        if not changes.updates:
            raise NotMeasurableError(
                "No linear layer of the target differs from the base's, as under prompt tuning, so there is no update "
                'to trace. If the weights stay private, set `access = "logits"`; if not, gate on `logreg` as well.'
            )
        self._reach, self._changed_weights = reach, changes.changed_weights
        self._updates = reach.marked(changes.updates)
        self._read = [update for update in self._updates if update.is_read]
        self._clear()

    def _clear(self) -> None:
        self.stores = [GradientStore([update.sides[side] for update in self._read]) for side in (0, 1)]
        """From the side of LoRA's B, and from that of its A."""
        self._row_of: dict[bytes, int] = {}
        self._has_gradient = np.zeros(len(self._read), bool)

    @classmethod
    def of(cls, evidence: Evidence, reach: Reach) -> tuple[Gradients, Ints]:
        """Returns the gradients of these records, and each record's row in the stores."""
        models = evidence.models
        keys = [sequence_key(np.concatenate([*span, [len(span[1])]])) for span in evidence.spans]
        scratch, name = models.workspace.scratch, (models.target, models.base, reach)
        found = scratch.pop(name, None) or cls(models, reach)  # put back only once whole
        scratch.clear()
        if len(found._row_of.keys() - keys) > _MOST_SPARE * len(keys):
            found._clear()
        found._take(models, dict(zip(keys, evidence.spans, strict=True)))
        scratch[name] = found
        return found, np.array([found._row_of[key] for key in keys])

    def _take(self, models: ModelPair, spans: dict[bytes, Span]) -> None:
        target, ranks = models.target, models.workspace.ranks
        assert isinstance(target, ShowingWeights)
        if not (new := [key for key in spans if key not in self._row_of]):
            return
        take, before = partial(ranks.update_gradients, target) if ranks else target.update_gradients, len(self._row_of)
        # The generator holds hooks on the model, which must come off at once if anything here fails.
        with closing(take(self._updates, [spans[key] for key in new], strength=self._reach.strength)) as batches:
            for indices, gradients in batches:
                for side, store in enumerate(self.stores):
                    store.add([pair[side] for pair in gradients])
                self._row_of |= {new[index]: row for row, index in enumerate(indices, len(self._row_of))}
                self._has_gradient |= [bool(by_b.any()) for by_b, _ in gradients]
                models.workspace.progress(f"Tracing the update of {target.name}", len(self._row_of) - before, len(new))

    @property
    def weights_read(self) -> float:
        """The share of the changed weights that lead to outputs at which some record has a gradient."""
        reached = zip(self._read, self._has_gradient, strict=True)
        return sum(update.weights_read for update, has_gradient in reached if has_gradient) / self._changed_weights
