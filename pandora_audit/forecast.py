"""What an audit will be able to decide and what it will cost, before any weights load."""

import time
from collections.abc import Iterator, Sequence

import torch

from pandora_audit.audit import Audit
from pandora_audit.gates import wording
from pandora_audit.gates.gate import Gate
from pandora_audit.health import data_checks
from pandora_audit.models import placement
from pandora_audit.models.kernels import product
from pandora_audit.results import Census
from pandora_audit.stats import power

_EFFICIENCY = 0.65  # the share of the bare product rate that a whole pass reaches
_STARTUP_SECONDS = 10
_WORKING_BYTES = 1.5e9


def forecast(audit: Audit, gates: Sequence[Gate]) -> Iterator[str]:
    census, inputs = audit.census(), audit.inputs
    members, holdout = census.members, census.holdout
    yield f"{members.audited:,} members (of {members.read:,} rows) and {holdout.audited:,} holdout records."
    if inputs.base is None and not inputs.options.pretrained:
        yield "No base is set, so a gate on `strongest` cannot pass. Set `base`."
    for check in data_checks(members, holdout):
        if not check.ok:
            yield f"Health check {check.name} will fail. {check.detail} {check.fix}"
    for gate in gates:
        if gate.metric in ("auc", "tpr", "extractable_fraction"):
            yield f"{gate.label} below {wording.limit_figure(gate.limit, gate.metric)}: {_outlook(gate, census)}"

    models = 2 if inputs.base else 1
    traced = inputs.base and inputs.options.access == "weights" and any(gate.uses_attack for gate in gates)
    operations = 2 * census.parameters * (members.tokens + holdout.tokens) * (models + 2.5 * bool(traced))
    device = placement.device_for(inputs.target)
    seconds = _STARTUP_SECONDS + operations / (_EFFICIENCY * product_rate(device, getattr(torch, inputs.target.dtype)))
    weights = placement.weight_bytes(inputs.target)
    yield (
        f"Roughly {f'{seconds / 60:.0f} min' if seconds > 90 else f'{seconds:.0f} s'} on {device} the first time, and "
        f"{(weights + _WORKING_BYTES) / 1e9:.1f} to {(models * weights + _WORKING_BYTES) / 1e9:.1f} GB of memory."
    )


def _outlook(gate: Gate, census: Census) -> str:
    """For a model that leaks nothing. The worst of several attacks lies somewhat above chance by luck alone."""
    members, holdout = census.members, census.holdout
    if gate.metric == "extractable_fraction":
        counted = round(members.independent * members.long_enough / members.audited)
        if not counted:
            return "cannot be decided: every member is too short."
        bound, other = power.fraction_bound(0), None
    elif not holdout.audited:
        return "cannot be decided without a holdout."
    else:
        counted, other = members.independent, holdout
        lucky = gate.attack == "strongest"
        if gate.rate:
            bound = power.by_luck(
                lambda value: power.tpr_bound(value, gate.rate or 0), gate.rate, gate.rate * (1 - gate.rate) * lucky
            )
        else:
            bound = power.by_luck(power.auc_bound, 0.5, lucky / 12)
    reach = bound(counted, holdout.independent)
    certified = f"A model that leaks nothing would show an upper bound near {wording.figure(reach, gate.metric)}."
    if reach < gate.limit:
        return f"can be decided. {certified}"
    remedy = wording.more_records(bound, gate.limit, members, other, counted)
    return f"can fail, but will hardly pass. {certified} {remedy}"


def product_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Operations a second in a large matrix product."""
    size = 1024 if device.type == "cpu" else 4096
    x = torch.ones(size, size, device=device, dtype=dtype)
    rates = []
    for _ in range(30):
        start = time.perf_counter()
        product(x, x)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)
