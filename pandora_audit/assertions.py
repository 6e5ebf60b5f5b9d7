"""Gates as assertions. Each passes only if the upper bound is below the limit and every health check holds."""

import os
from typing import Any

from pandora_audit.errors import GateError
lazy from pandora_audit.audit.audit import Audit
lazy from pandora_audit.gates.registry import KINDS
lazy from pandora_audit.gates.verdict import GateResult
lazy from pandora_audit.run.loop import run_gate


def assert_auc_below(audit: Audit, limit: float, *, attack: str | None = None, **options: Any) -> GateResult:
    """Asserts that the AUC of `attack`, which is `strongest` by default, is below the limit."""
    __tracebackhide__ = True
    return _check("auc", audit, below=limit, attack=attack, options=options)


def assert_tpr_below(
    audit: Audit, limit: float, *, fpr: float | None = None, attack: str | None = None, **options: Any
) -> GateResult:
    """Asserts that the true-positive rate at `fpr`, which is 1% by default, is below the limit."""
    __tracebackhide__ = True
    return _check("tpr", audit, below=limit, fpr=fpr, attack=attack, options=options)


def assert_flora_tpr_below(audit: Audit, limit: float, *, fpr: float | None = None) -> GateResult:
    __tracebackhide__ = True
    return assert_tpr_below(audit, limit, fpr=fpr, attack="flora")


def assert_ez_mia_auc_below(audit: Audit, limit: float) -> GateResult:
    __tracebackhide__ = True
    return assert_auc_below(audit, limit, attack="ez_mia")


def assert_extractable_fraction_below(audit: Audit, limit: float, **settings: Any) -> GateResult:
    """Asserts that few members are recited. It takes the settings of `Audit.extraction`, such as `window`."""
    __tracebackhide__ = True
    return _check("extractable_fraction", audit, below=limit, **settings)


def assert_no_secret_recited(audit: Audit) -> GateResult:
    """Asserts that the model gives out no address, number, key or named field of its training rows."""
    __tracebackhide__ = True
    return _check("secrets", audit)


def assert_exposure_below(audit: Audit, bits: float) -> GateResult:
    """Asserts that the mean exposure of the planted canaries is below `bits`, at each number of repeats."""
    __tracebackhide__ = True
    return _check("exposure", audit, below=bits)


def assert_leaks_less(audit: Audit, than: Audit, *, attack: str | None = None, fpr: float | None = None) -> GateResult:
    """Asserts that every attack on `audit` lies below the strongest on `than`: by AUC, or by TPR at `fpr`."""
    __tracebackhide__ = True
    return _check("leaks_less", audit, than, than=than.name, attack=attack, fpr=fpr)


def assert_no_regression(audit: Audit, baseline: str | os.PathLike[str], margin: float | None = None) -> GateResult:
    """Asserts that no attack's AUC or TPR, nor the extractable fraction, has risen by `margin` since the baseline."""
    __tracebackhide__ = True
    return _check("regression", audit, baseline=os.fspath(baseline), margin=margin)


def _check(metric: str, audit: Audit, other: Audit | None = None, /, **settings: Any) -> GateResult:
    __tracebackhide__ = True
    given = {key: value for key, value in settings.items() if value is not None}
    result = run_gate(KINDS[metric].parse(given, "The assertion"), audit, other)
    if result.blocks_release:
        raise GateError(result)
    return result
