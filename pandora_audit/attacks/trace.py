"""`update_trace`: does a record's gradient show in the weight update?

With g_i the gradient of record i, whitened by what other records share, and u the polar factor of the whitened update:

    match_i = -<g_i, u> / |g_i|
    score_i = match_i - k_i (K + ridge I)^-1 match_others

K and k_i hold the cosines between gradients, so the second term is what kernel ridge regression on other records
predicts. This is done from the side of LoRA's B and from that of its A, and the two scores are added.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pandora_audit.attacks.gradient_store import BLOCK_RECORDS, GradientStore
from pandora_audit.attacks.registry import UpdateLearner
from pandora_audit.attacks.trace_gradients import Gradients
from pandora_audit.attacks.trace_reach import Reach
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.kernels import Product, matrix_product
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import FOLDS, Learner
from pandora_audit.support.progress import tracked

_OUTPUT_RIDGE = 0.03
_INPUT_RIDGE = 0.001
_KERNEL_RIDGE = 0.03
_A_WEIGHT = 0.3  # A is mostly its random start, so it says less than B
_TWIN_SIMILARITY = 0.4
_MOST_FITTED = 2000
_ROOT_ROWS = 256  # applied at a time, which skips most of the zeros
_CPU = torch.device("cpu")


def trace_learner(evidence: Evidence, reach: Reach) -> Learner:
    """Takes every record's gradient once, and returns the learner that scores one fold from them."""
    models, records, target = evidence.models, len(evidence.tokens), evidence.models.target
    gradients, row_of = Gradients.of(evidence, reach)
    stores = gradients.stores
    device = torch.device(name if (name := target.size().device).startswith("cuda") else "cpu")
    product = matrix_product(fast=models.options.fast_kernels)
    shuffled = np.random.default_rng(models.seed).permutation(records)

    def compared(rows: Ints, known: int, pool: int) -> list[Comparison]:
        sides = tracked(stores, "Matching gradients with the update", models.workspace.progress)
        return [compare(store, row_of[rows], known, pool, product, device) for store in sides]

    @cache
    def among_all() -> list[Comparison]:
        return compared(shuffled, records, min(records, _MOST_FITTED * FOLDS // (FOLDS - 1)))

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        is_member = np.isin(np.arange(records), fit[labels])
        if len(fit) + len(test) == records:  # whitening takes no label, so one serves every fold
            rows, sides = shuffled, among_all()
        else:  # this attacker holds fewer records
            known = shuffled[np.isin(shuffled, fit)][:_MOST_FITTED]
            rows = np.concatenate([known, test])
            sides = compared(rows, len(known), len(known))
        # Members of other folds show what records share as well as non-members do, so a small holdout is enough.
        others = np.flatnonzero(np.isin(rows[: sides[0].pool], fit))
        scored = np.argsort(rows)[np.searchsorted(np.sort(rows), test)]
        by_b, by_a = (side.scores(others, is_member[rows[others]], scored) for side in sides)
        return by_b + _A_WEIGHT * by_a

    return UpdateLearner(learner, gradients.weights_read)


@dataclass(frozen=True, repr=False)
class Comparison:
    """For some records: each gradient's cosines with those of the first few, which are the pool, and its match."""

    cosines: Tensor
    match: Tensor

    @property
    def pool(self) -> int:
        return self.cosines.shape[1]

    def scores(self, others: Ints, labels: Bools, test: Ints) -> Floats:
        """Scores the rows `test`, having learned what records share from the pool's `others`, with their `labels`."""
        among_others, with_others = (self.cosines[rows][:, others].double() for rows in (others, test))  # K, each k_i
        inverse = torch.linalg.inv(among_others + _KERNEL_RIDGE * torch.eye(len(others)))
        coefficients = inverse @ self.match[others]
        residuals = self.match[test] - with_others @ coefficients

        # A member that nearly repeats a record would explain that record's own trace away. For that record the fit is
        # redone without such twins, which the block inverse gives in closed form.
        is_twin = (with_others > _TWIN_SIMILARITY) & torch.tensor(labels)
        leverage = with_others @ inverse
        for row in is_twin.any(1).nonzero()[:, 0]:
            twins = is_twin[row].nonzero()[:, 0]
            block = inverse[twins[:, None], twins]
            residuals[row] += leverage[row, twins] @ torch.linalg.solve(block, coefficients[twins])
        leave_one_out_spread = (coefficients / inverse.diagonal()).std().clamp(min=1e-12)
        return (residuals / leave_one_out_spread).numpy()  # type: ignore[no-any-return]


@torch.no_grad()
def compare(
    store: GradientStore, rows: Ints, known: int, pool: int, product: Product, device: torch.device = _CPU
) -> Comparison:
    """Compares the records `rows`, whitened by the first `known` of them, with the update and with the first `pool`."""
    inner_products = torch.zeros(len(rows), pool, device=device)
    match, squared_norms = torch.zeros(2, len(rows), device=device)
    for gradients, change in store.read(rows, device):
        whitened, direction = _whiten(gradients, change, known, product)
        squares = torch.linalg.vector_norm(whitened, dim=1).square()
        mean_square = squares[:known].mean().clamp(min=1e-20)  # dividing by it gives every slab the same say
        _add_inner_products(inner_products, whitened, 1 / float(mean_square), product)
        match -= whitened @ direction / mean_square.sqrt()  # training moves the weights against the gradient
        squared_norms += squares / mean_square
    inner_products[:pool] = _mirrored(inner_products[:pool])
    norms = squared_norms.cpu().sqrt().clamp(min=1e-12)
    return Comparison(inner_products.cpu().div_(norms[:, None]).div_(norms[:pool]), match.cpu().double() / norms)


def _whiten(gradients: Tensor, change: Tensor, fitted: int, product: Product) -> tuple[Tensor, Tensor]:
    """Returns each g_i, flat and whitened on both sides by the first `fitted` records, and the direction u."""
    gradients.sub_(gradients[:fitted].mean(0))
    outputs = change.new_zeros(change.shape[1], change.shape[1])
    for block in gradients[:fitted].split(BLOCK_RECORDS):
        _add_inner_products(outputs, block.flatten(0, 1).T.contiguous(), 1.0, product)
    outputs = _ridged(_mirrored(outputs), _OUTPUT_RIDGE)
    # Only inner products follow, so a triangular root will do on this side.
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(outputs), _identity(outputs), upper=False)
    edges = np.linspace(0, len(root), 1 + max(1, len(root) // _ROOT_ROWS), dtype=int).tolist()
    for start, end in reversed(list(pairwise(edges))):  # from the last, since each needs the columns before it
        rows = root[start:end, :end].contiguous()
        for block in gradients.split(BLOCK_RECORDS):
            block[..., start:end] = product(block[..., :end], rows)
    sizes, axes = torch.linalg.eigh(_ridged((gradients[:fitted] @ gradients[:fitted].mT).sum(0), _INPUT_RIDGE))
    # The update is M times the summed gradient, where M is symmetric, positive and unknown: it holds the adapter's A
    # and the optimiser's scaling. The nearest matrix with orthonormal rows is free of M, and it also tames the few
    # strong directions that all records share.
    left, strengths, right = torch.linalg.svd((axes * sizes.sqrt()).T @ change @ root.T, full_matrices=False)
    direction = (left * (strengths > 0)) @ right / len(change) ** 0.5
    for block in gradients.split(BLOCK_RECORDS):
        block.copy_((axes * sizes.rsqrt()).T @ block)
    return gradients.flatten(1), direction.flatten()


def _add_inner_products(total: Tensor, rows: Tensor, scale: float, product: Product) -> None:
    """Adds the products of every row with the first few rows. Most of the upper triangle is skipped."""
    columns = total.shape[1]
    step = -(-columns // 4)
    for start in range(0, len(rows), step):
        end = min(start + step, columns)
        total[start : start + step, :end].add_(product(rows[start : start + step], rows[:end]), alpha=scale)


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril() + lower.tril(-1).T


def _ridged(moments: Tensor, ridge: float) -> Tensor:
    return moments / moments.diagonal().mean().clamp(min=1e-30) + ridge * _identity(moments)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(len(like), device=like.device)
