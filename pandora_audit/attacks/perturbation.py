"""The target under weight noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pandora_audit.evidence import Evidence
from pandora_audit.models.gradients import weights_of
from pandora_audit.models.network import Network
from pandora_audit.models.scoring import score
from pandora_audit.stats.estimate import Floats
from pandora_audit.support.progress import tracked


def loss_rise(evidence: Evidence, *, copies: int, noise: float) -> Floats:
    rise = -np.array([stats.loss for stats in evidence.stats(evidence.target)])
    sequences = [ids[: places[-1] + 1] for ids, places in evidence.spans]
    network = evidence.target.network
    for copy in tracked(range(copies), "Perturbed copies", evidence.progress):
        with _perturbed(network, noise, seed=evidence.seed * copies + copy), network.running():
            for place, stats in score(network, sequences):
                rise[place] += stats.at(evidence.places[place]).loss / copies
    return rise


@contextmanager
def _perturbed(network: Network, noise: float, *, seed: int) -> Iterator[None]:
    """The true weights are set aside, never written to: adding noise and taking it away would not restore the bits."""
    generator = torch.Generator().manual_seed(seed)
    originals = []
    try:
        for weight in weights_of(network):
            originals.append((weight, weight.data.cpu()))
            weight.data = torch.randn(weight.shape, generator=generator).mul_(noise).to(weight).add_(weight.data)
        yield
    finally:
        for weight, data in originals:
            weight.data = data.to(weight.device)
