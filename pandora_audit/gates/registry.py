"""The kinds of gate, and the gates that run by default."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from pandora_audit.errors import did_you_mean
from pandora_audit.gates.base import Gate
from pandora_audit.gates.comparison import ComparisonGate
from pandora_audit.gates.exposure import ExposureGate
from pandora_audit.gates.extraction import ExtractionGate
from pandora_audit.gates.membership import AucGate, TprGate
from pandora_audit.gates.regression import RegressionGate
from pandora_audit.gates.secrets import SecretsGate

KINDS: dict[str, type[Gate]] = {
    kind.metric: kind
    for kind in (AucGate, TprGate, ExtractionGate, SecretsGate, ExposureGate, ComparisonGate, RegressionGate)
}
DEFAULT_GATES = (AucGate(below=0.65), TprGate(below=0.05), ExtractionGate(below=0.01), SecretsGate())


def _from_table(table: Any) -> Gate:
    metric = str(table.get("metric")) if isinstance(table, dict) else ""
    if metric not in KINDS:
        raise ValueError(f"`metric` must be one of {', '.join(KINDS)}.{did_you_mean(metric, KINDS)}".rstrip(".?"))
    fields, settings = KINDS[metric].model_fields, {key: value for key, value in table.items() if key != "metric"}
    for key in sorted(settings.keys() - fields.keys()):
        raise ValueError(f"`{key}` means nothing to a gate on {metric}.{did_you_mean(key, fields)}".rstrip(".?"))
    for key in (key for key, field in fields.items() if field.is_required() and key not in settings):
        raise ValueError(f"a gate on {metric} needs `{key}`")
    return KINDS[metric].model_validate(settings)


GateTable = Annotated[Gate, BeforeValidator(_from_table)]
"""A gate as a policy writes it, with its kind in `metric`."""
