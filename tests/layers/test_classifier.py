import pytest
import torch
from helpers import VARIANTS, perturb
from tensor_sizes import largest_tensor, saved_for_backward
from torch.distributions import InverseGamma, MultivariateNormal, kl_divergence

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import predict
from mmseg_vbll.layers import JensenBound, KnowlesMinkaBound, SemiMonteCarloBound, VBLLClassifier

FORMS = ("diagonal", "lowrank", "dense")
every_layer = pytest.mark.parametrize(("variant", "form"), [(v, f) for v in VARIANTS for f in FORMS])


def objective(layer, features, labels, bound=None):
    logits = layer(features)
    bound = bound or (KnowlesMinkaBound() if logits.noise.is_random else JensenBound()).to(features.device)
    return -bound(logits, labels).mean() + sum(layer.kl_terms(logits).values()) / 1000


def implied_covariance(covariance, channels):
    """S, recovered from nothing but the layer's φᵀSφ: it is half the Hessian of the homogeneous form."""

    def form(phi):
        features = (phi[:-1] / phi[-1])[None]
        return covariance(features, features.square())[0] * phi[-1] ** 2

    basis, origin = torch.eye(channels + 1).double(), torch.ones(channels + 1).double()
    rows = [
        torch.stack([form(origin + a + b) - form(origin + a) - form(origin + b) + form(origin) for b in basis])
        for a in basis
    ]
    return torch.stack(rows).permute(2, 0, 1) / 2


def gaussian(mean, covariance, scale=1.0):
    return MultivariateNormal(mean, scale * covariance)


@every_layer
def test_kl_terms_match_torch_distributions(variant, form):
    layer = perturb(VBLLClassifier(4, 3, variant, covariance=form, rank=2)).double()
    logits, weights = layer(torch.randn(1, 4).double()), layer.posterior.weights
    terms = layer.kl_terms(logits)
    mean = torch.cat([layer.mean.weight, layer.mean.bias[:, None]], dim=1)
    covariance, prior = implied_covariance(weights.covariance, 4), weights.prior_variance.diag()

    # The KL is linear in 1/Σ, so its expectation is its value at Σ = 1/E[1/Σ].
    sigma = 1.0 if variant == "vbll" else 1 / logits.noise.mean_inverse().view(3, 1, 1)
    expected = kl_divergence(gaussian(mean, covariance, sigma), gaussian(0 * mean, prior, sigma))
    torch.testing.assert_close(terms["weights"], expected.sum())

    noise = layer.posterior.noise
    if variant == "het-vbll":
        posterior = gaussian(noise.mean, implied_covariance(noise.weights.covariance, 4))
        expected = kl_divergence(posterior, gaussian(0 * mean, noise.weights.prior_variance.diag()))
        torch.testing.assert_close(terms["noise"], expected.sum())
    elif variant == "t-vbll":
        posterior = InverseGamma(logits.noise.shape, logits.noise.scale)
        draws = posterior.sample((400_000,))
        expected = (posterior.log_prob(draws) - InverseGamma(2.0, 0.1).log_prob(draws)).mean(0).sum()
        torch.testing.assert_close(terms["noise"], expected, atol=0.01, rtol=0)


@every_layer
def test_maps_give_what_their_rows_give(variant, form):
    layer = perturb(VBLLClassifier(6, 3, variant, covariance=form))
    maps = torch.randn(2, 6, 3, 4)
    of_maps, of_rows = predict(layer(maps)), predict(layer(maps.movedim(1, -1).reshape(-1, 6)))
    torch.testing.assert_close(
        of_maps.log_probs.movedim(1, -1).reshape(-1, 3), of_rows.log_probs, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(of_maps.epistemic.flatten(), of_rows.epistemic, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_match_finite_differences(form):
    layer = perturb(VBLLClassifier(3, 2, covariance=form, rank=2)).double()
    features, labels = torch.randn(1, 3, 2, 2).double().requires_grad_(), torch.randint(2, (1, 2, 2))
    # gradcheck nudges its inputs in place, so the layer sees the change.
    assert torch.autograd.gradcheck(lambda *_: objective(layer, features, labels), (features, *layer.parameters()))


@pytest.mark.parametrize("form", FORMS)
def test_no_tensor_has_pixels_times_classes_times_channels(form):
    pixels, classes, channels = 64 * 64, 24, 48
    layer = VBLLClassifier(channels, classes, covariance=form)
    features, labels = (
        torch.randn(1, channels, 64, 64, requires_grad=True),
        torch.randint(classes, (1, 64, 64)),
    )
    cube = pixels * classes * channels
    assert largest_tensor(lambda: objective(layer, features, labels).backward()) < cube / 10
    assert saved_for_backward(lambda: objective(layer, features, labels)) < 0.6 * cube


@every_layer
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_features_100_times_too_large_stay_finite(variant, form, dtype, device):
    layer = perturb(VBLLClassifier(64, 5, variant, covariance=form), 0.1).to(device)
    features = (100 * torch.randn(2, 64, 4, 4, device=device).relu()).to(dtype or torch.float32)
    labels = torch.randint(5, (2, 4, 4), device=device)
    for bound in [None] if variant == "vbll" else [None, SemiMonteCarloBound()]:
        with torch.autocast(device, dtype or torch.bfloat16, enabled=dtype is not None):
            logits, loss = layer(features), objective(layer, features, labels, bound)
            result = predict(logits)
        assert {moment.dtype for moment in (*logits.moments(), loss, result.total)} == {torch.float32}
        gradients = torch.autograd.grad(loss, list(layer.parameters()))
        assert all(values.isfinite().all() for values in (loss, *gradients, result.log_probs, result.epistemic))


def test_autocast_leaves_the_variances_exact():
    layer, features = perturb(VBLLClassifier(32, 4)), torch.randn(9, 32)
    with torch.autocast("cpu", torch.bfloat16):
        reduced = layer(features)
    assert all(map(torch.equal, reduced.moments()[1:], layer(features).moments()[1:]))


def test_masking_rows_equals_deleting_them():
    layer, features = perturb(VBLLClassifier(5, 3)), torch.randn(8, 5)
    keep = torch.arange(8) % 3 == 0
    torch.testing.assert_close(layer.kl_terms(layer(features), keep), layer.kl_terms(layer(features[keep])))


@pytest.mark.parametrize("variant", VARIANTS)
def test_more_data_leaves_less_epistemic_entropy(variant):
    features = torch.randn(512, 4)
    labels = torch.distributions.Categorical(logits=3 * features[:, :3]).sample()
    epistemic = []
    for size in (300, 30_000):
        layer = VBLLClassifier(4, 3, variant)
        bound = JensenBound() if variant == "vbll" else KnowlesMinkaBound()
        optimizer = torch.optim.Adam([*layer.parameters(), *bound.parameters()], lr=0.05)
        for _ in range(300):
            logits = layer(features)
            optimizer.zero_grad()
            (-bound(logits, labels).mean() + sum(layer.kl_terms(logits).values()) / size).backward()
            optimizer.step()
        result = predict(layer(features))
        assert (result.labels == features[:, :3].argmax(1)).float().mean() > 0.9
        epistemic.append(result.epistemic.mean())
    assert epistemic[0] > 3 * epistemic[1]


@pytest.mark.parametrize("alpha", [0.3, [0.1, 0.2, 0.3]])
def test_alpha_is_learned_or_fixed(alpha):
    learned, fixed = KnowlesMinkaBound(alpha), KnowlesMinkaBound(alpha, learn_alpha=False)
    logits, labels = VBLLClassifier(4, 3)(torch.randn(5, 4)), torch.randint(3, (5,))
    torch.testing.assert_close(learned(logits, labels), fixed(logits, labels))
    learned(logits, labels).sum().backward()
    assert (learned.alpha.grad != 0).all()
    assert not fixed.state_dict()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(variant="gp"), "Choose from vbll"),
        (dict(covariance="full"), "Choose 'diagonal'"),
        (dict(covariance="lowrank", rank=9), "Choose 1 to 4"),
        (dict(wishart_scale=1), "has no `wishart_scale`"),
        (dict(prior_scale=0), "above 0"),
        (dict(variant="t-vbll", dof=1), "above 1"),
    ],
)
def test_bad_settings_are_refused_with_the_fix(settings, message):
    with pytest.raises(ConfigError, match=message):
        VBLLClassifier(4, 3, **settings)
