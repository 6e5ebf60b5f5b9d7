"""Registers an attack, which the policy beside this file then gates on."""

import numpy as np

from pandora_audit import TokenStats, attack


@attack("big_gains")
def big_gains(target: TokenStats, base: TokenStats, *, nats: float = 1.0) -> float:
    """The share of a record's tokens that fine-tuning made much likelier."""
    return float(np.mean(target.logp - base.logp > nats))
