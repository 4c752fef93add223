"""The models of Bayesian optimisation. A method fits one to each run's data, and returns their UCBs."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import vbll
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor, nn

from experiments.full_batch import FullBatchTrainer
from experiments.networks import perceptron
from mmseg_vbll.functional import expected_log_likelihood, predict_regression
from mmseg_vbll.layers import VBLLRegressor
from mmseg_vbll.surrogate import VBLLSurrogate

#: n×d points of the unit cube, and the n×1 values to maximise.
Data = tuple[Tensor, Tensor]
Bound = Callable[[Tensor], Tensor]
Method = Callable[[Sequence[Data]], list[Bound]]

BETA, WIDTH, PATIENCE = 2.0, 64, 100
# Appendix E.4 gives no priors. These are the `vbll` package's, but for the noise prior of E.1.3, and for a
# `dof` of 2, below which Σ has no mean.
PRIORS: dict[str, dict[str, Any]] = {
    "vbll": dict(prior_scale=1.0, wishart_scale=0.01, dof=1.0),
    "t-vbll": dict(prior_scale=100.0, wishart_scale=100.0, dof=2.0),
    "het-vbll": dict(prior_scale=1.0, noise_prior_scale=0.1),
}
CONTROLS = {"vbll": vbll.Regression, "t-vbll": vbll.tRegression}


def scaled(data: Data) -> Data:
    """Points between −1 and 1, and standardised values, as `VBLLSurrogate` takes them."""
    points, values = data
    return (2 * points - 1).float(), ((values - values.mean()) / values.std(correction=0)).float()


def posterior_bound(model: Any) -> Bound:
    """BoTorch's UCB, which leaves the noise out."""

    def bound(points: Tensor) -> Tensor:
        posterior = model.posterior(points[:, None])
        return (posterior.mean + (BETA * posterior.variance).sqrt()).flatten()

    return bound


def gaussian_processes(data: Sequence[Data], boxed: bool) -> list[Bound]:
    """The paper's GP, whose lengthscales are boxed, or BoTorch's default, whose prior grows with the dimension."""
    bounds = []
    for points, values in data:
        kernel = MaternKernel(2.5, ard_num_dims=points.shape[1], lengthscale_constraint=Interval(0.005, 4))
        model = SingleTaskGP(points, values, covar_module=ScaleKernel(kernel) if boxed else None)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        bounds.append(posterior_bound(model))
    return bounds


class Network(nn.Module):
    """Hidden layers and one of this package's last layers. Calling it on all the data gives its loss."""

    def __init__(self, hidden: nn.Module, last: Any) -> None:
        super().__init__()
        self.hidden, self.last = hidden, last

    def forward(self, inputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        outputs = self.last(self.hidden(inputs))
        kl = sum(self.last.kl_terms(outputs, mask).values())
        return (kl - (expected_log_likelihood(outputs, targets) * mask).sum()) / mask.sum()

    def moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        result = predict_regression(self.last(self.hidden(inputs)))
        return result.mean, result.aleatoric_variance + result.epistemic_variance

    def bound(self, points: Tensor) -> Tensor:
        """UCB on the predictive's standard deviation, noise included."""
        mean, variance = self.moments((2 * points - 1).float())
        return (mean + (BETA * variance).sqrt())[:, 0]


class ControlNetwork(Network):
    """The same with a layer of the authors' `vbll` package."""

    def forward(self, inputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        self.last.regularization_weight = 1 / mask.sum()
        features = self.hidden(inputs) * mask[:, None]
        # The package has no mask. Its loss is a mean over rows, so that of the padding's zeros is taken out again.
        everything = self.last(features).train_loss_fn(targets)
        padding = self.last(torch.zeros_like(features[:1])).train_loss_fn(torch.zeros_like(targets[:1]))
        return padding + (everything - padding) / mask.mean()

    def moments(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        predictive = self.last(self.hidden(inputs)).predictive
        return predictive.mean, predictive.variance


def paper_network(dimensions: int, variant: str, control: bool) -> Network:
    """Three ELU layers, a dense covariance, and for Het-VBLL the gradient correction."""
    hidden, priors = perceptron([dimensions, WIDTH, WIDTH, WIDTH], nn.ELU), PRIORS[variant]
    if control:
        return ControlNetwork(hidden, CONTROLS[variant](WIDTH, 1, 1.0, **priors))
    faithful = variant == "het-vbll"
    return Network(hidden, VBLLRegressor(WIDTH, 1, variant, covariance="dense", faithful=faithful, **priors))


def paper_networks(
    data: Sequence[Data], variant: str, control: bool, trainer: FullBatchTrainer, epochs: int
) -> list[Network]:
    """Appendix E.4: a new network at every step."""
    networks = [paper_network(points.shape[1], variant, control) for points, _ in data]
    trainer.fit(networks, [scaled(each) for each in data], epochs, learning_rate=1e-3, weight_decay=1e-4)
    return networks


class Surrogates:
    """`VBLLSurrogate`s that train side by side, as their `fit` would train each alone.

    Args:
        keep: whether a model continues from its last weights. Otherwise there is a new one at every step.
        shrink: divides the starting weights.
        **settings: the class's arguments.
    """

    def __init__(self, trainer: FullBatchTrainer, keep: bool = False, shrink: float = 1, **settings: Any) -> None:
        self.trainer, self.keep, self.shrink, self.settings = trainer, keep, shrink, settings
        self.models: list[VBLLSurrogate] = []

    def _new_model(self, dimensions: int) -> VBLLSurrogate:
        model = VBLLSurrogate(torch.tensor([[0.0], [1.0]]).repeat(1, dimensions), **self.settings)
        for name, values in model.hidden.named_parameters():
            if name.endswith("weight") or name == "0.bias":
                values.data /= self.shrink
        return model

    def __call__(self, data: Sequence[Data]) -> list[Bound]:
        if not (self.keep and self.models):
            self.models = [self._new_model(points.shape[1]) for points, _ in data]
        defaults = inspect.signature(VBLLSurrogate.fit).parameters
        networks = [Network(model.hidden, model.last) for model in self.models]
        steps, rate = defaults["steps"].default, defaults["learning_rate"].default
        self.trainer.fit(networks, [scaled(each) for each in data], steps, rate, weight_decay=0.0)
        for model, each in zip(self.models, data, strict=True):
            # It still has to set the scales and the dense covariance. As if unfitted, it keeps these weights.
            model.spread.zero_()
            model.fit(*each, steps=0)
        return [posterior_bound(model) for model in self.models]
