"""Membership attacks: from evidence to one score per record. Importing this registers them, and imports no torch."""

from pandora_audit.attacks import ensemble, logprobs, mimic, whitebox

__all__ = ["ensemble", "logprobs", "mimic", "whitebox"]
