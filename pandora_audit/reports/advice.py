"""Next steps after a failure. Each follows from something that was measured."""

from collections.abc import Iterator

from pandora_audit.gates.wording import percent
from pandora_audit.models.interface import FULL_WEIGHTS
from pandora_audit.reports.schema import Findings


def next_steps(targets: list[Findings]) -> list[str]:
    passing = [target.name for target in targets if target.clearance.verdict == "pass"]
    steps: dict[str, list[str]] = {}
    for target in targets:
        if target.clearance.verdict == "fail":
            for step in _steps(target, passing, any(each.lora_rank for each in targets)):
                steps.setdefault(step, []).append(target.name)
    look = ["See an exposed row or person on your own machine with `pandora-audit explain`."] if steps else []
    return [f"{', '.join(names)}: {step}" for step, names in steps.items()] + look


def _steps(target: Findings, passing: list[str], lora_tried: bool) -> Iterator[str]:
    members, serving = target.members, target.clearance.serving
    if any(not check.ok for check in target.health):
        yield "Mend the failed health checks first: they may distort every figure."
    if target.secrets and target.secrets.leaks:
        yield "Remove or replace the recited kinds of secret in the training rows, and train again."
    if passing:
        yield f"Consider releasing {passing[-1]} instead, which passes. Compare their holdout loss."
    if serving != "fail" and target.clearance.publishing == "fail":
        yield (
            "Only attacks on the weights broke a limit. Serve the model without publishing its weights, adapter or "
            'merged, and then gate with `access = "logits"`.'
        )
    if copies := members.read - members.empty - members.distinct:
        yield f"Remove duplicates, which leak first: {copies:,} rows ({percent(copies / members.read)}) repeat another."
    if target.holdout_loss and target.base_holdout_loss and target.holdout_loss > target.base_holdout_loss:
        yield "Train for fewer epochs or at a lower learning rate: the model is worse than its base on unseen records."
    elif target.holdout_loss and target.member_loss and target.member_loss < 0.97 * target.holdout_loss:
        yield (
            f"Train for fewer epochs: loss is {target.member_loss:.2f} on members and {target.holdout_loss:.2f} on "
            "unseen records. Audit the Trainer's output folder to see risk by epoch."
        )
    if serving == "fail" and (target.lora_rank or 0) > 8:
        yield f"Try a LoRA rank below {target.lora_rank}, and audit again."
    elif serving == "fail" and target.method == FULL_WEIGHTS and target.base and not lora_tried:
        yield "If this is a full fine-tune, try LoRA, which tends to leak less through a served model, and audit both."
