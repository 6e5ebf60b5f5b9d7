"""Finds every problem that shows before any weights load."""

from collections.abc import Collection

from pandora_audit.attacks.registry import find_attack
from pandora_audit.errors import did_you_mean
from pandora_audit.gates.baseline import entries_to_keep
from pandora_audit.gates.regression import RegressionGate
from pandora_audit.models.folders import is_url, model_at
from pandora_audit.models.registry import open_model
from pandora_audit.run.run import NO_TARGET, Run
from pandora_audit.support.secrecy import guarded


@guarded
def preflight(run: Run, supplied: Collection[str] = ()) -> None:
    """Raises all problems together. `supplied` names the inputs, such as "target", that a conftest gives."""
    problems, policy_is_sound = run.problems, not run.problems
    _check_names(run)
    if run.flags.update_baseline:
        with problems.gathering():
            entries_to_keep(run.baseline_path)
    if len({gate.baseline for gate in run.gates if isinstance(gate, RegressionGate)}) > 1 and (
        run.flags.update_baseline or run.flags.baseline
    ):
        problems.add("The policy's gates name several baselines, and the flags apply to one. Keep one for all targets.")
    if not run.sources and "target" not in supplied:
        problems.add(NO_TARGET)
    if not (run.flags.members or run.policy.members or run.policy.canaries or {"members", "canaries"} & {*supplied}):
        problems.add("No members are set. Give the training data as a flag, or as `members` in the policy.")
    for name in run.sources if not {"target", "base"} & {*supplied} else ():
        with problems.gathering():
            run.models(name)
    data = []
    for part in (part for part in ("members", "holdout", "canaries") if part not in supplied):
        with problems.gathering():
            data.append(getattr(run, part))
    if not problems and not supplied:
        for name in run.sources:
            with problems.gathering():
                run.audit(name).census()
    elif policy_is_sound:
        for records in (records for records in data if records is not None):
            with problems.gathering():
                if not len(records):
                    problems.add(f"{records.name} holds no records.")
    problems.raise_if_any()


def _check_names(run: Run) -> None:
    """Checks the attacks, targets and references that the policy names."""
    problems, policy = run.problems, run.policy
    for attack, options in policy.attacks.items():
        with problems.gathering():
            find_attack(attack).options(options)
    # A flag may narrow the run to some of the policy's targets, whose gates then simply do not apply.
    known = {*run.names, *policy.targets, *(name.partition("/")[0] for name in run.names)}
    for gate in run.gates:
        with problems.gathering():
            gate.check_names()
        if gate.target is not None and gate.target not in known:
            problems.add(
                f"A gate names the target `{gate.target}`, which is not set.{did_you_mean(gate.target, known)}"
            )
    for other in {task.gate.compared_with for task in run.tasks if task.gate} - {None, *run.names}:
        problems.add(f"A gate compares with the target `{other}`, which is not in this run.")
    gated = {task.target for task in run.tasks} | {gate.compared_with for gate in run.gates}
    for name in sorted({*run.names} - gated) if run.gates else ():
        problems.add(f"No gate of the policy applies to the target `{name}`. Add one, or name it as NAME=MODEL.")
    for reference in filter(
        None, [policy.reference, *(gate.request.attack_options.get("reference") for gate in run.gates)]
    ):
        with problems.gathering():
            if not is_url(reference):  # which model that means depends on the target
                open_model(model_at(reference, run.folder), run.workspace)
