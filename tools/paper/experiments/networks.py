"""Small networks with each last layer. Calling one gives its loss, and `predictive` a distribution."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Normal
from torch.nn.functional import cross_entropy, logsigmoid

from mmseg_vbll.functional import expected_log_likelihood, predict, predict_regression
from mmseg_vbll.functional.numerics import normal_quadrature
from mmseg_vbll.layers import JensenBound, KnowlesMinkaBound, VBLLClassifier, VBLLRegressor

NAMES = {"vbll": "VBLL", "t-vbll": "t-VBLL", "het-vbll": "Het-VBLL"}


def perceptron(widths: list[int], activation: Callable[[], nn.Module]) -> nn.Sequential:
    """Hidden layers. The first width is the input's."""
    return nn.Sequential(*(part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), activation())))


class BayesianRegressor(nn.Module):
    def __init__(self, hidden: nn.Module, width: int, dataset_size: int, variant: str, **settings: Any) -> None:
        super().__init__()
        self.hidden, self.dataset_size = hidden, dataset_size
        self.last = VBLLRegressor(width, 1, variant, **settings)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        outputs = self.last(self.hidden(inputs))
        kl = sum(self.last.kl_terms(outputs).values())
        return kl / self.dataset_size - expected_log_likelihood(outputs, targets).mean()

    @torch.no_grad()
    def predictive(self, inputs: Tensor) -> Distribution:
        return predict_regression(self.last(self.hidden(inputs))).distribution


class PlainRegressor(nn.Module):
    """Maximum likelihood, with one variance or with a variance that it predicts from the input."""

    def __init__(self, hidden: nn.Module, width: int, predicts_variance: bool) -> None:
        super().__init__()
        self.hidden, self.predicts_variance = hidden, predicts_variance
        self.mean, self.log_std = nn.Linear(width, 1), nn.Linear(width, 1)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return -self.predictive(inputs).log_prob(targets).mean()

    def predictive(self, inputs: Tensor) -> Distribution:
        features = self.hidden(inputs)
        log_std = self.log_std(features * self.predicts_variance)
        return Normal(self.mean(features), log_std.exp(), validate_args=False)


class BayesianClassifier(nn.Module):
    def __init__(
        self, hidden: nn.Module, width: int, classes: int, dataset_size: int, variant: str, **settings: Any
    ) -> None:
        super().__init__()
        self.hidden, self.dataset_size = hidden, dataset_size
        self.last = VBLLClassifier(width, classes, variant, **settings)
        self.bound = JensenBound() if variant == "vbll" else KnowlesMinkaBound()

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.last(self.hidden(inputs))
        return sum(self.last.kl_terms(logits).values()) / self.dataset_size - self.bound(logits, labels).mean()

    def predictive(self, inputs: Tensor) -> Distribution:
        return Categorical(logits=predict(self.last(self.hidden(inputs))).log_probs)


class PlainClassifier(nn.Module):
    def __init__(self, hidden: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.hidden, self.last = hidden, nn.Linear(width, classes)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.last(self.hidden(inputs)), labels)

    def predictive(self, inputs: Tensor) -> Distribution:
        return Categorical(logits=self.last(self.hidden(inputs)))


class NoisyLogitClassifier(nn.Module):
    """Two classes. It predicts the mean and the variance of their logits' difference, by maximum likelihood."""

    def __init__(self, hidden: nn.Module, width: int) -> None:
        super().__init__()
        self.hidden, self.last = hidden, nn.Linear(width, 2)

    def _log_probs(self, inputs: Tensor) -> Tensor:
        mean, log_std = self.last(self.hidden(inputs)).split(1, dim=1)
        score, weight = normal_quadrature(16, mean)
        logit = mean + log_std.exp() * score
        return (logsigmoid(torch.cat([-logit, logit], dim=2)) + weight.log()).logsumexp(0)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self._log_probs(inputs), labels)

    def predictive(self, inputs: Tensor) -> Distribution:
        return Categorical(logits=self._log_probs(inputs))
