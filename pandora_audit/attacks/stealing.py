"""The head's gradient from logits alone.

Logits are W h, so enough of them span the columns of W, which gives the hidden size and W up to a change of basis
(Carlini et al. 2024). With an orthonormal basis Q, a position's hidden state is Q' logits, and the gradient by the head
is the sum over positions of (softmax - one-hot) times that state (Wang et al. 2024, Lemma 1).
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pandora_audit.attacks.gradient_features import JL_SIZE, joined, logarithms, norms_of
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import ShowingLogits
from pandora_audit.models.kernels import Product, matrix_product
from pandora_audit.stats.estimate import Floats, Ints
from pandora_audit.support.progress import tracked

Oracle = Callable[[Ints], Tensor]
"""The (length, vocabulary) logits for one sequence. It is all that the attack may touch."""

_QUERY_LENGTH = 16
_MOST_QUERIES = 16_384
_CLEAR_GAP = 5
_TILE_WORDS = 512
_MOST_NUMBERS = 500_000_000  # 2 GB, of which a fit makes a few copies


def stolen_features(evidence: Evidence, *, whole: bool) -> Floats:
    models = evidence.models
    assert isinstance(models.target, ShowingLogits)
    product = matrix_product(fast=models.options.fast_kernels)
    with models.target.logits_oracle() as oracle:
        basis = steal_head(oracle, np.random.default_rng(models.seed))
        records, hidden = len(evidence.spans), basis.shape[1]
        if whole and records * JL_SIZE * hidden > _MOST_NUMBERS:
            raise NotMeasurableError(
                f"The whole projection has {JL_SIZE * hidden:,} numbers a record, so it can be kept for at most "
                f"{_MOST_NUMBERS // (JL_SIZE * hidden):,} records, and there are {records:,}. Lower `max_members` and "
                '`max_holdout`, or use `projection = "lengths"`.'
            )
        generator = torch.Generator().manual_seed(models.seed)
        projection = torch.randn(JL_SIZE, len(basis), generator=generator).to(basis) / JL_SIZE**0.5
        rows = []
        for ids, places in tracked(evidence.spans, "Stolen gradients", models.workspace.progress):
            norms, projected = reduced_gradient(
                *gradient_factors(oracle, basis, ids, places, product), projection, product
            )
            lengths = [] if whole else [projected.norm(dim=1), projected.norm(dim=0)]
            row = logarithms(torch.cat([norms, *lengths]).cpu().numpy())
            rows.append(np.append(row, projected.cpu().numpy()) if whole else row)
    return np.stack(rows)


def steal_head(oracle: Oracle, rng: np.random.Generator) -> Tensor:
    """Returns an orthonormal (vocabulary, hidden size) basis of the head's columns."""
    logits = oracle(np.zeros(1, np.int64))
    vocabulary, wanted = logits.shape[1], 128
    while wanted <= _MOST_QUERIES:
        queries = rng.integers(vocabulary, size=((wanted - len(logits)) // _QUERY_LENGTH + 1, _QUERY_LENGTH))
        logits = torch.cat([logits, *map(oracle, queries)])
        # The rank shows in any few columns, and double precision keeps the gap clean.
        columns = rng.permutation(vocabulary)[: 2 * len(logits)].tolist()
        mixtures, sizes, _ = torch.linalg.svd(logits[:, columns].cpu().double(), full_matrices=False)
        sizes = sizes[: int(0.95 * len(sizes))]
        # A few huge directions, such as a shared offset, also end in a gap. The last one is the edge of the noise.
        gaps = (sizes[:-1] > _CLEAR_GAP * sizes[1:]) & (sizes[1:] < 1e-5 * sizes[0])
        if gaps.any():
            hidden = int(gaps.nonzero()[-1]) + 1
            spanning = (mixtures[:, :hidden] / sizes[:hidden]).T @ logits.cpu().double()
            return torch.linalg.qr(spanning.T)[0].to(logits).contiguous()  # type: ignore[no-any-return]
        if len(logits) > vocabulary:
            break
        wanted *= 2
    raise NotMeasurableError(
        "The logits do not lie in a subspace, as happens under a soft cap or in half precision, so the head cannot be "
        "stolen from them. Use `logreg`, which reads the weights."
    )


def gradient_factors(oracle: Oracle, basis: Tensor, ids: Ints, places: Ints, product: Product) -> tuple[Tensor, Tensor]:
    """Returns (tokens, vocabulary) errors and (tokens, hidden) states. The head's gradient is errors.T @ states."""
    logits = oracle(ids[: places[-1]])[places - 1]
    errors = logits.softmax(1)
    errors[torch.arange(len(places)), ids[places]] -= 1
    return errors.masked_fill_(errors.abs() < 1e-20, 0), product(logits, basis.T) / len(places)


def reduced_gradient(errors: Tensor, states: Tensor, projection: Tensor, product: Product) -> tuple[Tensor, Tensor]:
    """Returns the gradient's three norms, and its projection to (512, hidden)."""
    norms = joined(torch.stack([norms_of(product(words.T, states.T)) for words in errors.split(_TILE_WORDS, 1)]))
    return norms, product(errors, projection).T @ states
