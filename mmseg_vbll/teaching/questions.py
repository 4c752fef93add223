"""Choose which of P candidate pixels to ask about. Each rule returns the index of one."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmseg_vbll.teaching.learner import Learner, curvature

# How many candidates are compared with one another. The time grows with the square.
_SHORTLIST, _UNFAMILIAR_SHORTLIST = 512, 1024
# A class counts as covering this much more of the pixels, so that one with almost none cannot take every question.
_LEAST_SHARE = 0.01


def most_helpful(learner: Learner, rows: Tensor, skipped: Tensor, generator: torch.Generator) -> int:
    """The pixel whose answer would take most variance from the others' predictions, with classes weighed alike.

    `skipped` are the rows of pixels whose class the user could not tell. Pixels like them are avoided.
    """
    probs = learner.logits(rows).softmax(1)
    doubt = curvature(probs) + 1e-9
    # Drawn in proportion to how much each matters, so that the shortlist's pixels then count equally.
    importance = doubt * (probs @ (1 / (probs.mean(0) + _LEAST_SHARE)))
    chosen = torch.multinomial(importance, min(_SHORTLIST, len(rows)), generator=generator)
    probs, doubt, vectors = probs[chosen], doubt[chosen], learner.whitened(rows[chosen])
    covariance = vectors @ vectors.T
    gains = (hessian_products(probs) * covariance.square()).fill_diagonal_(0) @ (1 / doubt)
    gains /= 1 + doubt * covariance.diagonal()
    if len(skipped):
        correlations = normalize(vectors) @ normalize(learner.whitened(skipped)).T
        gains *= (1 - correlations.square()).prod(1)
    return int(chosen[gains.argmax()])


def hessian_products(probs: Tensor) -> Tensor:
    """P×P values of tr(HᵢHⱼ), with H = diag(p) − ppᵀ: how far two pixels are torn between the same classes."""
    same, mixed = probs @ probs.T, probs.square() @ probs.T
    return same - mixed - mixed.T + same.square()


def distance_to_known(tokens: Tensor, known: Tensor) -> Tensor:
    """The cosine distance from each of some unit-length tokens to the nearest of the `known` ones."""
    return (1 - (tokens @ known.T).amax(1)).clamp(min=0)


def most_unfamiliar(tokens: Tensor, known: Tensor) -> int:
    """The pixel that stands for most of what is far from every label. A lone outlier stands for little.

    The candidates' unit-length `tokens` must be in random order.
    """
    tokens = tokens[: 4 * _UNFAMILIAR_SHORTLIST]
    distances, chosen = distance_to_known(tokens, known).topk(min(_UNFAMILIAR_SHORTLIST, len(tokens)))
    between = 1 - tokens[chosen] @ tokens[chosen].T
    return int(chosen[(distances.square() - between.square()).clamp(min=0).sum(1).argmax()])
