"""Fit a Bayesian last layer to a sample of frozen features, starting from the plain layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.layers import MarginalBound
from mmseg_vbll.layers.noise_models import LogNormalNoiseModel
from mmseg_vbll.models.heads.bayesian import BayesianHead

_STEPS, _BATCH = 400, 4096
#: The initial noise variance Σ.
NOISE_VARIANCE = 0.1


class _Mean(nn.Module):
    """The posterior mean. With `scale_only` it stays a multiple of the plain layer, which has the same labels."""

    def __init__(self, plain: nn.Conv2d, scale_only: bool) -> None:
        super().__init__()
        assert plain.bias is not None
        self.free_weight = nn.Parameter(plain.weight.detach().flatten(1).clone(), requires_grad=not scale_only)
        self.free_bias = nn.Parameter(plain.bias.detach().clone(), requires_grad=not scale_only)
        self.log_scale = nn.Parameter(plain.bias.new_zeros(()))

    @property
    def weight(self) -> Tensor:
        return self.free_weight * self.log_scale.exp()

    @property
    def bias(self) -> Tensor:
        return self.free_bias * self.log_scale.exp()


def mean_logits(head: BayesianHead, features: Tensor) -> Tensor:
    """Return the P×K mean logits of P×C features."""
    return linear(features, head.conv_seg.weight.flatten(1), head.conv_seg.bias)


def logit_distribution(head: BayesianHead, features: Tensor) -> LogitDistribution:
    """Return the distribution of the logits of P×C features."""
    return head.posterior(features, mean_logits(head, features))


def set_mean(head: BayesianHead, plain: nn.Module, scale: float) -> None:
    """Make the posterior mean a multiple of a plain layer."""
    head.conv_seg.load_state_dict({name: scale * values for name, values in plain.state_dict().items()})


def fit_last_layer(
    head: BayesianHead,
    sample: PixelSample,
    dataset_size: float,
    scale_only: bool,
    steps: int | None = None,
    batch_size: int | None = None,
    pace: float = 1,
) -> None:
    """Minimise the head's own objective over `conv_seg` and the posterior, in place.

    `sample` has φ as its features, and weights with a mean of about 1. `dataset_size` is |D|.
    `pace` multiplies the learning rates.
    """
    steps, batch_size = steps or _STEPS, batch_size or _BATCH
    mean, posterior, bound = _Mean(head.conv_seg, scale_only), head.posterior, head.loss_decode.bound
    # A learning rate that moves a logit by about 1, whatever the number and size of the features.
    unit = 1 / float(sample.features[:_BATCH].abs().sum(1).mean().clamp(min=1e-6))
    log_scales = [values for name, values in posterior.named_parameters() if "log_" in name]
    groups: list[dict[str, Any]] = [
        dict(params=[mean.free_weight], lr=0.6 * unit),
        dict(params=[mean.free_bias, mean.log_scale], lr=0.02),
        dict(params=log_scales, lr=0.05),
    ]
    if isinstance(posterior.noise, LogNormalNoiseModel):
        # The marginal bound starts from Σ = 1: noise that never changes a label teaches it nothing.
        posterior.noise.mean.data[:, -1] = 0 if isinstance(bound, MarginalBound) else math.log(NOISE_VARIANCE)
        groups.append(dict(params=[posterior.noise.mean], lr=unit))
    optimizer = torch.optim.Adam(
        [group | dict(lr=pace * group["lr"]) for group in groups], betas=(0.9**pace, 0.99**pace), fused=True
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

    for _ in range(steps):
        batch = sample[torch.randint(len(sample), (min(batch_size, len(sample)),), device=sample.labels.device)]
        logits = posterior(batch.features, linear(batch.features, mean.weight, mean.bias))
        kl = sum(posterior.kl_terms(mean, logits, batch.weights).values(), torch.zeros(()))
        optimizer.zero_grad()
        (kl / dataset_size - (bound(logits, batch.labels) * batch.weights).mean()).backward()
        optimizer.step()
        schedule.step()
    head.conv_seg.load_state_dict(dict(weight=mean.weight[:, :, None, None], bias=mean.bias))
