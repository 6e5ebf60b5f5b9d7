"""Attacks by name, with their typed options."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property, partial
from typing import Any

import numpy as np
from pydantic import create_model

from pandora_audit.errors import AuditError, InputError, NotMeasurableError, did_you_mean
from pandora_audit.models.evidence import Evidence, ModelPair
from pandora_audit.models.interface import ShowingLogits, ShowingWeights, Tunable
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import Learner, cross_fit
from pandora_audit.support.settings import ACCESS_LEVELS, Access, Settings
from pandora_audit.support.stored import Stored

STRONGEST = "strongest"


class Needs(Flag):
    """What an attack needs beyond the target's log-probabilities."""

    NOTHING_MORE = 0
    BASE = auto()
    LOGITS = auto()
    WEIGHTS = auto()
    STUDENT = auto()
    """A base that can be tuned."""


class Scores(Stored):
    values: list[float]
    """One score for each record."""
    weights_read: float | None = None
    """The share of the changed weights that lie in the layers which the attack read, if it reads the update."""
    without_members: list[float] | None = None
    """The scores of an attacker who reads the update, but has only holdout records to learn from."""


@dataclass(frozen=True)
class UpdateLearner:
    """A learner that says how much of the weight update it has read."""

    learner: Learner
    weights_read: float

    def __call__(self, fit: Ints, labels: Bools, test: Ints) -> Floats:
        return self.learner(fit, labels, test)


@dataclass(frozen=True)
class Attack:
    name: str
    needs: Needs
    in_strongest: bool
    declared: Callable[..., Any]
    """The decorated function, whose keyword-only parameters are the attack's options."""
    run: Callable[..., Floats | Learner]
    stacks: tuple[str, ...] = ()
    """The attacks whose scores it takes as features, as far as the audit's `access` allows them."""
    only_beside: str | None = None
    """An attack without which this one adds nothing to `strongest`."""

    @property
    def access(self) -> Access:
        return "weights" if Needs.WEIGHTS in self.needs else "logits" if Needs.LOGITS in self.needs else "logprobs"

    def allowed_by(self, access: Access) -> bool:
        return ACCESS_LEVELS.index(self.access) <= ACCESS_LEVELS.index(access)

    @property
    def runs_the_model(self) -> bool:
        """Whether it costs more passes of the model than the scoring pass."""
        return self.run is self.declared and (self.access != "logprobs" or Needs.STUDENT in self.needs)

    @property
    def compares(self) -> bool:
        """Whether it compares log-probabilities with another model's, for which a reference can then stand."""
        return not self.runs_the_model and (Needs.BASE in self.needs or self.run is self.declared)

    @property
    def built_in(self) -> bool:
        return self.declared.__module__.startswith("pandora_audit.")

    @property
    def learns(self) -> bool:
        return bool(inspect.signature(self.declared, eval_str=True).return_annotation == Learner)

    @cached_property
    def _options(self) -> type[Settings]:
        fields: dict[str, Any] = {
            name: (
                Any if each.annotation is each.empty else each.annotation,
                ... if each.default is each.empty else each.default,
            )
            for name, each in inspect.signature(self.declared, eval_str=True).parameters.items()
            if each.kind is each.KEYWORD_ONLY
        }
        return create_model(self.name, __base__=Settings, **fields)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._options.parse(given, f"The options of {self.name}"))

    def scores(
        self,
        evidence: Evidence,
        labels: Bools,
        groups: Ints,
        options: Mapping[str, Any],
        *,
        fit_on: Bools | None = None,
        known: int | None = None,
        stacked: Sequence[Floats] = (),
        brief: bool = False,
    ) -> Scores:
        """Returns one score a record. An attack that learns is cross-fitted, and never scores what it has seen.

        If `brief`, what no gate reads is left out.
        """
        self.check_needs(evidence.models)
        outcome = self.outcome(evidence, groups, options, stacked)
        fitted = partial(cross_fit, labels=labels, groups=groups, seed=evidence.models.seed, known=known)
        values = fitted(outcome, fit_on=fit_on) if callable(outcome) else outcome
        if broken := int((~np.isfinite(values)).sum()):
            raise AuditError(f"{self.name} gave NaN or infinity for {broken:,} records. No record may go unscored.")
        if not isinstance(outcome, UpdateLearner):
            return Scores(values=values.tolist())
        is_usual = fit_on is None and known is None and not brief
        without_members = fitted(outcome, fit_on=~labels).tolist() if is_usual else None
        return Scores(values=values.tolist(), weights_read=outcome.weights_read, without_members=without_members)

    def outcome(
        self, evidence: Evidence, groups: Ints, options: Mapping[str, Any], stacked: Sequence[Floats] = ()
    ) -> Floats | Learner:
        """Returns all that the attack can work out with no label: the scores, or a learner."""
        offered = {"groups": groups, "stacked": stacked}
        wanted = inspect.signature(self.run).parameters
        return self.run(evidence, **{key: value for key, value in offered.items() if key in wanted}, **options)

    def check_needs(self, models: ModelPair) -> None:
        """Raises NotMeasurableError if these models lack what the attack needs."""
        target, base = models.target, models.base
        if Needs.BASE in self.needs and base is None:
            raise NotMeasurableError(
                "Set `base` to the model that was fine-tuned, or `pretrained = true` if it has none."
            )
        for need, protocol in ((Needs.LOGITS, ShowingLogits), (Needs.WEIGHTS, ShowingWeights)):
            if need in self.needs and not isinstance(target, protocol):
                raise NotMeasurableError(f"{target.name} does not show its {self.access}. Lower `access` to match.")
        if Needs.STUDENT in self.needs and base and not isinstance(base, Tunable):
            raise NotMeasurableError(f"No student can be fitted on {base.name}. Set `base` to a copy of its weights.")


ATTACKS: dict[str, Attack] = {}


def find_attack(name: str) -> Attack:
    if name not in ATTACKS:
        raise InputError(f"There is no attack `{name}`.{did_you_mean(name, [*ATTACKS, STRONGEST])}")
    return ATTACKS[name]


def strongest_set(access: Access, *, pretrained: bool) -> list[Attack]:
    attacks = {
        name: each
        for name, each in ATTACKS.items()
        if each.in_strongest and each.allowed_by(access) and not (pretrained and Needs.BASE in each.needs)
    }
    return [each for each in attacks.values() if each.only_beside in (None, *attacks)]


def attack[F: Callable[..., Any]](
    name: str, *, needs: Needs = Needs.NOTHING_MORE, in_strongest: bool = False
) -> Callable[[F], F]:
    """Registers a function that scores one record; higher means member.

    Its parameters are picked by name from `target` and `base`, both `TokenStats`, and `text`. Keyword-only parameters
    are its options.
    """

    def register(function: F) -> F:
        wanted = [
            key for key, each in inspect.signature(function).parameters.items() if each.kind is not each.KEYWORD_ONLY
        ]
        if not wanted or set(wanted) - {"target", "base", "text"}:
            raise InputError(
                f"The attack {name} must take some of `target`, `base` and `text`, then keyword-only options."
            )

        def run(evidence: Evidence, **options: Any) -> Floats:
            columns = [getattr(evidence, key) for key in wanted]
            return np.array([function(*row, **options) for row in zip(*columns, strict=True)], np.float64)

        _add(Attack(name, needs | Needs.BASE if "base" in wanted else needs, in_strongest, function, run))
        return function

    return register


def joint_attack[F: Callable[..., Any]](
    name: str,
    *,
    needs: Needs = Needs.NOTHING_MORE,
    in_strongest: bool = False,
    stacks: tuple[str, ...] = (),
    only_beside: str | None = None,
) -> Callable[[F], F]:
    """Registers a function of the whole `Evidence` and, if it names them, the records' `groups` and `stacked` scores.

    It returns the scores or, annotated so, a `Learner` for the engine to cross-fit.
    """

    def register(function: F) -> F:
        _add(Attack(name, needs, in_strongest, function, function, stacks, only_beside))
        return function

    return register


def _add(new: Attack) -> None:
    if new.name == STRONGEST or (new.name in ATTACKS and ATTACKS[new.name].built_in):
        raise InputError(f"The name `{new.name}` is taken by a built-in attack.")
    ATTACKS[new.name] = new
