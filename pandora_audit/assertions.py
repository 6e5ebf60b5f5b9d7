"""Gates as assertions. Each passes only if the upper bound is below the limit and every health check holds."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandora_audit.audit import Audit
    from pandora_audit.gates.gate import Gate
    from pandora_audit.gates.verdict import GateResult

listeners: "list[Callable[[GateResult, list[Audit]], None]]" = []
"""Told of every result before it is raised, so that catching the error cannot turn a run green."""


class GateError(AssertionError):
    """A gate failed or was inconclusive."""

    def __init__(self, result: "GateResult") -> None:
        super().__init__(result.message)
        self.result = result


def assert_auc_below(audit: "Audit", limit: float, *, attack: str = "strongest", **options: Any) -> "GateResult":
    __tracebackhide__ = True
    return _check(audit, metric="auc", below=limit, attack=attack, options=options)


def assert_tpr_below(
    audit: "Audit", limit: float, *, fpr: float = 0.01, attack: str = "strongest", **options: Any
) -> "GateResult":
    __tracebackhide__ = True
    return _check(audit, metric="tpr", below=limit, fpr=fpr, attack=attack, options=options)


def assert_flora_tpr_below(audit: "Audit", limit: float, *, fpr: float = 0.01) -> "GateResult":
    __tracebackhide__ = True
    return assert_tpr_below(audit, limit, fpr=fpr, attack="flora")


def assert_ez_mia_auc_below(audit: "Audit", limit: float) -> "GateResult":
    __tracebackhide__ = True
    return assert_auc_below(audit, limit, attack="ez_mia")


def assert_extractable_fraction_below(
    audit: "Audit",
    limit: float,
    *,
    prefix_tokens: int = 50,
    suffix_tokens: int = 50,
    generations: int = 20,
    ranker: str | None = None,
) -> "GateResult":
    __tracebackhide__ = True
    window = {"prefix_tokens": prefix_tokens, "suffix_tokens": suffix_tokens, "generations": generations}
    return _check(audit, metric="extractable_fraction", below=limit, ranker=ranker, **window)


def assert_exposure_below(audit: "Audit", bits: float) -> "GateResult":
    """On the mean exposure of the planted canaries, at each number of repeats."""
    __tracebackhide__ = True
    return _check(audit, metric="exposure", below=bits)


def assert_leaks_less(
    audit: "Audit", than: "Audit", *, attack: str = "strongest", fpr: float | None = None
) -> "GateResult":
    """Every attack on `audit` lies below the strongest on `than`: by AUC, or by TPR if `fpr` is given."""
    __tracebackhide__ = True
    return _check(audit, than, metric="leaks_less", than=than.name, attack=attack, fpr=fpr)


def assert_no_regression(audit: "Audit", baseline: str | os.PathLike[str], margin: float = 0.05) -> "GateResult":
    """No attack's AUC or TPR, nor the extractable fraction, has risen by `margin` since the baseline."""
    __tracebackhide__ = True
    return _check(audit, metric="regression", baseline=os.fspath(baseline), margin=margin)


def assert_gate(gate: "Gate", audit: "Audit", other: "Audit | None" = None) -> "GateResult":
    __tracebackhide__ = True
    from pandora_audit.gates.judging import judge

    result = judge(gate, audit, other)
    for listener in listeners:
        listener(result, [audit] if other is None else [audit, other])
    if result.verdict != "pass":
        raise GateError(result)
    return result


def _check(audit: "Audit", other: "Audit | None" = None, /, **settings: Any) -> "GateResult":
    __tracebackhide__ = True
    from pandora_audit.gates.gate import Gate

    return assert_gate(Gate.parse(settings, "The assertion"), audit, other)
