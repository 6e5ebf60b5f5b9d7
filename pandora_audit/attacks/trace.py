"""`update_trace`: does a record's gradient show in the weight update?

With g_i the gradient of record i, whitened by what other records share, and u the polar factor of the whitened update:

    match_i = -<g_i, u> / |g_i|
    score_i = match_i - k_i (K + ridge I)^-1 match_others

K and k_i hold the cosines between gradients, so the second term is what kernel ridge regression on other records
predicts. This is done from the side of LoRA's B and from that of its A, and the two scores are added.
"""

import itertools
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pandora_audit.attacks.gradient_store import BLOCK_RECORDS, GradientStore
from pandora_audit.attacks.registry import UpdateLearner
from pandora_audit.attacks.trace_reach import Reach
from pandora_audit.errors import NotMeasurableError
from pandora_audit.models.evidence import Evidence
from pandora_audit.models.interface import ShowingWeights
from pandora_audit.models.kernels import Product, matrix_product
from pandora_audit.stats.estimate import Bools, Floats, Ints
from pandora_audit.stats.folds import FOLDS, Learner

_OUTPUT_RIDGE = 0.03
_INPUT_RIDGE = 0.001
_KERNEL_RIDGE = 0.03
_A_WEIGHT = 0.3  # A is mostly its random start, so it says less than B
_TWIN_SIMILARITY = 0.4
_MOST_FITTED = 2000
_FITS = 2 * FOLDS  # with and without members among the records fitted on
_CPU = torch.device("cpu")


def trace_learner(evidence: Evidence, reach: Reach) -> Learner:
    """Takes every record's gradient once, and returns the learner that scores one fold from them."""
    models, records = evidence.models, len(evidence.tokens)
    target, ranks, progress = models.target, models.workspace.ranks, models.workspace.progress
    assert models.base
    assert isinstance(target, ShowingWeights)
    changes = target.find_updates(models.base, rank=reach.rank)
    if not changes.updates:
        raise NotMeasurableError(
            "No linear layer of the target differs from the base's, as under prompt tuning, so there is no update to "
            'trace. If the weights stay private, set `access = "logits"`; if not, gate on `logreg` as well.'
        )
    updates = reach.marked(changes.updates)
    read = [update for update in updates if update.is_read]
    stores = [GradientStore([update.sides[side] for update in read], records) for side in (0, 1)]
    take_gradients = partial(ranks.update_gradients, target) if ranks else target.update_gradients
    done, has_gradient = 0, np.zeros(len(read), bool)
    # The generator holds hooks on the model, which must come off at once if anything here fails.
    with closing(take_gradients(updates, evidence.spans, strength=reach.strength)) as batches:
        for indices, gradients in batches:
            for side, store in enumerate(stores):
                store.add(indices, [pair[side] for pair in gradients])
            done += len(indices)
            has_gradient |= [bool(by_b.any()) for by_b, _ in gradients]
            progress(f"Tracing the update of {models.target.name}", done, records)

    device = torch.device(name if (name := target.size().device).startswith("cuda") else "cpu")
    folds, product = itertools.count(), matrix_product(fast=models.options.fast_kernels)

    def learner(fit: Ints, labels: Bools, test: Ints) -> Floats:
        # Members of other folds show what records share as well as non-members do, so a small holdout is enough.
        chosen = np.random.default_rng(models.seed).permutation(fit.argsort())[:_MOST_FITTED]
        by_b, by_a = (trace_scores(store, fit[chosen], labels[chosen], test, product, device) for store in stores)
        progress("Matching gradients with the update", next(folds) % _FITS + 1, _FITS)
        return by_b + _A_WEIGHT * by_a

    weights_read = sum(update.weights_read for update, reached in zip(read, has_gradient, strict=True) if reached)
    return UpdateLearner(learner, weights_read / changes.changed_weights)


@torch.no_grad()
def trace_scores(
    store: GradientStore, others: Ints, labels: Bools, test: Ints, product: Product, device: torch.device = _CPU
) -> Floats:
    """Scores the records `test`, having learned what records share from `others`, whose `labels` are known."""
    if not store.changes:
        return np.zeros(len(test))
    cosines, match = _cosines_and_match(store, others, test, product, device)
    among_others, with_others = cosines[: len(others)], cosines[len(others) :]  # K, and each k_i
    inverse = torch.linalg.inv(among_others + _KERNEL_RIDGE * torch.eye(len(others)))
    coefficients = inverse @ match[: len(others)]
    residuals = match[len(others) :] - with_others @ coefficients

    # A member that nearly repeats a record would explain that record's own trace away. For that record the fit is
    # redone without such twins, which the block inverse gives in closed form.
    is_twin = (with_others > _TWIN_SIMILARITY) & torch.tensor(labels)
    leverage = with_others @ inverse
    for row in is_twin.any(1).nonzero()[:, 0]:
        twins = is_twin[row].nonzero()[:, 0]
        residuals[row] += leverage[row, twins] @ torch.linalg.solve(inverse[twins[:, None], twins], coefficients[twins])
    leave_one_out_spread = (coefficients / inverse.diagonal()).std().clamp(min=1e-12)
    return (residuals / leave_one_out_spread).numpy()  # type: ignore[no-any-return]


def _cosines_and_match(
    store: GradientStore, others: Ints, test: Ints, product: Product, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns, for `others` and then `test`, each gradient's cosines with those of `others`, and its match."""
    fitted, everyone = len(others), np.concatenate([others, test])
    inner_products = torch.zeros(len(everyone), fitted, device=device)
    match, squared_norms = torch.zeros(2, len(everyone), device=device)
    for gradients, change in store.read(everyone, device):
        whitened, direction = _whiten(gradients, change, fitted, product)
        squares = torch.linalg.vector_norm(whitened, dim=1).square()
        mean_square = squares[:fitted].mean().clamp(min=1e-20)  # dividing by it gives every slab the same say
        _add_inner_products(inner_products, whitened, 1 / float(mean_square), product)
        match -= whitened @ direction / mean_square.sqrt()  # training moves the weights against the gradient
        squared_norms += squares / mean_square
    inner_products[:fitted] = _mirrored(inner_products[:fitted])
    norms = squared_norms.cpu().double().sqrt().clamp(min=1e-12)
    return inner_products.cpu() / norms[:, None] / norms[:fitted], match.cpu() / norms


def _whiten(gradients: Tensor, change: Tensor, fitted: int, product: Product) -> tuple[Tensor, Tensor]:
    """Returns each g_i, flat and whitened on both sides by the first `fitted` records, and the direction u."""
    gradients.sub_(gradients[:fitted].mean(0))
    outputs = change.new_zeros(change.shape[1], change.shape[1])
    for block in gradients[:fitted].split(BLOCK_RECORDS):
        _add_inner_products(outputs, block.flatten(0, 1).T.contiguous(), 1.0, product)
    outputs = _ridged(_mirrored(outputs), _OUTPUT_RIDGE)
    # Only inner products follow, so a triangular root will do on this side.
    root = torch.linalg.solve_triangular(torch.linalg.cholesky(outputs), _identity(outputs), upper=False)
    root = root.contiguous()
    for block in gradients.split(BLOCK_RECORDS):
        block.copy_(product(block, root))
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
