"""The fast backbone, decoder and windows against stock mmseg."""

import shutil
from contextlib import nullcontext

import pytest
import torch
from helpers import MAPS, VARIANTS, labelled_samples, perturb, tiny_model
from mmengine import ConfigDict
from mmseg.models.backbones import MixVisionTransformer
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from mmseg_vbll.models import blocks
from mmseg_vbll.models.backbones import fast_mit
from mmseg_vbll.models.heads import segformer as segformer_heads
from mmseg_vbll.models.segmentors.coarse_outputs import coarse_outputs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SLIDE = ConfigDict(mode="slide", crop_size=(40, 48), stride=(24, 30))


def pair(head=None):
    """Our model and a stock one with the same weights, and with BatchNorm statistics that matter."""
    ours, stock = tiny_model(head=head), tiny_model(None, head)
    perturb(ours.backbone, 0.1)
    for module in ours.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            perturb(module).running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.5, 2)
    stock.load_state_dict(ours.state_dict(), strict=False)
    return ours, stock


@pytest.mark.parametrize(
    "head",
    [
        {},
        dict(align_corners=True),
        dict(norm_cfg=None),
        dict(norm_cfg=dict(type="GN", num_groups=4)),
        dict(act_cfg=dict(type="GELU")),
        dict(interpolate_mode="bicubic"),
    ],
    ids=str,
)
def test_the_mean_in_prediction_is_the_stock_logits(head, monkeypatch):
    monkeypatch.setattr(segformer_heads, "_BAND_FEATURES", 16 * 18 * 5)
    (ours, stock), image = pair(head), torch.randn(1, 3, 45, 70)
    with torch.no_grad():
        maps, _ = coarse_outputs(ours.decode_head, [], ours.extract_feat(image))
        torch.testing.assert_close(maps[:, :11], stock(image), atol=1e-4, rtol=0)


@pytest.mark.parametrize("with_cp", [False, True])
def test_the_gradients_are_the_stock_models(with_cp):
    models, images = pair(), torch.randn(2, 3, 45, 70)
    for module in models[0].backbone.modules():
        module.with_cp = with_cp
    for model in models:
        model(images).square().mean().backward()
    for name, parameter in models[1].named_parameters():
        torch.testing.assert_close(models[0].get_parameter(name).grad, parameter.grad, atol=1e-3, rtol=1e-3)


def test_a_backbone_that_only_derives_from_mit_runs_its_own_code():
    class Doubling(MixVisionTransformer):
        def forward(self, images):
            return [2 * level for level in super().forward(images)]

    model, image = tiny_model(), torch.randn(1, 3, 32, 32)
    usual = model.extract_feat(image)[0]
    model.backbone.__class__ = Doubling
    torch.testing.assert_close(model.extract_feat(image)[0], 2 * usual, atol=1e-4, rtol=0)


def test_batches_of_windows_give_what_single_ones_do(monkeypatch):
    model, image = tiny_model(test_cfg=SLIDE), torch.randn(1, 3, 64, 100)
    single = model.predict(image)[0]
    monkeypatch.setitem(blocks._BATCH_PIXELS, "cpu", 2 * 40 * 48)
    batched = model.predict(image)[0]
    for name in MAPS:
        torch.testing.assert_close(batched.get(name).data, single.get(name).data, atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_changes_the_maps_a_little(device):
    model, image = tiny_model("vbll").to(device), torch.randn(1, 3, 40, 48, device=device)
    exact = model.predict(image)[0].total_entropy.data
    model.bfloat16 = True
    rounded = model.predict(image)[0].total_entropy.data
    assert rounded.dtype == torch.float32 and 0 < (rounded - exact).abs().mean() < 0.03


@pytest.mark.skipif(shutil.which("g++") is None, reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_compiling_keeps_the_maps(device):
    model, image = tiny_model("het-vbll").to(device), torch.randn(1, 3, 40, 48, device=device)
    plain, graphs = model.predict(image)[0], counters["stats"]["unique_graphs"]
    model.compiled = True
    compiled = model.predict(image)[0]
    assert counters["stats"]["unique_graphs"] > graphs
    for name in MAPS:
        torch.testing.assert_close(compiled.get(name).data, plain.get(name).data, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_training_step_stays_finite_under_autocast(variant, dtype, device):
    model = tiny_model(variant).train().to(device)
    model.decode_head.fusion_conv.bn.weight.data.fill_(3)
    samples = labelled_samples(torch.randint(11, (2, 32, 32), device=device))
    with torch.autocast(device, dtype):
        loss, _ = model.parse_losses(model(torch.randn(2, 3, 32, 32, device=device), samples, mode="loss"))
    # As GradScaler would: with some random inputs, the exact gradient is itself beyond float16's range.
    (loss / 256).backward()
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("covariance", ["diagonal", "lowrank", "dense"])
@pytest.mark.parametrize(
    ("variant", "loss"),
    [
        ("vbll", "JensenBoundLoss"),
        ("t-vbll", "KnowlesMinkaBoundLoss"),
        ("het-vbll", "SemiMonteCarloBoundLoss"),
        ("het-vbll", "KnowlesMinkaBoundLoss"),
        ("het-vbll", "MarginalBoundLoss"),
    ],
)
def test_a_training_step_never_waits_for_the_device(variant, loss, covariance, monkeypatch):
    """Meta tensors have no values, so reading one on the host fails. Copies from the host are looked for."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())

    class NoCopies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert function != torch.ops.aten._to_copy.default or args[0].device == result.device
            assert function != torch.ops.aten._linalg_check_errors.default
            return result

    model = tiny_model(variant, dict(loss_decode=dict(type=loss), covariance=covariance)).train().to("meta")
    images, labels = torch.empty(2, 3, 32, 32, device="meta"), torch.empty(2, 32, 32, device="meta").long()
    with NoCopies():
        model.parse_losses(model(images, labelled_samples(labels), mode="loss"))[0].backward()
    assert model.decode_head.conv_seg.weight.grad.is_meta


@torch.no_grad()
def test_bands_of_rows_leave_no_seam_in_the_backbone(monkeypatch):
    monkeypatch.setattr(fast_mit, "_BAND_FEATURES", 0)
    monkeypatch.setattr(fast_mit, "_BAND_ROWS", 3)
    model, images = pair()[0], torch.randn(2, 3, 76, 45)
    torch.testing.assert_close(model.extract_feat(images), model.backbone(images), atol=1e-4, rtol=1e-4)
