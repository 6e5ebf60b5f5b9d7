"""A policy and its flags, resolved into targets, audits and tasks."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pandora_audit.audit.audit import Audit
from pandora_audit.audit.inputs import AuditOptions
from pandora_audit.canaries.canaries import as_canaries
from pandora_audit.errors import InputError, Problems
from pandora_audit.gates.base import Gate
from pandora_audit.gates.baseline import DEFAULT_BASELINE
from pandora_audit.gates.registry import DEFAULT_GATES
from pandora_audit.gates.regression import RegressionGate
from pandora_audit.models.folders import model_at
from pandora_audit.models.interface import Scoring
from pandora_audit.models.registry import open_model, open_pair
from pandora_audit.models.workspace import Workspace
from pandora_audit.records.records import Records
from pandora_audit.records.sources import File
from pandora_audit.reports.advice import Arguments
from pandora_audit.run.fail_fast import Stop, find_clear_failure
from pandora_audit.run.loop import Task
from pandora_audit.run.policy import Flags, read_policy
from pandora_audit.run.targets import find_targets
from pandora_audit.support.cache import Cache
from pandora_audit.support.progress import Progress, silent
from pandora_audit.support.secrecy import guarded
lazy from pandora_audit.models.ranks import Ranks

NO_TARGET = "No target is set. Give the model to audit as a flag, or as `target` in the policy."


class Run:
    @guarded
    def __init__(
        self, flags: Flags, progress: Progress = silent, root: Path | None = None, ranks: Ranks | None = None
    ) -> None:
        self.flags, self.problems = flags, Problems()
        self.policy, self.policy_path = read_policy(flags, self.problems, root)
        self.folder = self.policy_path.parent
        self.sources = find_targets(flags, self.policy, self.folder, self.problems)
        """Each target's folder or hub name, by the target's name."""
        self.names = list(self.sources) or ["target"]
        cache = self.policy.cache if flags.cache is True else flags.cache
        cache = str(self.folder / os.path.expanduser(cache)) if isinstance(cache, str) else cache
        self.workspace = Workspace(Cache(cache), progress, ranks)
        self.audits: list[Audit] = []
        """The audits that have been asked for."""
        self.notes: list[str] = []

    def __repr__(self) -> str:
        return f"<Run of {', '.join(self.names)}>"

    @cached_property
    def gates(self) -> list[Gate]:
        """The policy's gates, or else the default ones."""
        stated = DEFAULT_GATES if self.policy.gates is None else self.policy.gates
        return [gate.anchored(self.folder) for gate in stated]

    @property
    def baseline_path(self) -> Path:
        if self.flags.baseline:
            return self.flags.folder / self.flags.baseline
        named = (Path(gate.baseline) for gate in self.gates if isinstance(gate, RegressionGate))
        return next(named, self.folder / DEFAULT_BASELINE)

    @cached_property
    def tasks(self) -> list[Task]:
        gates = self.gates
        if self.flags.baseline or self.flags.update_baseline:
            stated = [gate for gate in gates if isinstance(gate, RegressionGate)] or [RegressionGate(baseline="")]
            gates = [gate for gate in gates if not isinstance(gate, RegressionGate)]
            if not self.flags.update_baseline:
                gates += [gate.model_copy(update={"baseline": str(self.baseline_path)}) for gate in stated]
        tasks, seen = [], Counter[str]()
        for name in self.names:
            for gate in gates:
                if gate.target in (None, name, name.partition("/")[0]) and (gate.compared_with != name or gate.target):
                    label = f"{name}-{gate.label}"
                    seen[label] += 1
                    tasks.append(Task(label if seen[label] == 1 else f"{label}-{seen[label]}", name, gate))
            if self.flags.update_baseline:
                tasks.append(Task(f"{name}-record_baseline", name, None))
        return tasks

    @property
    def gives_verdict(self) -> bool:
        """Whether the run applies all the policy's gates, which `compare` and writing a baseline may not."""
        set_aside = self.flags.update_baseline and any(isinstance(gate, RegressionGate) for gate in self.gates)
        return self.flags.gates and not set_aside

    @property
    def stated_base(self) -> str | None:
        """The base that a flag or the policy gives, as against the one that an adapter names."""
        if self.flags.base:
            return model_at(self.flags.base, self.flags.folder)
        return model_at(self.policy.base, self.folder) if self.policy.base else None

    @guarded
    def models(self, name: str) -> tuple[Scoring | None, Scoring | None]:
        """Returns a target and its base. Either is None if the policy and the flags leave it to a conftest."""
        base, options, workspace = self.stated_base, self.policy.model, self.workspace
        if name in self.sources:
            tokenizer = self.policy.tokenizer and model_at(self.policy.tokenizer, self.folder)
            return workspace.once(
                ("pair", name), lambda: open_pair(self.sources[name], base, workspace, options, tokenizer)
            )
        options = options.model_copy(update={"revision": options.base_revision})
        return None, open_model(base, workspace, options=options) if base else None

    def arguments(self, name: str) -> Arguments:
        """Returns how another command names the same target and data."""
        flags, source = self.flags, self.sources[name]
        files = [
            each.path for each in (self.members.sources if self.members is not None else ()) if isinstance(each, File)
        ]
        others = [f"--base={flags.base}"] * bool(flags.base)
        others += [f"--{side}={each}" for side in ("members", "holdout") for each in getattr(flags, side)]
        is_found = flags.config is None and self.folder == flags.folder
        return Arguments(
            os.path.relpath(source, flags.folder) if os.path.isabs(source) else source,
            [os.path.relpath(path, flags.folder) for path in files],
            [] if is_found else [f"--config={flags.config or os.path.relpath(self.policy_path, flags.folder)}"],
            others,
        )

    @cached_property
    def members(self) -> Records | None:
        return self._records(self.flags.members, self.policy.members)

    @cached_property
    def holdout(self) -> Records | None:
        return self._records(self.flags.holdout, self.policy.holdout)

    @cached_property
    def canaries(self) -> Records | None:
        records = self._records((), self.policy.canaries)
        return None if records is None else as_canaries(records)

    def early_stop(self, name: str, audit: Audit) -> Stop | None:
        """Returns the gate that a part of this target's sample clearly fails, if the run is to stop at such a one."""
        if not self.flags.fail_fast or self.flags.update_baseline:
            return None
        tasks = [task for task in self.tasks if task.target == name]
        return self.workspace.once(("stop", audit), lambda: find_clear_failure(audit, tasks))

    @guarded
    def audit(self, name: str, *parts: Any) -> Audit:
        """Returns a target's audit. A caller may give its own target, base, members, holdout and canaries."""
        parts = parts or (*self.models(name), self.members, self.holdout, self.canaries)
        if parts[0] is None:
            raise InputError(NO_TARGET)
        # The parts are kept beside the audit, so that their ids stay unique.
        return self.workspace.once(("audit", name, *map(id, parts)), lambda: (self._new_audit(name, parts), parts))[0]

    def _new_audit(self, name: str, parts: tuple[Any, ...]) -> Audit:
        policy = self.policy
        options = {key: getattr(policy, key) for key in policy.model_fields_set & {*AuditOptions.model_fields}}
        if (template := policy.data.chat_template) and "{" not in template:
            options["data"] = policy.data.model_copy(update={"chat_template": str(self.folder / template)})
        reference = model_at(policy.reference, self.folder) if policy.reference else None
        self.audits.append(Audit(*parts, name=name, reference=reference, cache=self.workspace, **options))
        return self.audits[-1]

    def _records(self, flag: Sequence[str], stated: str | list[str] | None) -> Records | None:
        recipe = self.policy.with_secret_columns(self.policy.data)
        if flag:
            return Records.at(flag, self.flags.folder, recipe)
        return None if stated is None else Records.at(stated, self.folder, recipe)
