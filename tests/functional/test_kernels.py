"""The Triton kernels give what the torch functions give."""

import re
import subprocess

import pytest
import torch
from helpers import VARIANTS
from kernel_helpers import DEVICES, compiling, kernels_on
from torch.nn.functional import interpolate

from mmseg_vbll.functional import (
    AnalyticEstimator,
    InverseGammaNoise,
    LogitDistribution,
    LogNormalNoise,
    PointNoise,
    analytic,
    predict,
)
from mmseg_vbll.functional.cell_summary import summarise
from mmseg_vbll.models.resampling import _taps, bilinear

triton = pytest.importorskip("triton")
launch = pytest.importorskip("mmseg_vbll.functional.kernels.launch")

CASES = [("vbll", 2), ("t-vbll", 5), ("het-vbll", 19), ("het-vbll", 150)]


@pytest.fixture(params=DEVICES)
def device(request):
    with kernels_on(request.param, program_logits=2**13):
        yield request.param


def random_logits(variant, classes, size, device="cpu", noise_scale=0.1):
    """Each cell has its own contrast, from 0.01 to 300, and its own variance, from 0.001 to 30."""
    torch.manual_seed(classes)
    shape, per_class = (1, classes, *size), torch.rand(1, classes, 1, 1) + 0.5
    contrast, spread = (10 ** (4.5 * torch.rand(1, 1, *size) - low) for low in (2, 3))
    mean, q = contrast * torch.randn(shape), spread * (torch.rand(shape) + 0.5)
    noise = {
        "vbll": (PointNoise, noise_scale * per_class),
        "t-vbll": (InverseGammaNoise, 12 * per_class + 4, 10 * noise_scale * per_class),
        "het-vbll": (LogNormalNoise, (noise_scale * spread).log() + torch.randn(shape), 0.2 * torch.rand(shape)),
    }[variant]
    q = q if variant == "vbll" else q / noise_scale ** (variant == "t-vbll")
    return LogitDistribution(mean.to(device), q.to(device), noise[0](*(each.to(device) for each in noise[1:])))


def by_kernel(logits, size, **options):
    cells = torch.cat(logits.moments(), dim=1)[0].movedim(0, -1).contiguous()
    rows, columns = (_taps(bilinear(cells.shape[axis], size[axis], False), cells.device) for axis in (0, 1))
    return launch.predict_tile(cells, rows, columns, logits, **options)


def resized(logits, size):
    # In float64, since `interpolate` rounds its weights coarsely enough to move a logit of 300.
    moments = (interpolate(moment.double(), size, mode="bilinear").float() for moment in logits.moments())
    return logits.with_moments(list(moments))


def assert_same(result, expected, step=1):
    assert torch.equal(result.labels, expected.labels)
    probs = expected.log_probs[0, :, ::step, ::step].exp()
    torch.testing.assert_close(result.log_probs.exp(), probs, atol=1e-4, rtol=0)
    for name in ("total", "aleatoric", "epistemic", "confidence"):
        torch.testing.assert_close(result.maps[name], getattr(expected, name), atol=5e-5, rtol=2e-3)


@pytest.mark.parametrize(("variant", "classes"), CASES)
def test_cells_and_then_pixels(variant, classes, device):
    logits, size = random_logits(variant, classes, (5, 13), device), (7, 23)
    assert 0.1 < analytic._fails(analytic._series(logits)).float().mean() < 0.9
    summary, expected = launch.summarise(logits), summarise(logits, AnalyticEstimator())
    assert_same(by_kernel(summary, size, step=3), resized(expected, size).predict(), step=3)


@pytest.mark.parametrize(("variant", "classes"), CASES[:3])
def test_the_estimator_at_every_pixel(variant, classes, device):
    logits, size = random_logits(variant, classes, (2, 41), device), (1, 67)
    result = by_kernel(logits, size, keep_labels=True, keep_moments=True)
    expected = resized(logits, size)
    assert_same(result, predict(expected, keep_labels=True))
    assert torch.equal(result.log_probs.argmax(0), expected.mean[0].argmax(0))
    torch.testing.assert_close(result.channels, torch.cat(expected.moments(), dim=1), atol=1e-4, rtol=1e-5)


def test_ties_huge_logits_and_no_variance(device):
    mean = torch.tensor([[0.0, 1e4, -1e4, 1e4, 3.0, 0.0], [0.0, -1e4, -1e4, 1e4, 0.0, 90.0]], device=device)
    q = torch.tensor([0.0, 0.0, 1.0, 0.0, 1e4, 1e3], device=device).expand(1, 2, 1, 6)
    logits = LogitDistribution(mean[None, :, None], q, PointNoise(q.new_zeros(1, 2, 1, 1)))
    expected = summarise(logits, AnalyticEstimator()).predict()
    assert_same(by_kernel(launch.summarise(logits), (1, 6), step=3), expected, step=3)


@pytest.mark.parametrize("moment", [0, 1])
def test_a_nan_reaches_its_own_pixel_and_no_other(moment, device):
    logits = random_logits("vbll", 2, (1, 9), device)
    logits.moments()[moment][0, 1, 0, 4] = torch.nan
    result = by_kernel(launch.summarise(logits), (1, 9), step=3)
    assert result.maps["total"].isnan().nonzero().tolist() == [[0, 0, 4]]
    assert set(result.labels.flatten().tolist()) <= {0, 1}


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize(
    ("capability", "variant", "classes"), [(80, VARIANTS[0], 2), (80, VARIANTS[1], 19), (90, VARIANTS[2], 150)]
)
def test_they_compile_and_keep_their_values_in_registers(capability, variant, classes, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    unknown = launch.UnknownScale((1.0, 1.0), ((0.0, 1.0, 1.0),))
    with compiling(capability) as binaries:
        for size in (1, 16), (5, 7):
            logits = random_logits(variant, classes, size)
            by_kernel(launch.summarise(logits), size, step=size[0], factor=torch.ones(()), unknown=unknown)
        if classes == 2:
            by_kernel(logits, size, keep_labels=True, keep_moments=True)
    assert binaries[:2] == binaries[2:4], "An image of another size must not compile again"
    for binary in set(binaries):
        (tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert f".target sm_{capability}" in binary.asm["ptx"] and ".f64" not in binary.asm["ptx"]
        assert int(re.findall(r"STACK:(\d+)", usage)[0]) <= 64
