"""What an audit will be able to decide and what it will cost, before any weights load."""

import time
from collections.abc import Iterator, Sequence

import torch

from pandora_audit.audit.audit import Audit
from pandora_audit.audit.health import data_checks
from pandora_audit.audit.people import people_check
from pandora_audit.gates.base import Gate
from pandora_audit.models.interface import Job, Memory
from pandora_audit.models.kernels import matrix_product

_EFFICIENCY = 0.65  # the share of the bare product rate that a whole pass reaches
_MIMIC_PASSES = 2.6  # as many forward passes
_TRACE_PASSES = 1.6
_STARTUP_SECONDS = 10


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

    if host := inputs.models.target.describe().host:
        yield f"Training records will be sent to {host}. The time depends on that server."
        return
    models, size = 2 if base else 1, counts.size
    attacked = bool(base) and any(gate.request.attack for gate in gates)
    passes = models + attacked * (_MIMIC_PASSES + _TRACE_PASSES * (inputs.options.access == "weights"))
    operations = 2 * size.parameters * (members.tokens + holdout.tokens) * passes
    device, dtype = torch.device(size.device), getattr(torch, inputs.models.target.describe().dtype)
    rate = product_rate(device, dtype, fast=inputs.options.model.fast_kernels)
    seconds = _STARTUP_SECONDS + operations / (_EFFICIENCY * rate)
    yield f"Roughly {f'{seconds / 60:.0f} min' if seconds > 90 else f'{seconds:.0f} s'} on {device} the first time."
    if memory := forecast_memory(audit, attacked=attacked):
        yield _fit(memory)


def forecast_memory(audit: Audit, *, attacked: bool) -> Memory | None:
    prepared, inputs = audit.prepared, audit.inputs
    lengths = [len(each.tokens.sequence) for each in prepared.encoded(prepared.encoders[0])]
    longest = min(max(lengths), inputs.models.context_length or max(lengths))
    traces = attacked and inputs.options.access == "weights"
    return inputs.models.target.forecast_memory(Job(len(lengths), longest, attacked, traces))


def _fit(memory: Memory) -> str:
    peak, least, free, offloaded = (
        f"{each / 1e9:.1f} GB" for each in (memory.peak, memory.least, memory.free, memory.offloaded)
    )
    if memory.offloaded:
        outlook = f"so it does not fit: {offloaded} of weights will be offloaded to the CPU's memory, which is slower"
    elif memory.peak <= memory.free:
        outlook = "so it fits"
    elif memory.least <= memory.free:
        outlook = "so it fits with smaller batches, or with one model at a time"
    else:
        outlook = f"so it does not fit: it needs at least {least}"
    return f"About {peak} of memory at the peak. On {memory.devices}, {free} are free, {outlook}."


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
