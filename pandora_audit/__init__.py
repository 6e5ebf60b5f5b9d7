"""Stop a fine-tuned language model from shipping when it gives its training data away.

Importing this package, or an assertion from it, imports nothing beyond the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pandora_audit.assertions import (
    assert_auc_below,
    assert_exposure_below,
    assert_extractable_fraction_below,
    assert_ez_mia_auc_below,
    assert_flora_tpr_below,
    assert_leaks_less,
    assert_no_regression,
    assert_no_secret_recited,
    assert_tpr_below,
)
from pandora_audit.errors import AuditError, GateError, InputError, NotMeasurableError

if TYPE_CHECKING:
    from pandora_audit.attacks.registry import Needs, attack
    from pandora_audit.audit.audit import Audit
    from pandora_audit.models.local.model import Model
    from pandora_audit.models.token_stats import TokenStats
    from pandora_audit.records.records import Records
    from pandora_audit.stats.estimate import Estimate

__all__ = [
    "Audit",
    "AuditError",
    "Estimate",
    "GateError",
    "InputError",
    "Model",
    "Needs",
    "NotMeasurableError",
    "Records",
    "TokenStats",
    "assert_auc_below",
    "assert_exposure_below",
    "assert_extractable_fraction_below",
    "assert_ez_mia_auc_below",
    "assert_flora_tpr_below",
    "assert_leaks_less",
    "assert_no_regression",
    "assert_no_secret_recited",
    "assert_tpr_below",
    "attack",
]

_HOMES = {
    "Audit": "audit.audit",
    "Estimate": "stats.estimate",
    "Model": "models.local.model",
    "Needs": "attacks.registry",
    "Records": "records.records",
    "TokenStats": "models.token_stats",
    "attack": "attacks.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
