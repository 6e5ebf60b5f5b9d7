"""The front door. Work is lazy, shared between attacks, and remembered by content."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePath
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pandora_audit.attacks.registry import STRONGEST, Attack, find_attack, strongest_set
from pandora_audit.canaries.canaries import Canaries, as_canaries
from pandora_audit.errors import InputError, NotMeasurableError
from pandora_audit.extraction.options import ExtractionOptions, find_ranker
from pandora_audit.inputs import AuditOptions, Inputs
from pandora_audit.models.model import Model, base_of, pair
from pandora_audit.models.options import ModelOptions
from pandora_audit.records.recipe import Recipe
from pandora_audit.records.records import Data, Records
from pandora_audit.results import (
    Census,
    Check,
    Cohort,
    Exposure,
    Extraction,
    ExtractionStudy,
    Health,
    Membership,
    Scores,
    Stored,
    Strongest,
)
from pandora_audit.stats.roc import Roc
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.progress import Progress, silent
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.settings import Access

if TYPE_CHECKING:
    from pandora_audit.examination import Examination

S = TypeVar("S", bound=Stored)


class Audit:
    """One target, measured on one set of members. The keywords are those of the policy file."""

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
        access: Access = "weights",
        pretrained: bool = False,
        max_members: int = 2000,
        max_holdout: int | None = None,
        probe_repeated: int = 20,
        seed: int = 0,
        data: Mapping[str, Any] | Recipe | None = None,
        model: Mapping[str, Any] | ModelOptions | None = None,
        attacks: Mapping[str, Mapping[str, Any]] | None = None,
        cache: bool | str | os.PathLike[str] = True,
        progress: Progress = silent,
    ) -> None:
        options = AuditOptions.parse(
            {
                "access": access,
                "pretrained": pretrained,
                "max_members": max_members,
                "max_holdout": max_holdout,
                "probe_repeated": probe_repeated,
                "seed": seed,
                "data": data or {},
                "model": model or {},
                "attacks": attacks or {},
            },
            "Audit",
        )
        for attack, given in options.attacks.items():
            find_attack(attack).options(given)
        planted = None if canaries is None else as_canaries(canaries)
        if members is None and isinstance(planted, Canaries):
            members, holdout = planted.side(planted=True), planted.side(planted=False)
        members = planted if members is None else members
        if members is None:
            raise InputError("An audit needs `members`, the records that the model was trained on, or `canaries`.")
        models = pair(target, base, options.model if model else None, tokenizer)
        sides = _records(members, "members"), None if holdout is None else _records(holdout, "holdout")
        self.inputs = Inputs(*models, *sides, planted, options, Cache(cache), progress)
        self.name = name or ("target" if models[0].is_live else PurePath(models[0].name).name or models[0].name)
        self.measured: dict[str, Membership | Extraction | Exposure] = {}
        """What has been measured so far, by label. Reports show this."""
        self._reference = reference
        self._references: dict[object, Model | None] = {}
        self._results: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"<Audit {self.name}>"

    @guarded
    def membership(self, attack: str = STRONGEST, *, reference: Any = None, **options: Any) -> Membership:
        """Can members be told from holdout records? `reference` takes the base's place in attacks that compare."""
        if attack != STRONGEST:
            return self._membership(find_attack(attack), options, reference)
        if options:
            raise InputError("`strongest` takes no options. Set those of its attacks with `attacks`.")
        results, not_run = {}, {}
        pretrained = self.inputs.options.pretrained and self.inputs.base is None
        for each in strongest_set(self.inputs.options.access, pretrained=pretrained):
            try:
                results[each.name] = self._membership(each, {}, reference)
            except NotMeasurableError as error:
                if not results:
                    raise
                not_run[each.name] = str(error)
        worst = max(results.values(), key=lambda result: result.auc.value)
        self.measured[STRONGEST] = strongest = Strongest(
            worst.attack, worst.access, worst.roc, worst.cohort, results, not_run
        )
        return strongest

    @guarded
    def learning_curve(self, attack: str, known: Sequence[int], **options: Any) -> dict[int, Membership]:
        """An attack that learns, given so many known records of each side."""
        found = find_attack(attack)
        if not found.learns or min(known, default=0) < 2:
            raise InputError("A learning curve takes an attack that learns, and at least 2 known records a side.")
        return {count: self._membership(found, options, None, count) for count in known}

    @guarded
    def extraction(
        self, *, prefix_tokens: int = 50, suffix_tokens: int = 50, generations: int = 20, ranker: str | None = None
    ) -> Extraction:
        """Can members' words be recovered from their beginnings?"""
        options = self._extraction_options(prefix_tokens, suffix_tokens, generations, ranker)
        assert options.ranker
        key = [options.model_dump(), self._ranker_key(options.ranker)]
        found = self._remember(Extraction, key, lambda: _engine().extraction(self.examination, options))
        self.measured[f"extraction {prefix_tokens}+{suffix_tokens}, {generations} by {options.ranker}"] = found
        return found

    @guarded
    def extraction_study(
        self,
        *,
        prefix_tokens: int = 50,
        suffix_tokens: int = 50,
        generations: int = 20,
        rankers: Sequence[str] = (),
        records: int = 100,
    ) -> ExtractionStudy:
        """The full figures of Wang et al. (2024). It generates for each of `records` members, so it is slow."""
        options = self._extraction_options(prefix_tokens, suffix_tokens, generations, None)
        if min(generations, records) < 1:
            raise InputError("A study takes at least one record and one generation.")
        names = list(rankers) or [str(options.ranker)]
        key = [options.model_dump(), [self._ranker_key(name) for name in names], records]
        return self._remember(
            ExtractionStudy, key, lambda: _engine().extraction_study(self.examination, options, names, records)
        )

    @guarded
    def exposure(self, *, references: int = 1024) -> Exposure:
        """How well the target knows the planted secrets, against so many that were never trained on."""
        canaries = self.inputs.canaries
        if not isinstance(canaries, Canaries):
            raise NotMeasurableError("Exposure needs `canaries`: a file made by `pandora-audit canaries`.")
        if references < 2:
            raise InputError("`references` must be at least 2.")
        found = self._remember(
            Exposure, references, lambda: _engine().exposure(self.examination, canaries.file, references)
        )
        self.measured["exposure"] = found
        return found

    @guarded
    def health(self) -> list[Check]:
        """Whether this audit is able to see a leak. A figure means little unless every check holds."""
        cohort = self.cohort()
        return self._remember(Health, None, lambda: self.examination.health(cohort)).checks

    @guarded
    def census(self) -> Census:
        """Reads and tokenizes the records, and loads no weights. Bad input shows up here."""
        return self._remember(Census, None, lambda: self.examination.census())

    @guarded
    def cohort(self) -> Cohort:
        """The audited records by file and row, their losses, and the recipe that was used."""
        return self._remember(Cohort, None, lambda: self.examination.cohort())

    @property
    def reference_name(self) -> str | None:
        reference = self._reference_model(None)
        return reference.name if reference else None

    @cached_property
    def examination(self) -> "Examination":
        from pandora_audit.examination import Examination

        return Examination(self.inputs)

    def _membership(
        self, attack: Attack, given: dict[str, Any], reference: Any, known: int | None = None
    ) -> Membership:
        options = self.inputs.attack_options(attack, given)
        if self.inputs.holdout is None:
            raise NotMeasurableError("Membership needs `holdout`: records of the same kind that the model never saw.")
        # The update that is traced is the one from the base, whatever the reference.
        other = None if attack.access == "weights" else self._reference_model(reference)
        cohort = self.cohort()
        key = [attack.name, options, other and other.digest(self.inputs.cache), known, self._code_key(attack)]
        stored = self._remember(Scores, key, lambda: _engine().scores(self.examination, attack, options, other, known))
        if (name := digest("membership", key)) not in self._results:
            members, holdout = np.split(np.array(stored.values), [len(cohort.members.names)])
            groups = np.array(cohort.members.groups), np.array(cohort.holdout.groups)
            roc = Roc(members, holdout, *groups, self.inputs.options.seed)
            self._results[name] = Membership(attack.name, attack.access, roc, cohort)
        result: Membership = self._results[name]
        changes = given | ({"reference": other.name} if other and reference is not None else {})
        if known is None:
            self.measured[attack.name + "".join(f" {key}={value}" for key, value in changes.items())] = result
        return result

    def _reference_model(self, reference: Any) -> Model | None:
        reference = self._reference if reference is None else reference
        if reference is None:
            return None
        key = os.fspath(reference) if isinstance(reference, str | os.PathLike) else reference
        if key not in self._references:
            self._references[key] = base_of(self.inputs.target, reference)
        return self._references[key]

    def _extraction_options(self, prefix: int, suffix: int, generations: int, ranker: str | None) -> ExtractionOptions:
        ranker = ranker or ("flora" if self.inputs.base else "loss")
        given = {"prefix_tokens": prefix, "suffix_tokens": suffix, "generations": generations, "ranker": ranker}
        return ExtractionOptions.parse(given, "extraction")

    def _ranker_key(self, name: str) -> object:
        attack = find_ranker(name)
        return name, self.inputs.attack_options(attack), self._code_key(attack)

    @cached_property
    def _nonce(self) -> str:
        return os.urandom(16).hex()

    def _code_key(self, attack: Attack) -> object:
        """We cannot tell when a user's attack changes, so its results last only as long as this audit."""
        return None if attack.built_in else (self._nonce, id(attack))

    def _remember(self, kind: type[S], question: object, compute: Callable[[], S]) -> S:
        name = digest(kind.__name__, question)
        if name not in self._results:
            cache = self.inputs.cache

            def checked() -> S:
                for model in (self.inputs.target, self.inputs.base):
                    if model and model.is_live:
                        model.check_unchanged()
                return compute()

            if cache.folder is None:
                self._results[name] = checked()
            else:
                stored = cache.remember(
                    f"results/{self.inputs.key}/{name}", lambda: checked().model_dump_json().encode()
                )
                self._results[name] = kind.model_validate_json(stored)
        return self._results[name]  # type: ignore[no-any-return]


def _engine() -> ModuleType:
    """Imported late because it imports torch, which a remembered audit does not need."""
    from pandora_audit import measurements

    return measurements


def _records(data: Data, name: str) -> Records:
    return data if isinstance(data, Records) else Records(data, name=name)
