"""A network with a regression layer, as a BoTorch model. It needs the `botorch` extra."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.functional import expected_log_likelihood, predict_regression
from mmseg_vbll.layers import VBLLRegressor

try:
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior
    from gpytorch.distributions import MultivariateNormal
    from linear_operator import to_linear_operator
except (ImportError, AttributeError) as error:  # With torch 2.16, BoTorch misses torch.jit.script.
    raise ImportError("VBLLSurrogate needs BoTorch. Run: pip install botorch 'torch<2.16'") from error

__all__ = ["VBLLSurrogate"]

# With torch's own starting weights the features are nearly linear, so the posterior is too sure between points.
_INITIAL_GAIN = 3.0


class VBLLSurrogate(Model):
    """One output, from ELU layers and a `VBLLRegressor`. It scales inputs and targets itself.

    Args:
        bounds: the search space's lower and upper corners, 2×d. The model takes their dtype and device.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        widths: the hidden layers' widths.
        prior_scale: larger than the layer's default, with which optima take more steps to find.
        **settings: the variant's other priors, and for Het-VBLL `faithful`.
    """

    bounds: Tensor
    centre: Tensor
    spread: Tensor
    root: Tensor

    def __init__(
        self,
        bounds: Tensor,
        variant: str = "het-vbll",
        widths: tuple[int, ...] = (64, 64, 64),
        prior_scale: float = 30.0,
        **settings: Any,
    ) -> None:
        super().__init__()
        has_two_corners = bounds.ndim == 2 and len(bounds) == 2 and bounds.is_floating_point()
        if not (has_two_corners and (bounds[0] < bounds[1]).all()):
            raise ConfigError(
                f"bounds={bounds.tolist()} is not a valid box. Give 2×d floats, with the lower corner first."
            )
        sizes = [bounds.shape[1], *widths]
        self.hidden = nn.Sequential(*(part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ELU())))
        for name, values in self.hidden.named_parameters():
            if name.endswith("weight") or name == "0.bias":
                values.data *= _INITIAL_GAIN
        self.last = VBLLRegressor(sizes[-1], 1, variant, prior_scale=prior_scale, **settings)
        self.register_buffer("bounds", bounds.clone())
        self.register_buffer("centre", torch.tensor(0.0))
        # 0 until the first `fit`.
        self.register_buffer("spread", torch.tensor(0.0))
        # S = root·rootᵀ.
        self.register_buffer("root", torch.zeros(sizes[-1] + 1, sizes[-1] + 1))
        self.to(bounds)
        self._initial_weights = {name: values.detach().clone() for name, values in self.named_parameters()}

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def _features(self, points: Tensor) -> Tensor:
        low, high = self.bounds
        return self.hidden(2 * (points - low) / (high - low) - 1)

    @torch.enable_grad()
    def fit(self, train_X: Tensor, train_Y: Tensor, steps: int = 1000, learning_rate: float = 3e-3) -> None:
        """Train on all the n×d points and n×1 values so far. Each call starts from the same initial weights."""
        count, size = len(train_X), self.bounds.shape[1]
        if not count or train_X.shape != (count, size) or train_Y.shape != (count, 1):
            raise DataError(
                f"train_X has shape {tuple(train_X.shape)} and train_Y {tuple(train_Y.shape)}. "
                f"Give n×{size} points and n×1 values, with n at least 1."
            )
        if not (train_X.isfinite().all() and train_Y.isfinite().all()):
            raise DataError("train_X or train_Y holds NaN or infinity. Leave those observations out.")
        points, values = train_X.detach().to(self.bounds), train_Y.detach().to(self.bounds)
        # Continuing from an earlier fit makes a search find far worse optima.
        if self.spread:
            self.load_state_dict(self._initial_weights, strict=False)
        spread = values.std(correction=0)
        self.centre, self.spread = values.mean(), spread.where(spread > 0, 1)
        targets = (values - self.centre) / self.spread
        parameters = list(self.parameters())
        optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
        for _ in range(steps):
            outputs = self.last(self._features(points))
            kl = sum(self.last.kl_terms(outputs).values())
            (kl / count - expected_log_likelihood(outputs, targets).mean()).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        self.root = self._optimal_covariance_root(points)

    @torch.no_grad()
    def _optimal_covariance_root(self, points: Tensor) -> Tensor:
        """A root of the optimal dense S for these features: (ΦᵀΦ + prior⁻¹)⁻¹, with ΦᵀΦ/Σ for VBLL.

        A diagonal S cannot tell seen points from unseen ones, and a dense one is slow to learn by gradients.
        """
        features = self._features(points)
        noise = self.last(features).noise
        design = pad(features, (0, 1), value=1) * (1 if noise.is_random else noise.mean_inverse().sqrt())
        # On the CPU, since MPS has no float64.
        design, prior = design.cpu().double(), self.last.posterior.weights.prior_variance.cpu().double()
        precision = design.T @ design + prior.reciprocal().diag()
        # Contiguous, as it is after loading, so that a saved model rounds in the same way.
        return torch.linalg.cholesky(precision, upper=True).inverse().contiguous().to(points)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> GPyTorchPosterior:
        """A joint normal over the q points of each …×q×d batch, with the predictive's means and variances."""
        if not self.spread:
            raise ConfigError("This VBLLSurrogate has seen no data. Call its `fit` first.")
        if output_indices not in (None, [0]):
            raise ConfigError(f"output_indices={output_indices} asks for more than the one output. Remove it.")
        if X.ndim < 2 or X.shape[-1] != self.bounds.shape[1]:
            raise DataError(
                f"X has shape {tuple(X.shape)}. Give …×q×{self.bounds.shape[1]} points, as in `bounds`."
            )
        features = self._features(X.to(self.bounds))
        outputs = self.last(features.flatten(0, -2))
        noise = predict_regression(outputs).aleatoric_variance.view(*X.shape[:-1], 1)
        factor = self.spread * pad(features, (0, 1), value=1) @ self.root
        if outputs.noise.is_random:
            factor = factor * noise.sqrt()
        covariance = factor @ factor.mT
        if isinstance(observation_noise, Tensor):
            covariance = covariance + observation_noise.expand_as(noise)[..., 0].diag_embed()
        elif observation_noise:
            covariance = covariance + (self.spread**2 * noise[..., 0]).diag_embed()
        mean = self.centre + self.spread * outputs.mean.view(X.shape[:-1])
        # As an operator, the covariance is factorised only if samples are drawn.
        posterior = GPyTorchPosterior(MultivariateNormal(mean, to_linear_operator(covariance)))
        return posterior if posterior_transform is None else posterior_transform(posterior)
