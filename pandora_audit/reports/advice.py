"""Next steps after a failure. Each names a cause that was measured and, on a line of its own, a command to paste."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pandora_audit.errors import printable
from pandora_audit.gates.wording import counted, percent
from pandora_audit.reports.schema import Findings

_MANY_COPIES = 0.01


@dataclass(frozen=True)
class Arguments:
    """How a command names what was audited, from the folder in which the run was started."""

    target: str
    member_files: list[str]
    config: list[str]
    """The flag that names the policy, if it was named."""
    others: list[str]


def next_steps(targets: list[Findings], arguments: Mapping[str, Arguments]) -> list[str]:
    """A target that a conftest supplies has no `arguments`, and gets no command."""
    passing = [target.name for target in targets if target.clearance.verdict == "pass"]
    steps: dict[str, list[str]] = {}
    for target in targets:
        if target.clearance.verdict == "fail":
            for step in _steps(target, arguments.get(target.name), passing):
                steps.setdefault(step, []).append(target.name)
    return [f"{', '.join(names)}: {step}" for step, names in steps.items()]


def _steps(target: Findings, given: Arguments | None, passing: list[str]) -> Iterator[str]:
    if any(not check.ok for check in target.health):
        yield "Mend the failed health checks first: they may distort every figure."
    if passing:
        yield f"Consider releasing {passing[-1]} instead, which passes. Compare their holdout loss."
    # Without `mimic`, as after an early stop, nothing shows that the model would pass if it were only served.
    if "mimic" in target.attacks and target.clearance.serving != "fail" and target.clearance.publishing == "fail":
        yield (
            "Only attacks on the weights broke a limit. Serve the model without publishing its weights, adapter or "
            'merged, and then gate with `access = "logits"`.'
        )
    if (cause := _cause_in_the_data(target)) and not target.cleaned:
        files = given.member_files if given else []
        commands = [_command("clean", each, "--out", _beside(each), *given.config) for each in files] if given else []
        yield f"{cause} Clean the data, and train again." + "".join(commands)
    overfits = target.holdout_loss and target.base_holdout_loss and target.holdout_loss > target.base_holdout_loss
    if overfits and not target.distilled:
        fewer = "for fewer epochs, or " * ((target.epoch or 2) > 1)
        yield f"The model is worse than its base on unseen records. Train {fewer}at a lower learning rate."
    elif "fail" in (target.clearance.membership, target.clearance.extraction):
        yield _against_single_rows(target, given)
    if given and (row := _most_exposed(target)):
        command = _command(
            "explain", row.replace(" row ", ":"), f"--target={given.target}", *given.config, *given.others
        )
        yield f"See what it gives of its most exposed row, on your own machine.{command}"


def _cause_in_the_data(target: Findings) -> str | None:
    members, recital = target.members, target.worst_extraction
    if target.secrets and (leaks := target.secrets.leaks):
        return f"It recites {counted(len(leaks), 'secret')}, repeated in up to {counted(leaks[0].repeats, 'row')}."
    if recital and recital.repeated_extracted:
        return f"It recites {recital.repeated_extracted:,} of the most repeated rows and passages."
    copies = members.read - members.empty - members.distinct
    if copies > _MANY_COPIES * members.read:
        return f"Copies leak first, and {copies:,} rows ({percent(copies / members.read)}) repeat another."
    return None


def _against_single_rows(target: Findings, given: Arguments | None) -> str:
    cause = "Training left a trace of single rows"
    if target.member_loss and target.holdout_loss:
        cause += f": loss is {target.member_loss:.2f} on members and {target.holdout_loss:.2f} on unseen records"
    with_guarantee = "with DP-SGD, as examples/dp_lora.py does, which is the one remedy with a guarantee."
    if target.distilled:
        text = "public text of the same kind as --text" if target.generated_text else "more text of the same kind"
        return f"{cause}. Distil its teacher on {text}, or train {with_guarantee}"
    if not target.base:
        return f"{cause}. Train {with_guarantee}"
    if given is None or target.access == "text" or target.method == "served model":
        return f"{cause}. Run `pandora-audit distil` on its weights, and audit the student."
    out = f"--out={given.target.rstrip('/')}-student"
    command = _command("distil", f"--target={given.target}", out, *given.config, *given.others)
    return f"{cause}. Distil it, best with public text of the same kind as --text, and audit the student.{command}"


def _most_exposed(target: Findings) -> str | None:
    return next((row for person in target.people for row in person.rows), None)


def _beside(file: str) -> str:
    folder, slash, name = file.rpartition("/")
    return f"{folder}{slash}clean-{name}"


def _command(*words: str) -> str:
    return "\n" + shlex.join(["pandora-audit", *map(printable, words)])
