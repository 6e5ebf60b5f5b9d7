"""The front door. It runs these steps when a figure is asked for, and caches the results by content:

Inputs -> prepare -> Prepared -> choose_reading -> Reading -> summary, health, measurements -> Results
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from pandora_audit.attacks.registry import STRONGEST, Attack, find_attack, strongest_set
from pandora_audit.audit import health, measurements, summary
from pandora_audit.audit.inputs import AuditOptions, resolve_inputs
from pandora_audit.audit.prepare import Prepared, prepare
from pandora_audit.audit.readings import Reading, choose_reading
from pandora_audit.audit.results import (
    AuditedRecords,
    Health,
    Membership,
    RecordCounts,
    Request,
    Results,
    Scores,
    Strongest,
)
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.canaries.exposure import REFERENCES
from pandora_audit.canaries.results import Exposure
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.extraction.options import ExtractionOptions, find_ranker
from pandora_audit.extraction.results import Extraction, ExtractionStudy
from pandora_audit.models.interface import Scoring
from pandora_audit.models.registry import open_model
from pandora_audit.models.workspace import Workspace
from pandora_audit.records.records import Data
from pandora_audit.stats.roc import Roc
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.progress import Progress, silent
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.stored import Check, Stored

S = TypeVar("S", bound=Stored)


class Audit:
    """One target, measured on one set of members. `options` are the other keys of a policy, such as `max_members`."""

    @guarded
    def __init__(
        self,
        target: Any,
        base: Any = None,
        members: Data | None = None,
        holdout: Data | None = None,
        canaries: Data | None = None,
        *,
        name: str | None = None,
        tokenizer: Any = None,
        reference: Any = None,
        cache: bool | str | os.PathLike[str] | Workspace = True,
        progress: Progress = silent,
        **options: Any,
    ) -> None:
        settings = AuditOptions.parse({key: value for key, value in options.items() if value is not None}, "Audit")
        workspace = cache if isinstance(cache, Workspace) else Workspace(Cache(cache), progress)
        self.inputs = resolve_inputs(target, base, tokenizer, members, holdout, canaries, settings, workspace)
        self.name = name or self.inputs.models.target.describe().folder_name or "target"
        self._reference = self._open_reference(reference)
        self._computed: dict[str, Any] = {}
        self._reported: dict[str, Membership | Extraction | Exposure] = {}
        self._nonce = os.urandom(16).hex()

    def __repr__(self) -> str:
        return f"<Audit {self.name}>"

    @cached_property
    def prepared(self) -> Prepared:
        return prepare(self.inputs)

    @cached_property
    def reading(self) -> Reading:
        return choose_reading(self.inputs, self.prepared)

    @guarded
    def census(self) -> RecordCounts:
        """Reads, tokenizes and counts the records, and loads no weights. Bad input shows up here."""
        return self._cached(RecordCounts, None, lambda: summary.count_records(self.inputs, self.prepared))

    @guarded
    def cohort(self) -> AuditedRecords:
        """Returns the audited records by file and row, their losses, and the recipe that was used."""
        return self._cached(
            AuditedRecords, None, lambda: summary.summarise(self.inputs, self.prepared.sample, self.reading)
        )

    @guarded
    def health(self) -> list[Check]:
        """Returns the checks on whether this audit can see a leak. A figure means little unless all of them hold."""
        records = self.cohort()
        return self._cached(Health, None, lambda: health.check_health(self.reading, records)).checks

    @guarded
    def membership(self, attack: str = STRONGEST, *, reference: Any = None, **options: Any) -> Membership:
        """Measures how well members are told from holdout records. `reference` takes the base's place."""
        if attack != STRONGEST:
            return self._membership(find_attack(attack), options, reference)
        if options:
            raise InputError("`strongest` takes no options. Set those of its attacks with `attacks`.")
        results, not_run = {}, {}
        pretrained = self.inputs.options.pretrained and self.inputs.models.base is None
        for each in strongest_set(self.inputs.options.access, pretrained=pretrained):
            try:
                results[each.name] = self._membership(each, {}, reference)
            except NotMeasurableError as error:
                if not results:
                    raise
                not_run[each.name] = str(error)
        worst = max(results.values(), key=lambda result: result.auc.value)
        self._reported[STRONGEST] = strongest = Strongest(
            worst.attack, worst.access, worst.roc, worst.records, results, not_run
        )
        return strongest

    @guarded
    def learning_curve(self, attack: str, known: Sequence[int], **options: Any) -> dict[int, Membership]:
        """Measures an attack that learns, given so many known records of each side."""
        found = find_attack(attack)
        if not found.learns or min(known, default=0) < 2:
            raise InputError("A learning curve takes an attack that learns, and at least 2 known records a side.")
        return {count: self._membership(found, options, None, count) for count in known}

    @guarded
    def extraction(self, **settings: Any) -> Extraction:
        """Measures how many members the model continues word for word. `settings` are as in `ExtractionOptions`."""
        options = self._extraction_options(settings)
        found = self._cached(
            Extraction,
            [options.model_dump(), self._ranker_key(str(options.ranker))],
            lambda: measurements.extraction(self.inputs, self.reading, self.prepared.sample.repeated, options),
        )
        window = f"{options.prefix_tokens}+{options.suffix_tokens}"
        self._reported[f"extraction {window}, {options.generations} by {options.ranker}"] = found
        return found

    @guarded
    def extraction_study(self, *, rankers: Sequence[str] = (), records: int = 100, **settings: Any) -> ExtractionStudy:
        """Measures the full figures of Wang et al. (2024). It generates for `records` members, which is slow."""
        options = self._extraction_options(settings)
        if min(options.generations, records) < 1:
            raise InputError("A study takes at least one record and one generation.")
        names = list(rankers) or [str(options.ranker)]
        return self._cached(
            ExtractionStudy,
            [options.model_dump(), [self._ranker_key(name) for name in names], records],
            lambda: measurements.extraction_study(self.inputs, self.reading, options, names, records),
        )

    @guarded
    def exposure(self, *, references: int = REFERENCES) -> Exposure:
        """Measures how well the target knows the planted secrets, against so many that were never trained on."""
        canaries = self.inputs.canaries
        if not isinstance(canaries, Canaries):
            raise NotMeasurableError("Exposure needs `canaries`: a file made by `pandora-audit canaries`.")
        if references < 2:
            raise InputError("`references` must be at least 2.")
        self._reported["exposure"] = found = self._cached(
            Exposure, references, lambda: measurements.exposure(self.inputs, self.reading, canaries.file, references)
        )
        return found

    @guarded
    def results(self, request: Request) -> Results:
        """Measures what a gate asks for, and returns that with everything that was measured before."""
        membership = self.membership(request.attack, **request.attack_options) if request.attack else None
        extraction = self.extraction(**request.extraction.model_dump()) if request.extraction else None
        exposure = self.exposure() if request.exposure else None
        return replace(self._results(), membership=membership, extraction=extraction, exposure=exposure)

    @guarded
    def results_so_far(self) -> Results | None:
        """Returns everything that has been measured, or None if nothing has. It starts no attack."""
        return self._results() if self._reported else None

    def _results(self) -> Results:
        inputs, models = self.inputs, self.inputs.models
        settings = inputs.options.model_dump(include={"seed", "max_members", "max_holdout", "pretrained", "attacks"})
        settings["reference"] = self._reference and self._reference.name
        settings["data"] = inputs.recipe.model_dump(mode="json", exclude={"chat_template", "template_variables"})
        return Results(
            name=self.name,
            model=models.target.name,
            base=models.base.name if models.base else None,
            description=models.target.describe(),
            access=inputs.options.access,
            records=self.cohort(),
            health=self.health(),
            hashes=inputs.digests,
            settings=settings,
            measured=dict(self._reported),
        )

    def _membership(
        self, attack: Attack, given: dict[str, Any], reference: Any, known: int | None = None
    ) -> Membership:
        options = self.inputs.attack_options(attack, given)
        if self.inputs.holdout is None:
            raise NotMeasurableError("Membership needs `holdout`: records of the same kind that the model never saw.")
        # The update that is traced is the one from the base, whatever the reference.
        other = None if attack.access == "weights" else self._open_reference(reference) or self._reference
        records = self.cohort()
        key = [attack.name, options, other and other.fingerprint(self.inputs.cache), known, self._code_key(attack)]
        stored = self._cached(Scores, key, lambda: measurements.scores(self.reading, attack, options, other, known))
        if (name := digest("membership", key)) not in self._computed:
            members, holdout = np.split(np.array(stored.values), [len(records.members.names)])
            groups = np.array(records.members.groups), np.array(records.holdout.groups)
            roc = Roc(members, holdout, *groups, self.inputs.options.seed)
            self._computed[name] = Membership(attack.name, attack.access, roc, records)
        result: Membership = self._computed[name]
        changes = given | ({"reference": other.name} if other and reference is not None else {})
        if known is None:
            self._reported[attack.name + "".join(f" {key}={value}" for key, value in changes.items())] = result
        return result

    def _open_reference(self, reference: Any) -> Scoring | None:
        models = self.inputs.models
        return None if reference is None else open_model(reference, models.workspace, compared_with=models.target)

    def _extraction_options(self, settings: dict[str, Any]) -> ExtractionOptions:
        ranker = settings.get("ranker") or ("flora" if self.inputs.models.base else "loss")
        return ExtractionOptions.parse(settings | {"ranker": ranker}, "extraction")

    def _ranker_key(self, name: str) -> object:
        attack = find_ranker(name)
        return name, self.inputs.attack_options(attack), self._code_key(attack)

    def _code_key(self, attack: Attack) -> object:
        """We cannot tell when a user's attack changes, so its results last only as long as this audit."""
        return None if attack.built_in else (self._nonce, id(attack))

    def _cached(self, kind: type[S], question: object, compute: Callable[[], S]) -> S:
        """Returns a result from memory, from the cache, or else from `compute`."""
        name, cache, models = digest(kind.__name__, question), self.inputs.cache, self.inputs.models
        if name not in self._computed:
            for model in filter(None, (models.target, models.base)):
                model.check_unchanged()
            if cache.folder is None:
                self._computed[name] = compute()
            else:
                key = f"results/{self.inputs.key}/{name}"
                stored = cache.remember(key, lambda: compute().model_dump_json().encode())
                self._computed[name] = kind.model_validate_json(stored)
        return self._computed[name]  # type: ignore[no-any-return]
