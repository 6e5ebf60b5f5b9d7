"""The best that log-probabilities alone allow."""

import numpy as np
from scipy import special

from pandora_audit.attacks.registry import ATTACKS, joint_attack
from pandora_audit.evidence import Evidence
from pandora_audit.stats.estimate import Floats
from pandora_audit.stats.folds import Learner


@joint_attack("ensemble", access="logprobs")
def ensemble(evidence: Evidence) -> Learner:
    raise NotImplementedError
