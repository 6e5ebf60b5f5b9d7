"""A policy put to work: the targets, their audits, and the gates that each must pass."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pandora_audit.attacks.registry import find_attack
from pandora_audit.audit import Audit
from pandora_audit.canaries.canaries import as_canaries
from pandora_audit.errors import InputError, Problems, did_you_mean
from pandora_audit.gates.baseline import DEFAULT_BASELINE
from pandora_audit.gates.gate import Gate, default_gates
from pandora_audit.inputs import AuditOptions
from pandora_audit.models.checkpoint import epochs_of, holds_model
from pandora_audit.models.model import Model, base_of
from pandora_audit.policy import Flags, given_targets, model_at, read_policy
from pandora_audit.records.records import Records
from pandora_audit.support.progress import Progress, silent
from pandora_audit.support.secrecy import guarded

PARTS = ("target", "base", "members", "holdout", "canaries")


@dataclass(frozen=True)
class Duty:
    """One gate on one target. With no gate, the duty is to record the target's baseline."""

    id: str
    target: str
    gate: Gate | None


class Release:
    @guarded
    def __init__(self, flags: Flags, progress: Progress = silent, root: Path | None = None) -> None:
        self.flags = flags
        self._progress = progress
        self._problems = Problems()
        self.policy, self._folder = read_policy(flags, self._problems, root)
        self.sources = self._find_targets()
        """Target name -> folder or hub name."""
        self.names = list(self.sources) or ["target"]
        self._models: dict[str, tuple[Model | None, Model | None]] = {}
        self._bases: dict[tuple[str, str], Model] = {}
        self._audits: dict[tuple[object, ...], tuple[Audit, tuple[Any, ...]]] = {}

    def __repr__(self) -> str:
        return f"<Release of {', '.join(self.names)}>"

    @property
    def audits(self) -> list[Audit]:
        """Those that have been asked for."""
        return [audit for audit, _ in self._audits.values()]

    @property
    def baseline_path(self) -> Path:
        named = [self._folder / gate.baseline for gate in self.policy.gates or [] if gate.baseline]
        if self.flags.baseline:
            return self.flags.folder / self.flags.baseline
        return named[0] if named else self._folder / DEFAULT_BASELINE

    @cached_property
    def duties(self) -> list[Duty]:
        gates = [self._anchored(gate) for gate in (default_gates() if self.policy.gates is None else self.policy.gates)]
        if self.flags.baseline:
            stated = [gate for gate in gates if gate.metric == "regression"] or [Gate(metric="regression", baseline="")]
            gates = [gate for gate in gates if gate.metric != "regression"]
            gates += [gate.model_copy(update={"baseline": str(self.baseline_path)}) for gate in stated]
        if self.flags.update_baseline:
            gates = [gate for gate in gates if gate.metric != "regression"]
        duties, seen = [], Counter[str]()
        for name in self.names:
            for gate in gates:
                if gate.target in (None, name, name.partition("/")[0]) and (gate.than != name or gate.target):
                    label = f"{name}-{gate.label}"
                    seen[label] += 1
                    duties.append(Duty(label if seen[label] == 1 else f"{label}-{seen[label]}", name, gate))
            if self.flags.update_baseline:
                duties.append(Duty(f"{name}-record_baseline", name, None))
        return duties

    @guarded
    def models(self, name: str) -> tuple[Model | None, Model | None]:
        """The target and its base. Targets with the same base share one handle, so that it is scored once."""
        if name not in self._models:
            given = self.flags.base and model_at(self.flags.base, self.flags.folder)
            given = given or (self.policy.base and model_at(self.policy.base, self._folder))
            options = self.policy.model
            if name in self.sources:
                target = Model(self.sources[name], options=options)
                base = base_of(target, given or None)
                base = base and self._bases.setdefault((base.name, base.options.model_dump_json()), base)
                self._models[name] = target.replace(base=base), base
            else:
                options = options.model_copy(update={"revision": options.base_revision})
                self._models[name] = None, Model(given, options=options) if given else None
        return self._models[name]

    def stated_base(self, name: str) -> Model | None:
        """The base if a flag or the policy gives it, as against an adapter's own configuration."""
        return self.models(name)[1] if self.flags.base or self.policy.base else None

    @cached_property
    def members(self) -> Records | None:
        return self._records(self.flags.members, self.policy.members)

    @cached_property
    def holdout(self) -> Records | None:
        return self._records(self.flags.holdout, self.policy.holdout)

    @cached_property
    def canaries(self) -> Records | None:
        records = self._records(None, self.policy.canaries)
        return None if records is None else as_canaries(records)

    @guarded
    def audit(self, name: str, *parts: Any) -> Audit:
        """`parts` are as in `PARTS`, for a caller who has their own. The same parts give the same audit."""
        parts = parts or (*self.models(name), self.members, self.holdout, self.canaries)
        key = (name, *map(id, parts))
        if key not in self._audits:
            if parts[0] is None:
                raise InputError(_NO_TARGET)
            options = {
                key: getattr(self.policy, key) for key in self.policy.model_fields_set & {*AuditOptions.model_fields}
            }
            template = self.policy.data.chat_template
            if template and "{" not in template:
                options["data"] = self.policy.data.model_copy(update={"chat_template": str(self._folder / template)})
            reference = self.policy.reference and model_at(self.policy.reference, self._folder)
            audit = Audit(*parts, name=name, reference=reference, cache=self.cache, progress=self._progress, **options)
            self._audits[key] = audit, parts  # holding the parts keeps their ids unique
        return self._audits[key][0]

    @property
    def cache(self) -> bool | str:
        if self.flags.cache is not True:
            return self.flags.cache
        chosen = self.policy.cache
        return str(self._folder / os.path.expanduser(chosen)) if isinstance(chosen, str) else chosen

    @guarded
    def preflight(self, supplied: Collection[str] = ()) -> None:
        """Raises every problem that shows before weights load. `supplied` are the `PARTS` that come from elsewhere."""
        problems = self._problems
        policy_is_sound = not problems
        self._check_names(problems)
        if not self.sources and "target" not in supplied:
            problems.add(_NO_TARGET)
        if not (
            self.flags.members or self.policy.members or self.policy.canaries or {"members", "canaries"} & {*supplied}
        ):
            problems.add("No members are set. Give the training data as a flag, or as `members` in the policy.")
        for name in self.sources if not {"target", "base"} & {*supplied} else ():
            with problems.gathering():
                for model in filter(None, self.models(name)):
                    _ = model.checkpoint
        data = []
        for part in (part for part in PARTS[2:] if part not in supplied):
            with problems.gathering():
                data.append(getattr(self, part))
        if not problems and not supplied:
            for name in self.sources:
                with problems.gathering():
                    self.audit(name).census()
        elif policy_is_sound:
            for records in (records for records in data if records is not None):
                with problems.gathering():
                    if not len(records):
                        problems.add(f"{records.name} holds no records.")
        problems.raise_if_any()

    def _check_names(self, problems: Problems) -> None:
        for attack, options in self.policy.attacks.items():
            with problems.gathering():
                find_attack(attack).options(options)
        # A flag may narrow the run to some of the policy's targets, whose gates then simply do not apply.
        known = {*self.names, *self.policy.targets, *(name.partition("/")[0] for name in self.names)}
        gates = [self._anchored(gate) for gate in self.policy.gates or []]
        for gate in gates:
            with problems.gathering():
                gate.check_names()
            if gate.target is not None and gate.target not in known:
                problems.add(
                    f"A gate names the target `{gate.target}`, which is not set.{did_you_mean(gate.target, known)}"
                )
        for duty in self.duties:
            if duty.gate and duty.gate.than and duty.gate.than not in self.names:
                problems.add(f"A gate compares with the target `{duty.gate.than}`, which is not in this run.")
        if gates and (ungated := [name for name in self.names if all(duty.target != name for duty in self.duties)]):
            for name in set(ungated) - {gate.than for gate in gates} - self.policy.targets.keys():
                problems.add(f"No gate of the policy applies to the target `{name}`. Name it as NAME=MODEL.")
        for reference in [self.policy.reference, *(gate.options.get("reference") for gate in gates)]:
            with problems.gathering():
                _ = reference and Model(model_at(reference, self._folder)).checkpoint

    def _anchored(self, gate: Gate) -> Gate:
        changes: dict[str, Any] = {"baseline": str(self._folder / gate.baseline)} if gate.baseline else {}
        if "reference" in gate.options:
            changes["options"] = gate.options | {"reference": model_at(str(gate.options["reference"]), self._folder)}
        return gate.model_copy(update=changes)

    def _records(self, flag: str | None, stated: str | list[str] | None) -> Records | None:
        if flag is not None:
            return Records.at(flag, self.flags.folder, self.policy.data)
        return None if stated is None else Records.at(stated, self._folder, self.policy.data)

    def _find_targets(self) -> dict[str, str]:
        """A Trainer's output folder stands for each of its checkpoints."""
        sources: dict[str, str] = {}
        for name, source in given_targets(self.flags, self.policy, self._folder, self._problems).items():
            path = Path(source)
            wanted = (self.policy.checkpoints and self.flags.gates) or not holds_model(path)
            epochs = epochs_of(path) if path.is_dir() and wanted else []
            sources |= {f"{name}/{epoch.name}": str(epoch) for epoch in epochs}
            if not epochs or holds_model(path):
                sources[name] = source
        return sources


_NO_TARGET = "No target is set. Give the model to audit as a flag, or as `target` in the policy."
