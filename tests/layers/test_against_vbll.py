"""The authors' package as an oracle. Its layers have no bias, and its Gaussian KL drops −C/2 a class."""

import math

import pytest
import torch
from helpers import perturb
from vbll.layers.classification import DiscClassification, HetClassification, tDiscClassification

from mmseg_vbll.layers import JensenBound, KnowlesMinkaBound, VBLLClassifier

C, K, SIZE, BIAS_LOG_STD = 6, 4, 50, -20.0
# The KL of a bias with mean 0 and no variance, under its prior variance of 100; and the dropped constant.
KL_OFFSET = K * (math.log(100) - 2 * BIAS_LOG_STD - 1 - C) / 2


@torch.no_grad()
def copy_gaussian(form, covariance, mean, theirs, letter):
    """Silence our bias, and give their layer our weights' distribution."""
    covariance.log_std[:, -1] = BIAS_LOG_STD
    std = covariance.log_std[:, :-1].exp()
    getattr(theirs, f"{letter}_mean").copy_(mean)
    getattr(theirs, f"{letter}_logdiag").copy_((std**2 if form == "lowrank" else std).log())
    if form == "lowrank":
        covariance.factor[..., -1] = 0
        getattr(theirs, f"{letter}_offdiag").copy_(covariance.factor[..., :-1].mT * std[..., None])
    if form == "dense":
        getattr(theirs, f"{letter}_offdiag").copy_(
            covariance.upper[:, :-1, :-1].mT * std[..., None] / (C + 1) ** 0.5
        )


def matched_pair(variant, their_class, form, **priors):
    ours = perturb(VBLLClassifier(C, K, variant, covariance=form, rank=3, **priors))
    theirs = their_class(C, K, 1 / SIZE, parameterization=form, **priors)
    ours.mean.bias.data.zero_()
    copy_gaussian(form, ours.posterior.weights.covariance, ours.mean.weight, theirs, "W")
    return ours, theirs, torch.randn(16, C), torch.randint(K, (16,))


@pytest.mark.parametrize("form", ["diagonal", "lowrank", "dense"])
def test_vbll_loss(form):
    ours, theirs, features, labels = matched_pair(
        "vbll", DiscClassification, form, prior_scale=1.5, wishart_scale=0.7, dof=3.0
    )
    theirs.noise_logdiag.data = ours.posterior.noise.log_variance.data / 2
    logits = ours(features)
    bound = JensenBound()(logits, labels)
    torch.testing.assert_close(bound, theirs.jensen_bound(features, labels))
    loss = -bound.mean() + (sum(ours.kl_terms(logits).values()) - KL_OFFSET) / SIZE
    torch.testing.assert_close(loss, theirs(features).train_loss_fn(labels), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("form", ["diagonal", "dense"])
def test_het_loss(form):
    ours, theirs, features, labels = matched_pair(
        "het-vbll", HetClassification, form, prior_scale=1.5, noise_prior_scale=0.3
    )
    noise = ours.posterior.noise
    noise.mean.data[:, -1] = 0
    copy_gaussian(form, noise.weights.covariance, noise.mean[:, :-1], theirs, "M")
    logits = ours(features)
    bound = KnowlesMinkaBound()(logits, labels)
    torch.testing.assert_close(bound, theirs.reduced_kn(features, labels))
    loss = -bound.mean() + (sum(ours.kl_terms(logits).values()) - 2 * KL_OFFSET) / SIZE
    torch.testing.assert_close(loss, theirs(features).train_loss_fn(labels), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("form", ["diagonal", "dense"])
def test_t_loss_differs_only_by_their_mean_of_sigma(form):
    ours, theirs, features, labels = matched_pair(
        "t-vbll", tDiscClassification, form, prior_scale=1.5, wishart_scale=4.0, dof=2.5
    )
    shape, scale = ours.posterior.noise.shape_and_scale()
    theirs.noise_log_dof.data, theirs.noise_log_rate.data = shape.data.log(), scale.data.log()
    logits = ours(features)
    excess = ((math.e * scale / shape - scale / (shape - 1)) * (1 + logits.weight_variance)).sum(1) / 8
    bound = KnowlesMinkaBound()(logits, labels) - excess
    torch.testing.assert_close(bound, theirs.reduced_kn(features, labels))
    loss = -bound.mean() + (sum(ours.kl_terms(logits).values()) - KL_OFFSET) / SIZE
    torch.testing.assert_close(loss, theirs(features).train_loss_fn(labels), rtol=1e-5, atol=1e-5)
