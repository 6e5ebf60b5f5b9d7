"""The front door. It runs these steps when a figure is asked for, and caches the results by content:

Inputs -> prepare -> Prepared -> find_readings -> Readings -> summary, health, measurements -> Results

Extraction and secrets also take a `Survey` of the whole training set.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pandora_audit.attacks.registry import STRONGEST, Attack, Needs, Scores, find_attack, strongest_set
from pandora_audit.audit import health, measurements, recital, secrets, summary
from pandora_audit.audit.inputs import AuditOptions, Inputs, resolve_inputs
from pandora_audit.audit.people import with_people
from pandora_audit.audit.prepare import Prepared, prepare, take_survey
from pandora_audit.audit.readings import Reading, find_readings
from pandora_audit.audit.results import (
    AuditedRecords,
    Health,
    Measured,
    Membership,
    Readings,
    RecordCounts,
    Request,
    Results,
    Strongest,
)
from pandora_audit.canaries.canaries import Canaries
from pandora_audit.canaries.exposure import REFERENCES
from pandora_audit.canaries.results import Exposure
from pandora_audit.errors import InputError, NotMeasurableError, printable
from pandora_audit.extraction.options import ExtractionOptions, find_ranker
from pandora_audit.extraction.results import Extraction, ExtractionStudy
from pandora_audit.extraction.secrets.results import Secrets
from pandora_audit.models.interface import Scoring
from pandora_audit.models.registry import open_beside
from pandora_audit.models.workspace import Workspace
from pandora_audit.records.records import Data
from pandora_audit.records.survey import Survey
from pandora_audit.support.cache import Cache
from pandora_audit.support.files import digest
from pandora_audit.support.progress import Progress, silent
from pandora_audit.support.secrecy import guarded
from pandora_audit.support.stored import Check, Stored

_ONLY_TEXT = (
    'With `access = "text"`, membership is inconclusive: every attack on it needs log-probabilities. Audit the weights '
    "or a server that gives them. Or leave the membership gates out of the policy, and that question stays open."
)


class Audit:
    """One target, measured on one set of members. `options` are the other keys of a policy, such as `max_members`."""

    _brief = False
    """Whether attacks leave out the figures that no gate reads."""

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
        inputs = resolve_inputs(target, base, tokenizer, members, holdout, canaries, settings, workspace)
        self._start(inputs, printable(name or inputs.models.target.describe().folder_name or "target"), reference)

    def _start(self, inputs: Inputs, name: str, reference: Any = None) -> None:
        self.inputs, self.name = inputs, name
        self._reference = self._open_reference(reference)
        self._computed: dict[str, Any] = {}
        self._reported: dict[str, Measured] = {}
        self._nonce = os.urandom(16).hex()

    def __repr__(self) -> str:
        return f"<Audit {self.name}>"

    @property
    def is_remembered(self) -> bool:
        """Whether the cache holds the result of its scoring pass."""
        return self.inputs.cache.read(self._key(Readings, None)) is not None

    @cached_property
    def prepared(self) -> Prepared:
        return prepare(self.inputs)

    @cached_property
    def readings(self) -> list[Reading]:
        return with_people(find_readings(self.inputs, self.prepared), self.prepared.sample)

    @cached_property
    def survey(self) -> Survey:
        return take_survey(self.inputs, self.prepared.sample)

    @guarded
    def census(self) -> RecordCounts:
        """Reads, tokenizes and counts the records, and loads no weights. Bad input shows up here."""
        self._check_unchanged()
        return self._cached(RecordCounts, None, lambda: summary.count_records(self.inputs, self.prepared))

    @guarded
    def cohort(self) -> AuditedRecords:
        """Returns the audited records by file and row, their losses, and the recipe, under the likeliest reading."""
        self._check_unchanged()
        return self._summary().each[0]

    @guarded
    def health(self) -> list[Check]:
        """Returns the checks on whether this audit can see a leak. A figure means little unless all of them hold."""
        records = self.cohort()
        return self._cached(
            Health, None, lambda: health.check_health(self.inputs, self.prepared.sample, self.readings, records)
        ).checks

    @guarded
    def membership(self, attack: str = STRONGEST, *, reference: Any = None, **options: Any) -> Membership:
        """Measures how well members are told from holdout records.

        A `reference` takes the base's place in a single attack. In `strongest`, attacks run against both.
        """
        self._check_unchanged()
        other = self._open_reference(reference) or self._reference
        if attack != STRONGEST:
            return self._reported_membership(find_attack(attack), options, other)
        if self.inputs.options.access == "text":
            raise NotMeasurableError(_ONLY_TEXT)
        if options:
            raise InputError("`strongest` takes no options. Set those of its attacks with `attacks`.")
        runs = self._strongest_runs(other).items()
        results, not_run = _run_each(
            {name: partial(self._reported_membership, each, {}, against) for name, (each, against) in runs}
        )
        if not results:
            raise NotMeasurableError(next(iter(not_run.values())))
        worst = replace(max(results.values(), key=lambda result: result.auc.value), not_run=not_run)
        self._reported[STRONGEST] = strongest = Strongest(**vars(worst), results=results)
        return strongest

    @guarded
    def learning_curve(self, attack: str, known: Sequence[int], **options: Any) -> dict[int, Membership]:
        """Measures an attack that learns, given so many known records of each side."""
        found = find_attack(attack)
        if not found.learns or min(known, default=0) < 2:
            raise InputError("A learning curve takes an attack that learns, and at least 2 known records a side.")
        self._check_unchanged()
        return {count: self._membership(found, options, self._reference, count) for count in known}

    @guarded
    def extraction(self, **settings: Any) -> Extraction:
        """Measures how many members the model continues word for word. `settings` are as in `ExtractionOptions`."""
        self._check_unchanged()
        options = self._extraction_options(settings)
        label = f"{options.prefix_tokens}+{options.suffix_tokens}, {options.generations} by {options.ranker}"
        label += ", start only" * (options.window == "start")
        self._reported[f"extraction {label}"] = found = self._extraction(options)
        return found

    @guarded
    def secrets(self) -> Secrets:
        """Measures which addresses, numbers, keys and named fields of the training rows the model gives out."""
        self._check_unchanged()
        self._reported["secrets"] = found = self._cached(
            Secrets,
            self.inputs.options.secrets.model_dump(),
            lambda: secrets.measure_secrets(self.inputs, self.prepared, self.survey, self.readings),
        )
        return found

    @guarded
    def extraction_study(self, *, rankers: Sequence[str] = (), records: int = 100, **settings: Any) -> ExtractionStudy:
        """Measures the full figures of Wang et al. (2024). It generates for `records` members, which is slow."""
        self._check_unchanged()
        options = self._extraction_options({"window": "start"} | settings)
        if self.inputs.models.only_writes:
            raise NotMeasurableError("A study needs log-probabilities, and the target only generates text.")
        if options.window != "start":
            raise InputError("A study measures the paper's window. `extraction` tries any stretch.")
        if min(options.generations, records) < 1:
            raise InputError("A study takes at least one record and one generation.")
        names = list(rankers) or [str(options.ranker)]
        return self._cached(
            ExtractionStudy,
            [options.model_dump(), [self._ranker_key(name) for name in names], records],
            lambda: recital.extraction_study(self.inputs, self.readings[0], options, names, records),
        )

    @guarded
    def exposure(self, *, references: int = REFERENCES) -> Exposure:
        """Measures how well the target knows the planted secrets, against so many that were never trained on."""
        canaries = self.inputs.canaries
        if not isinstance(canaries, Canaries):
            raise NotMeasurableError("Exposure needs `canaries`: a file made by `pandora-audit canaries`.")
        if references < 2:
            raise InputError("`references` must be at least 2.")
        self._check_unchanged()
        self._reported["exposure"] = found = self._cached(
            Exposure, references, lambda: measurements.exposure(self.inputs, self.readings, canaries.file, references)
        )
        return found

    def notices(self) -> list[str]:
        """Returns what the user should know of how the models have been run so far, such as offloaded weights."""
        return self.inputs.models.notices()

    @guarded
    def results(self, request: Request) -> Results:
        """Measures what a gate asks for, and returns that with everything that was measured before."""
        membership = self.membership(request.attack, **request.attack_options) if request.attack else None
        extraction = self.extraction(**request.extraction.model_dump()) if request.extraction else None
        start = self._extraction(self._extraction_options({"window": "start"})) if request.start_window else None
        found = self.secrets() if request.secrets else None
        exposure = self.exposure() if request.exposure else None
        return replace(
            self._results(),
            membership=membership,
            extraction=extraction,
            start_window=start,
            variants=self._variants(request.variants),
            secrets=found,
            exposure=exposure,
        )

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
            readings=self._summary(),
            health=self.health(),
            hashes=inputs.digests
            | ({"reference": self._reference.fingerprint(inputs.cache)} if self._reference else {}),
            settings=settings,
            measured=dict(self._reported),
            cleaned=inputs.members_were_cleaned,
        )

    def _summary(self) -> Readings:
        return self._cached(Readings, None, lambda: summary.summarise(self.inputs, self.prepared, self.readings))

    def _extraction(self, options: ExtractionOptions) -> Extraction:
        return self._cached(
            Extraction,
            [options.model_dump(), self._ranker_key(str(options.ranker)), self.inputs.options.secrets.public],
            lambda: recital.extraction(self.inputs, self.prepared, self.survey, self.readings, options),
        )

    def _reported_membership(self, attack: Attack, given: dict[str, Any], reference: Scoring | None) -> Membership:
        changes = given | ({"reference": reference.name} if reference and attack.compares else {})
        result = self._membership(attack, given, reference)
        self._reported[attack.name + "".join(f" {key}={value}" for key, value in changes.items())] = result
        return result

    def _membership(
        self, attack: Attack, given: dict[str, Any], reference: Scoring | None, known: int | None = None
    ) -> Membership:
        options = self.inputs.attack_options(attack, given)
        if self.inputs.models.only_writes:
            raise NotMeasurableError(_ONLY_TEXT)
        if self.inputs.holdout is None:
            raise NotMeasurableError("Membership needs `holdout`: records of the same kind that the model never saw.")
        other = reference if attack.compares else None  # the update and the student both start from the base
        key = [attack.name, options, other and other.fingerprint(self.inputs.cache), known, self._code_key(attack)]
        stack = [each for each in map(find_attack, attack.stacks) if self._may_stack(each)]
        key.append([(each.name, self.inputs.attack_options(each)) for each in stack])
        if (name := digest("membership", key)) in self._computed:
            return self._computed[name]  # type: ignore[no-any-return]
        stacked, not_run = _run_each({each.name: partial(self._membership, each, {}, None) for each in stack})

        def under(index: int, records: AuditedRecords) -> Membership:
            beneath = [each for result in stacked.values() for each in result.readings if each.records is records]
            scores = self._cached(
                Scores,
                [key, index, list(stacked)],
                lambda: measurements.scores(self.readings[index], attack, options, other, known, beneath, self._brief),
            )
            return measurements.membership(attack, scores, records, beneath, self.inputs.options.seed)

        readings = enumerate(self._summary().each)
        first, *rest = (under(*each) for each in readings if not (each[1].minor and attack.runs_the_model))
        if attack.access == "weights":
            self._release_gradients()
        self._computed[name] = result = replace(first, other_readings=tuple(rest), not_run=not_run)
        return result

    def _release_gradients(self) -> None:
        self.inputs.models.workspace.scratch.clear()

    def _may_stack(self, attack: Attack) -> bool:
        has_base = Needs.BASE not in attack.needs or self.inputs.models.base is not None
        return has_base and attack.allowed_by(self.inputs.options.access)

    def _strongest_runs(self, reference: Scoring | None) -> dict[str, tuple[Attack, Scoring | None]]:
        """Returns each attack of `strongest` by its label, with the model that it runs against if not the base."""
        options = self.inputs.options
        attacks = strongest_set(options.access, pretrained=options.pretrained and self.inputs.models.base is None)
        runs: dict[str, tuple[Attack, Scoring | None]] = {each.name: (each, None) for each in attacks}
        for each in strongest_set(options.access, pretrained=False):
            if reference and each.compares:
                runs[f"{each.name} against the reference"] = each, reference
        return runs

    def _variants(self, options: Mapping[str, Mapping[str, Any]]) -> dict[str, Membership]:
        """Returns the named attacks of `strongest` by label, with these options and with no attack stacked."""
        runs = {
            name: partial(self._membership, replace(each, stacks=()), dict(options[each.name]), against)
            for name, (each, against) in self._strongest_runs(self._reference).items()
            if each.name in options
        }
        return _run_each(runs)[0]

    def _check_unchanged(self) -> None:
        """Raises if a model has been trained further, so that no figure of its earlier self is repeated."""
        for model in filter(None, (self.inputs.models.target, self.inputs.models.base, self._reference)):
            model.fingerprint(self.inputs.cache)
            model.check_unchanged()

    def _open_reference(self, reference: Any) -> Scoring | None:
        models = self.inputs.models
        return None if reference is None else open_beside(models.target, reference, models.workspace, models.options)

    def _extraction_options(self, settings: dict[str, Any]) -> ExtractionOptions:
        ranker = settings.get("ranker") or ("flora" if self.inputs.models.base else "loss")
        return ExtractionOptions.parse(settings | {"ranker": ranker}, "extraction")

    def _ranker_key(self, name: str) -> object:
        attack = find_ranker(name)
        return name, self.inputs.attack_options(attack), self._code_key(attack)

    def _code_key(self, attack: Attack) -> object:
        """We cannot tell when a user's attack changes, so its results last only as long as this audit."""
        return None if attack.built_in else (self._nonce, id(attack))

    def _key(self, kind: type[Stored], question: object) -> str:
        return f"results/{self.inputs.key}/{digest(kind.__name__, question)}"

    def _cached[S: Stored](self, kind: type[S], question: object, compute: Callable[[], S]) -> S:
        """Returns a result from memory, from the cache, or else from `compute`."""
        name, cache = digest(kind.__name__, question), self.inputs.cache
        if name not in self._computed:
            if cache.folder is None:
                self._computed[name] = compute()
            else:
                stored = cache.remember(self._key(kind, question), lambda: compute().model_dump_json().encode())
                self._computed[name] = kind.model_validate_json(stored)
        return self._computed[name]  # type: ignore[no-any-return]


def _run_each(attacks: Mapping[str, Callable[[], Membership]]) -> tuple[dict[str, Membership], dict[str, str]]:
    """Returns the results of the attacks that can run, and the reasons of those that cannot."""
    results, not_run = {}, {}
    for name, run in attacks.items():
        try:
            results[name] = run()
        except NotMeasurableError as error:
            not_run[name] = str(error)
    return results, not_run
