"""Collected as if it were a test module, once for each gate of the policy on each target."""

import pytest

from pandora_audit import Audit
from pandora_audit.assertions import assert_gate
from pandora_audit.gates.baseline import Entry, record_entry
from pandora_audit.release import Duty

BASELINE = pytest.StashKey[dict[str, Entry]]()


def test_gate(request: pytest.FixtureRequest, privacy_audit: Audit, privacy_duty: Duty) -> None:
    gate = privacy_duty.gate
    if gate is None:
        request.node.stash[BASELINE] = {privacy_duty.target: record_entry(privacy_audit)}
    else:
        assert_gate(gate, privacy_audit, request.getfixturevalue("privacy_audits")[gate.than] if gate.than else None)
