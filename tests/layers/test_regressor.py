import math
import re

import pytest
import torch
from helpers import REPO, VARIANTS, perturb
from scipy import stats
from torch import nn
from torch.nn.functional import pad
from vbll.layers.regression import HetRegression, Regression, tRegression

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import expected_log_likelihood, predict_regression
from mmseg_vbll.layers import VBLLRegressor

FORMS = ("diagonal", "lowrank", "dense")
C, SIZE = 3, 20


def loss_of(layer, features, targets):
    outputs = layer(features)
    return sum(layer.kl_terms(outputs).values()) / SIZE - expected_log_likelihood(outputs, targets).mean()


def fitted(variant, **priors):
    """A dense layer at its optimum on correlated features; the features with their constant; two outputs."""
    layer = VBLLRegressor(C, 2, variant, covariance="dense", **priors).double()
    features = (torch.randn(SIZE, C) + torch.randn(SIZE, 1)).double()
    targets = features @ torch.randn(C, 2).double() + 1 + torch.tensor([0.3, 1.0]) * torch.randn(SIZE, 2)
    optimizer = torch.optim.LBFGS(
        layer.parameters(), max_iter=300, history_size=30, tolerance_change=1e-12, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = loss_of(layer, features, targets)
        loss.backward()
        return loss

    optimizer.step(closure)
    return layer.requires_grad_(False), pad(features, (0, 1), value=1), targets


def test_vbll_finds_exact_bayesian_linear_regression():
    layer, design, targets = fitted("vbll", prior_scale=6.0)
    new = pad(torch.randn(5, C).double(), (0, 1), value=1)
    prediction = predict_regression(layer(new[:, :-1]))
    for output, noise in enumerate(prediction.aleatoric_variance[0]):
        covariance = (design.T @ design / noise + torch.tensor([1 / 2] * C + [1 / 100]).diag()).inverse()
        mean = covariance @ design.T @ targets[:, output] / noise
        torch.testing.assert_close(prediction.mean[:, output], new @ mean, rtol=0, atol=1e-3)
        exact = (new @ covariance @ new.T).diag()
        torch.testing.assert_close(prediction.epistemic_variance[:, output], exact, rtol=2e-3, atol=0)


def test_t_vbll_finds_the_conjugate_predictive_and_its_bound_is_the_evidence():
    layer, design, targets = fitted("t-vbll", prior_scale=3.0, wishart_scale=2.0, dof=3.0)
    new, values = pad(torch.randn(5, C).double(), (0, 1), value=1), torch.randn(5, 2).double()
    prior = torch.tensor([2.0] * C + [100.0]).double().diag()

    def evidence(rows, observed):
        scale = (torch.eye(len(rows)) + rows @ prior @ rows.T) * 0.5 / 3
        return stats.multivariate_t(shape=scale, df=6).logpdf(observed.T).sum()

    before = evidence(design, targets)
    assert -SIZE * loss_of(layer, design[:, :-1], targets) == pytest.approx(before, abs=1e-4)
    exact = [evidence(torch.cat([design, new[[i]]]), torch.cat([targets, values[[i]]])) - before for i in range(5)]
    found = predict_regression(layer(new[:, :-1])).distribution.log_prob(values).sum(1)
    assert found.tolist() == pytest.approx(exact, rel=2e-3)


@torch.no_grad()
def copy_gaussian(covariance, mean, theirs, letter):
    """Silence our bias, which their layers lack, and give them our weights' distribution."""
    covariance.log_std[:, -1] = -20
    getattr(theirs, f"{letter}_mean").copy_(mean)
    getattr(theirs, f"{letter}_logdiag").copy_(covariance.log_std[:, :-1])


@pytest.mark.parametrize(
    ("variant", "their_class", "outputs", "priors"),
    [
        # Their VBLL and Het losses are right for one output only.
        ("vbll", Regression, 1, dict(wishart_scale=0.7, dof=3.0)),
        ("t-vbll", tRegression, 3, dict(wishart_scale=4.0, dof=2.5)),
        ("het-vbll", HetRegression, 1, dict(noise_prior_scale=0.3)),
    ],
)
@torch.no_grad()
def test_losses_match_the_authors_package(variant, their_class, outputs, priors):
    ours = perturb(VBLLRegressor(C, outputs, variant, prior_scale=1.5, **priors))
    theirs = their_class(C, outputs, 1 / SIZE, parameterization="diagonal", prior_scale=1.5, **priors)
    features, targets, noise = torch.randn(16, C), torch.randn(16, outputs), ours.posterior.noise
    ours.mean.bias.zero_()
    copy_gaussian(ours.posterior.weights.covariance, ours.mean.weight, theirs, "W")
    # The KL of our silenced bias, and the constants that they drop from the KL and from two of the likelihoods.
    offset = outputs * (math.log(100) + 40 - 1 - C) / 2 / SIZE * (2 if variant == "het-vbll" else 1)
    offset += 0 if variant == "vbll" else outputs * math.log(2 * math.pi) / 2
    if variant == "vbll":
        theirs.noise_logdiag.copy_(noise.log_variance / 2)
    elif variant == "t-vbll":
        theirs.noise_log_dof.data, theirs.noise_log_rate.data = (part.log() for part in noise.shape_and_scale())
    else:
        noise.mean[:, -1] = 0
        copy_gaussian(noise.weights.covariance, noise.mean[:, :-1], theirs, "M")
    torch.testing.assert_close(loss_of(ours, features, targets) - offset, theirs(features).train_loss_fn(targets))
    if variant != "het-vbll":
        density = predict_regression(ours(features)).distribution.log_prob(targets)
        torch.testing.assert_close(density, theirs(features).predictive.log_prob(targets))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_maps_give_what_their_pixels_give_as_rows(variant, form):
    layer = perturb(VBLLRegressor(C, 2, variant, covariance=form, rank=2))
    features, targets = torch.randn(2, C, 4, 5), torch.randn(2, 2, 4, 5)

    def rows(values):
        return values.movedim(1, -1).flatten(0, 2)

    loss = loss_of(layer, features, targets)
    torch.testing.assert_close(loss, loss_of(layer, rows(features), rows(targets)))
    torch.testing.assert_close(
        rows(predict_regression(layer(features)).distribution.log_prob(targets)),
        predict_regression(layer(rows(features))).distribution.log_prob(rows(targets)),
    )
    loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())


@pytest.mark.parametrize("form", FORMS)
def test_faithful_training_is_ridge_regression_for_the_mean_and_unchanged_for_the_variances(form):
    usual, faithful = (VBLLRegressor(C, 2, covariance=form, rank=2, faithful=on) for on in (False, True))
    faithful.load_state_dict(perturb(usual).state_dict())
    features, targets = torch.randn(SIZE, C, requires_grad=True), torch.randn(SIZE, 2)
    mean = faithful.mean
    penalty = C * mean.weight.square().sum() + mean.bias.square().sum() / 100
    ridge = (nn.functional.mse_loss(mean(features), targets, reduction="sum") + penalty) / (2 * SIZE)

    def gradients(loss, *parameters):
        return torch.autograd.grad(loss, parameters, retain_graph=True)

    loss, usual_loss = loss_of(faithful, features, targets), loss_of(usual, features, targets)
    assert loss == usual_loss
    torch.testing.assert_close(*(gradients(value, features, *mean.parameters()) for value in (loss, ridge)))
    torch.testing.assert_close(
        gradients(loss, *faithful.posterior.parameters()), gradients(usual_loss, *usual.posterior.parameters())
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(variant="t-vbll", faithful=True), "faithful"),
        (dict(variant="t-vbll", dof=1.0), "above 1"),
        (dict(wishart_scale=1.0), "has no `wishart_scale`"),
        (dict(variant="gp"), "unknown"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        VBLLRegressor(C, 1, **settings)


def test_the_example_in_the_docs_learns_where_the_noise_is():
    page = (REPO / "docs/python.md").read_text(encoding="utf-8")
    (example,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "VBLLRegressor" in block)
    names = {}
    exec(example, names)
    quiet, noisy = names["result"].aleatoric_variance.sqrt()[:, 0].tolist()
    assert (quiet, noisy) == pytest.approx((0.1, 0.5), rel=0.35)
