"""Exposure (Carlini et al. 2019): how many bits of guessing a model saves someone who looks for a secret."""

import numpy as np

from pandora_audit.stats.estimate import Estimate, Floats, t_quantile

CHANCE_BITS = float(1 / np.log(2))
"""The mean exposure of a secret that was never trained on, and also its standard deviation."""


def exposure_bits(losses: Floats, references: Floats) -> Floats:
    """log2(M) - log2(1 + the never-trained secrets with a loss at or below the canary's)."""
    return np.asarray(np.log2(len(references)) - np.log2(1 + np.searchsorted(np.sort(references), losses, "right")))


def mean_exposure(losses: Floats, references: Floats) -> Estimate:
    """The bounds allow for the draw of the canaries and of the references that they share."""
    bits = exposure_bits(losses, references)
    value, most = float(bits.mean()), float(np.log2(len(references)))
    if len(bits) < 2:
        return Estimate(value, min(value, 0.0), most)
    rng = np.random.default_rng(0)
    redrawn = [exposure_bits(losses, rng.choice(references, len(references))).mean() for _ in range(200)]
    # Exposure is skewed, so a few canaries that happen to lie low also understate its spread: floor it at chance's.
    spread = max(float(bits.std(ddof=1)), CHANCE_BITS)
    margin = t_quantile(len(bits)) * float(np.sqrt(spread**2 / len(bits) + np.var(redrawn)))
    return Estimate(value, min(value, max(value - margin, 0.0)), min(value + margin, most))
