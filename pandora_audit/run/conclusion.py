"""The end of a run: checks that no gate went missing, and writes the baseline and the report."""

import datetime
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pandora_audit.errors import InputError
from pandora_audit.gates.baseline import write_baseline
from pandora_audit.gates.verdict import GateResult, clearance_of, run_verdict
from pandora_audit.reports.advice import next_steps
from pandora_audit.reports.folder import clear_report, write_report
from pandora_audit.reports.schema import Findings, Report
from pandora_audit.run.loop import Outcome
from pandora_audit.run.run import Run
from pandora_audit.support.versions import versions


def conclude(run: Run, outcomes: Iterable[Outcome], folder: Path | None) -> Report:
    """Returns the run's report, and writes it to `folder`."""
    order = {task.id: index for index, task in enumerate(run.tasks)}
    outcomes = sorted(outcomes, key=lambda each: order.get(each.task or "", len(order)))
    done = {each.task for each in outcomes if each.results or each.baseline}
    problems = [each.problem for each in outcomes if each.problem]
    problems += [f"The gate {task} did not run." for task in order if task not in done]
    gates = [result for each in outcomes for result in each.results]
    targets: dict[str, Findings] = {}
    for findings in (findings for each in outcomes for findings in each.findings):
        targets[findings.name] = targets.get(findings.name, findings).with_more(findings)
    if not gates and not targets:
        problems.append("Nothing was audited.")
    if not gates:  # tests that judge figures in their own way still need a healthy audit
        problems += [f"{name}: {c.detail} {c.fix}" for name, each in targets.items() for c in each.health if not c.ok]
    notes = [*run.notes, *(note for each in outcomes for note in each.notes)]
    try:
        if run.flags.update_baseline and not problems:
            write_baseline(run.baseline_path, {k: v for each in outcomes for k, v in each.baseline.items()})
            notes.append(f"The baseline was written to {run.baseline_path}.")
            if failing := dict.fromkeys(gate.target for gate in gates if gate.verdict != "pass"):
                notes.append(
                    f"It records {', '.join(failing)} although gates did not pass, so matching it proves nothing."
                )
        elif run.flags.update_baseline:
            problems.append("The baseline was not written, because the run was incomplete.")
        report = _report(run, gates, targets.values(), problems, notes)
        write_report(report, folder)
    except (OSError, InputError) as error:
        problems.append(f"Cannot write the run's files: {getattr(error, 'strerror', error)}")
        report = _report(run, gates, targets.values(), problems, notes)
        if folder:
            with suppress(InputError):
                clear_report(folder)
    return report


def _report(
    run: Run, gates: list[GateResult], findings: Iterable[Findings], problems: list[str], notes: list[str]
) -> Report:
    targets = []
    for each in findings:
        clearance = clearance_of([gate for gate in gates if gate.target == each.name], complete=not problems)
        targets.append(each.model_copy(update={"clearance": clearance}))
    return Report(
        verdict=run_verdict(gates, complete=not problems, all_gates=run.gives_verdict),
        gates=gates,
        problems=list(dict.fromkeys(problems)),
        targets=targets,
        next_steps=next_steps(targets, {name: run.arguments(name) for name in run.sources}),
        created=datetime.datetime.now(datetime.UTC).replace(microsecond=0),
        versions=versions(),
        notes=list(dict.fromkeys(notes)),
    )
