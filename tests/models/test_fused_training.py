"""Each fused form of the training step and of the last layer against the plain one: values and gradients."""

import copy

import pytest
import torch
from helpers import VARIANTS, labelled_samples, perturb, tiny_model
from tensor_sizes import largest_tensor
from torch.nn.functional import interpolate

from mmseg_vbll.functional import LogitDistribution, PointNoise, jensen_bound, upsampled_softmax
from mmseg_vbll.functional.upsampled_softmax import BilinearResize
from mmseg_vbll.layers import VBLLClassifier, covariance, posterior
from mmseg_vbll.models.heads import bayesian
from mmseg_vbll.models.segmentors import base

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(covariance, "_CHUNK_FEATURES", 16 * 50)
    monkeypatch.setattr(posterior, "_MIN_FUSED_FEATURES", 1)
    monkeypatch.setattr(upsampled_softmax, "_CPU_BAND", 2000)
    monkeypatch.setattr(upsampled_softmax, "_DEVICE_BAND", 2000)
    # TF32 would round the plain convolutions to 1e-3.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def plain_resize(size, align_corners):
    return lambda values: interpolate(values, size, mode="bilinear", align_corners=align_corners)


def jensen_of(mean, variance, labels, resize):
    noise = PointNoise(mean.new_full((1, mean.shape[1], 1, 1), 0.1))
    return jensen_bound(LogitDistribution(mean, variance, noise), labels, resize)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_the_bound_of_resized_logits_at_any_two_sizes(seed, device, monkeypatch):
    """Larger, smaller or one pixel wide, with logits whose exponentials would overflow."""
    torch.manual_seed(seed)
    monkeypatch.setattr(upsampled_softmax, "_CPU_BAND", 4 ** (seed // 2 + 1))
    coarse, size = torch.randint(1, 12, (2,)).tolist(), tuple(torch.randint(1, 30, (2,)).tolist())
    mean = (1000 ** (seed % 3 / 2) * torch.randn(2, 5, *coarse, device=device)).double().requires_grad_()
    variance, labels = torch.rand_like(mean).requires_grad_(), torch.randint(5, (2, *size), device=device)
    weights, results = torch.rand(2, *size, device=device).double(), []
    for resize in (BilinearResize, plain_resize):
        bound = jensen_of(mean, variance, labels, resize(size, bool(seed % 2)))
        results.append([bound, *torch.autograd.grad(bound, [mean, variance], weights)])
    torch.testing.assert_close(*results)


def test_the_bound_makes_no_tensor_of_classes_times_pixels():
    mean, labels = torch.randn(1, 20, 16, 16, requires_grad=True), torch.randint(20, (1, 64, 64))
    largest = largest_tensor(
        lambda: jensen_of(mean, mean.square(), labels, BilinearResize((64, 64), False)).sum().backward()
    )
    assert largest <= 20 * 64 * 64 / 4


def test_second_derivatives_match_finite_differences():
    layer, labels = perturb(VBLLClassifier(3, 2)).double(), torch.randint(2, (1, 3, 5))

    def bound(features):
        logits = layer(features)
        return jensen_of(logits.mean, logits.variance(logits.noise.mean()), labels, BilinearResize((3, 5), False))

    assert torch.autograd.gradgradcheck(bound, torch.randn(1, 3, 2, 2).double().requires_grad_())


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_standalone_layer_works_under_torch_func(variant):
    layer, features = perturb(VBLLClassifier(4, 3, variant)), torch.randn(2, 4, 3, 2)

    def moments(features):
        logits = layer(features)
        return torch.stack([*logits.moments(), logits.variance(logits.noise.mean())])

    values, slope = torch.func.jvp(moments, (features,), (features.cos(),))
    torch.testing.assert_close(slope, torch.tensordot(torch.func.jacrev(moments)(features), features.cos(), 4))
    torch.testing.assert_close(torch.vmap(moments, out_dims=1)(features[:, None])[:, :, 0], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_projections_of_half_precision_features_are_exact(variant, dtype):
    """300 has a square that float16 cannot hold. The features are not channels-last, as a ResNet's are not."""
    layer, features = perturb(VBLLClassifier(16, 3, variant)), (300 * torch.rand(2, 16, 9, 11)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert layer.posterior.can_fuse(features)
        fused = layer.posterior.fused(features, layer.mean).moments()
    assert not layer.posterior.can_fuse(features)
    torch.testing.assert_close(fused, layer(features.float()).moments(), atol=1e-3, rtol=1e-4)


def step(model, images, labels):
    """The loss terms, the gradients and the running statistics of one seeded step."""
    torch.manual_seed(1)
    terms = model(images, labelled_samples(labels), mode="loss")
    model.parse_losses(terms)[0].backward()
    return terms, {name: value.grad for name, value in model.named_parameters()}, dict(model.named_buffers())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "head"),
    [
        ("vbll", dict(align_corners=True)),
        ("t-vbll", dict(loss_decode=dict(type="SemiMonteCarloBoundLoss"), dropout_ratio=0)),
        ("het-vbll", dict(dropout_ratio=0.4)),
        ("het-vbll", dict(loss_decode=dict(type="KnowlesMinkaBoundLoss", class_weight=list(range(11))))),
    ],
)
def test_a_whole_step_equals_the_plain_form(variant, head, device, monkeypatch):
    model = tiny_model(variant, head).train().to(device)
    perturb(model.decode_head, 0.05)
    plain, images = copy.deepcopy(model), torch.randn(3, 3, 45, 70, device=device)
    labels = torch.randint(12, (3, 45, 70), device=device)
    labels[labels == 11] = 255
    # With so many threads, the attention of a CPU shares out its queries.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    fused = step(model, images, labels)

    monkeypatch.setattr(base, "is_stock_mit", lambda backbone: False)
    monkeypatch.setattr(bayesian, "BilinearResize", plain_resize)
    torch.testing.assert_close(fused, step(plain, images, labels), atol=1e-4, rtol=1e-3)
