"""Stop a fine-tuned language model from shipping when it gives its training data away.

Importing this package, or an assertion from it, imports nothing beyond the standard library.
"""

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
lazy from pandora_audit.attacks.registry import Needs, attack
lazy from pandora_audit.audit.audit import Audit
lazy from pandora_audit.models.local.model import Model
lazy from pandora_audit.models.token_stats import TokenStats
lazy from pandora_audit.records.records import Records
lazy from pandora_audit.stats.estimate import Estimate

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
