import pytest
import torch
from helpers import VARIANTS, labelled_samples, tiny_model
from mmseg.models.losses import DiceLoss
from mmseg.registry import MODELS
from torch.nn.functional import cross_entropy, interpolate

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, PointNoise
from mmseg_vbll.models import JensenBoundLoss

KM = dict(type="KnowlesMinkaBoundLoss")


def batch(classes=11):
    labels = torch.randint(classes, (2, 40, 48))
    labels[:, 30:] = 255
    return torch.randn(2, 3, 40, 48), labels


def losses(model, images, labels):
    return model(images, labelled_samples(labels), mode="loss")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("settings", [{}, dict(align_corners=True), dict(norm_cfg=None)])
def test_the_mean_loads_into_a_stock_model_and_gives_its_logits(variant, settings):
    ours, stock = tiny_model(variant, settings), tiny_model(None, settings)
    report = stock.load_state_dict(ours.state_dict(), strict=False)
    assert not report.missing_keys
    images = torch.randn(2, 3, 45, 70)
    torch.testing.assert_close(ours(images), stock(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("variant", "loss"),
    [
        ("vbll", dict(type="JensenBoundLoss")),
        ("t-vbll", dict(KM, alpha=[0.1, 0.2])),
        ("t-vbll", dict(type="SemiMonteCarloBoundLoss")),
        ("het-vbll", dict(KM, learn_alpha=False)),
        ("het-vbll", dict(type="SemiMonteCarloBoundLoss", samples=2)),
        ("het-vbll", dict(type="MarginalBoundLoss", samples=2)),
    ],
)
@pytest.mark.parametrize("covariance", ["diagonal", "lowrank", "dense"])
def test_two_classes_log_each_term_and_train_every_parameter(variant, loss, covariance):
    model = tiny_model(variant, dict(num_classes=2, loss_decode=loss, covariance=covariance)).train()
    terms = losses(model, *batch(2))
    assert set(terms) == {
        f"decode.{name}" for name in ("loss_bound", "loss_kl_weights", "loss_kl_noise", "acc_seg")
    }
    model.parse_losses(terms)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("class_weight", [None, [0.5, 2.0, 1.0]])
def test_without_variance_the_loss_is_torch_cross_entropy(class_weight):
    mean, labels = torch.randn(2, 3, 40, 48), batch(3)[1]
    logits = LogitDistribution(mean, 0 * mean, PointNoise(torch.zeros(1, 3, 1, 1)))
    weights = class_weight and torch.tensor(class_weight)
    expected = cross_entropy(mean, labels, weights, ignore_index=255)
    torch.testing.assert_close(JensenBoundLoss(class_weight=class_weight)(logits, labels), expected)


def test_ignored_pixels_change_no_term():
    head = tiny_model(
        head=dict(ignore_index=7, loss_decode=dict(KM, class_weight=[1.0, 2.0] * 5 + [3.0]))
    ).decode_head
    features, labels = torch.rand(1, 16, 8, 8), torch.randint(7, (1, 8, 8))
    padded_features = torch.cat([features, 5 * torch.rand(1, 16, 8, 4)], dim=3)
    padded_labels = torch.cat([labels, torch.full((1, 8, 4), 7)], dim=2)
    torch.testing.assert_close(
        head.loss_by_features(padded_features, labelled_samples(padded_labels)),
        head.loss_by_features(features, labelled_samples(labels)),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_batch_with_no_labels_has_a_finite_loss_and_gradients(variant):
    model, (images, labels) = tiny_model(variant).train(), batch()
    terms = losses(model, images, torch.full_like(labels, 255))
    model.parse_losses(terms)[0].backward()
    assert terms["decode.loss_bound"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("threshold", [None, 1e-9])
def test_a_pixel_sampler_keeps_the_hard_pixels(threshold):
    sampler = dict(type="OHEMPixelSampler", thresh=threshold, min_kept=100)
    model, (images, labels) = tiny_model(head=dict(sampler=sampler)), batch()
    sampled = losses(model, images, labels)["decode.loss_bound"]
    mean = interpolate(model(images), (40, 48), mode="bilinear")
    hardness = cross_entropy(mean, labels, ignore_index=255, reduction="none")
    model.decode_head.sampler = None
    hardest = labels.masked_fill(hardness < hardness.flatten().topk(200).values[-1], 255)
    torch.testing.assert_close(sampled, losses(model, images, hardest)["decode.loss_bound"], rtol=1e-3, atol=0)


def test_stock_losses_see_the_mean_logits():
    model, (images, labels) = (
        tiny_model(head=dict(loss_decode=[KM, dict(type="DiceLoss", loss_weight=3)])),
        batch(),
    )
    expected = DiceLoss(loss_weight=3)(interpolate(model(images), (40, 48), mode="bilinear"), labels)
    torch.testing.assert_close(losses(model, images, labels)["decode.loss_dice"], expected)


def test_dataset_size_scales_the_kl_terms_and_loss_weight_scales_all():
    model, (images, labels) = tiny_model(), batch()
    before = losses(model, images, labels)
    model.decode_head.dataset_size *= 4
    model.decode_head.loss_decode.loss_weight = 2
    after = losses(model, images, labels)
    for name, factor in dict(loss_bound=2, loss_kl_weights=0.5, loss_kl_noise=0.5).items():
        torch.testing.assert_close(after[f"decode.{name}"], factor * before[f"decode.{name}"])


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (dict(num_classes=2, out_channels=1), "set num_classes=2 and out_channels=2"),
        (dict(loss_decode=dict(type="CrossEntropyLoss")), "Set loss_decode=.*KnowlesMinka"),
        (dict(loss_decode=dict(type="JensenBoundLoss")), "holds for het-vbll"),
        (dict(loss_decode=[KM, KM]), "exactly one bound"),
        (dict(loss_decode=dict(KM, alpha=[0.1, 0.1])), "2 values for 11 classes"),
        (dict(loss_decode=dict(KM, class_weight=[1.0])), "1 values for 11 classes"),
        (dict(loss_decode=dict(KM, loss_name="bound")), "Put 'loss' in"),
        (dict(loss_decode=dict(KM, use_sigmoid=True)), "use_sigmoid=False"),
        (dict(effective_pixels=0), "above 0"),
    ],
)
def test_bad_settings_are_refused_when_the_head_is_built(head, message):
    with pytest.raises(ConfigError, match=message):
        tiny_model(head=head)


def test_training_without_a_runner_asks_for_the_dataset_size():
    with pytest.raises(ConfigError, match="Set dataset_size"):
        losses(tiny_model(head=dict(dataset_size=None)), *batch())


def test_a_bound_on_a_stock_head_is_refused():
    with pytest.raises(ConfigError, match="not Bayesian"):
        MODELS.build(KM)(torch.randn(2, 11, 40, 48), batch()[1])
