"""Bayesian softmax regression on pixels' features, with a Laplace posterior. A refit takes milliseconds.

A pixel's row holds its F filter responses, its T token values, and the B logits of any model that the session
started from. Those logits are added to the learner's own. P counts pixels, and K classes.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

# The prior's standard deviation of what the bands, the other filters, the tokens and the bias add to a logit.
_BAND_PRIOR, _FILTER_PRIOR, _TOKEN_PRIOR, _BIAS_PRIOR = 2.0, 3.0, 5.0, 3.0
# The logit of a class that has no labels.
_ABSENT = -30.0
_MOST_STEPS = 40


@dataclass(frozen=True)
class Widths:
    """F, T and B. The first of the filter responses are the image's own `bands`."""

    bands: int
    filters: int
    tokens: int
    base: int = 0

    @property
    def features(self) -> int:
        return self.filters + self.tokens

    def unit_tokens(self, rows: Tensor) -> Tensor:
        return normalize(rows[:, self.filters : self.features])


@dataclass(frozen=True)
class Prior:
    """Scales features so that the weights' prior is a standard normal.

    Attributes:
        widths: of a row.
        centre: the F + T means.
        scale: the factor of each.
        offset: each of the K classes' logit before any evidence.
    """

    widths: Widths
    centre: Tensor
    scale: Tensor
    offset: Tensor

    @classmethod
    def of(cls, widths: Widths, typical: Tensor, present: Tensor) -> "Prior":
        """From the rows of random pixels, and which of the K classes can be predicted."""
        features = typical[:, : widths.features]
        centre = features.mean(0)
        filters, tokens = (features - centre).square().mean(0).split([widths.filters, widths.tokens])
        # Tokens share one factor: the channels that vary most are those that mean most.
        token_scale = _TOKEN_PRIOR / (tokens.sum().sqrt() + 1e-3)
        shares = torch.full((widths.filters,), _FILTER_PRIOR / math.sqrt(widths.filters))
        shares[: widths.bands] = _BAND_PRIOR / math.sqrt(widths.bands)
        filter_scale = shares / (filters.sqrt() + 1e-2)
        return cls(
            widths, centre, torch.cat([filter_scale, token_scale.expand(widths.tokens)]), ~present * _ABSENT
        )

    def design(self, rows: Tensor) -> Tensor:
        """P×(F + T + 1) scaled features, the last for the bias."""
        return pad((rows[:, : self.widths.features] - self.centre) * self.scale, (0, 1), value=_BIAS_PRIOR)

    def logits(self, rows: Tensor) -> Tensor:
        """The P×K logits at zero weights."""
        return pad(rows[:, self.widths.features :], (0, len(self.offset) - self.widths.base)) + self.offset

    def on_features(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Turn N columns of weights on `design` into the N×(F + T) weight and the bias of a linear layer."""
        weight = weights[:-1].T * self.scale
        return weight, _BIAS_PRIOR * weights[-1] - weight @ self.centre


@dataclass(frozen=True)
class Learner:
    """The posterior. Every class's weights have the same covariance, whose inverse is `root` × `root`ᵀ."""

    prior: Prior
    mean: Tensor
    root: Tensor

    def linear_layer(self) -> tuple[Tensor, Tensor]:
        """The K×(F + T + B) weight and the K biases that give the mean logits."""
        weight, bias = self.prior.on_features(self.mean)
        return torch.cat([weight, torch.eye(len(weight), self.prior.widths.base)], dim=1), bias + self.prior.offset

    def logits(self, rows: Tensor) -> Tensor:
        weight, bias = self.linear_layer()
        return torch.addmm(bias, rows, weight.T)

    def whitened(self, rows: Tensor) -> Tensor:
        """Vectors whose dot products are the posterior covariances of the pixels' logits."""
        return torch.linalg.solve_triangular(self.root.T, self.prior.design(rows), upper=True, left=False)

    def deviations(self, count: int) -> tuple[Tensor, Tensor]:
        """The linear layer of `count` draws from the posterior, less its mean. The draws are repeatable."""
        noise = torch.randn(len(self.root), count, generator=torch.Generator().manual_seed(0))
        return self.prior.on_features(torch.linalg.solve_triangular(self.root.T, noise, upper=True))


def curvature(probs: Tensor) -> Tensor:
    """The trace of the loss's Hessian in the logits, 1 − Σp², for classes in dimension 1."""
    return (1 - probs.square().sum(1)).clamp(min=0)


def _precision_root(design: Tensor, weights: Tensor) -> Tensor:
    scaled = design * weights.sqrt()[:, None]
    return torch.linalg.cholesky(torch.addmm(torch.eye(design.shape[1]), scaled.T, scaled))


def fit_learner(
    prior: Prior, rows: Tensor, targets: Tensor, weights: Tensor, start: Learner | None = None
) -> Learner:
    """Find the posterior, given P pixels' P×K class probabilities and how many observations each is worth.

    The problem is convex, so an earlier learner as the `start` only saves time.
    """
    design, offsets = prior.design(rows), prior.logits(rows)
    mean = torch.zeros(design.shape[1], len(prior.offset))
    if start and start.mean.shape == mean.shape:
        mean, root = start.mean, start.root
    else:
        root = _precision_root(design, weights / 4)

    # In coordinates that an approximate posterior whitens, L-BFGS needs few steps.
    whitened = (root.T @ mean).contiguous()

    def unwhitened() -> Tensor:
        return torch.linalg.solve_triangular(root.T, whitened, upper=True)

    def objective() -> Tensor:
        mean = unwhitened()
        log_probs = torch.addmm(offsets, design, mean).log_softmax(1)
        gradient = torch.addmm(mean, design.T, (log_probs.exp() - targets) * weights[:, None])
        whitened.grad = torch.linalg.solve_triangular(root, gradient, upper=False).contiguous()
        return mean.square().sum() / 2 - weights @ (targets * log_probs).sum(1)

    torch.optim.LBFGS(
        [whitened],
        max_iter=_MOST_STEPS,
        history_size=6,
        tolerance_grad=3e-3,
        tolerance_change=1e-3,
        line_search_fn="strong_wolfe",
    ).step(objective)
    mean = unwhitened()
    probs = torch.addmm(offsets, design, mean).softmax(1)
    return Learner(prior, mean, _precision_root(design, weights * curvature(probs)))
