"""What an audit will be able to decide and what it will cost, before any weights load."""

import time
from collections.abc import Iterator, Sequence

import torch

from pandora_audit.audit.audit import Audit
from pandora_audit.audit.health import data_checks
from pandora_audit.audit.people import people_check
from pandora_audit.gates.base import Gate
from pandora_audit.models.kernels import matrix_product

_EFFICIENCY = 0.65  # the share of the bare product rate that a whole pass reaches
_MIMIC_PASSES = 3.3  # as many forward passes
_TRACE_PASSES = 2.5
_STARTUP_SECONDS = 10
_WORKING_BYTES = 1.5e9


def forecast(audit: Audit, gates: Sequence[Gate]) -> Iterator[str]:
    counts, inputs, base = audit.census(), audit.inputs, audit.inputs.models.base
    members, holdout = counts.members, counts.holdout
    yield f"{members.audited:,} members (of {members.read:,} rows) and {holdout.audited:,} holdout records."
    if base is None and not inputs.options.pretrained:
        yield "No base is set, so a gate on `strongest` cannot pass. Set `base`."
    for check in [*data_checks(members, holdout, inputs.recipe), people_check(audit.prepared.sample)]:
        if check and not check.ok:
            yield f"Health check {check.name} will fail. {check.detail} {check.fix}"
    if inputs.recipe.loss is None or inputs.recipe.max_length is None:
        yield "The recipe is not fully stated under [data], so each plausible one is measured, which may take longer."
    for gate in gates:
        if outlook := gate.outlook(counts):
            yield f"{gate.label} below {gate.unit.limit(gate.limit)}: {outlook}"

    models, size = 2 if base else 1, counts.size
    attacked = bool(base) and any(gate.request.attack for gate in gates)
    passes = models + attacked * (_MIMIC_PASSES + _TRACE_PASSES * (inputs.options.access == "weights"))
    operations = 2 * size.parameters * (members.tokens + holdout.tokens) * passes
    device, dtype = torch.device(size.device), getattr(torch, inputs.models.target.describe().dtype)
    rate = product_rate(device, dtype, fast=inputs.options.model.fast_kernels)
    seconds, weights = _STARTUP_SECONDS + operations / (_EFFICIENCY * rate), 0
    yield (
        f"Roughly {f'{seconds / 60:.0f} min' if seconds > 90 else f'{seconds:.0f} s'} on {device} the first time, and "
        f"{(weights + _WORKING_BYTES) / 1e9:.1f} to {(models * weights + _WORKING_BYTES) / 1e9:.1f} GB of memory."
    )


def product_rate(device: torch.device, dtype: torch.dtype = torch.float32, *, fast: bool = True) -> float:
    """Returns the operations a second in a large matrix product."""
    size = 1024 if device.type == "cpu" else 4096
    x = torch.ones(size, size, device=device, dtype=dtype)
    rates, product = [], matrix_product(fast=fast)
    for _ in range(30):
        start = time.perf_counter()
        product(x, x)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)
