"""A model predicts through the Triton kernels what it does through torch, and falls back if it does not."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from helpers import NARROW, camvid_config, tiny_model
from kernel_helpers import DEVICES, kernels_on
from mmengine import ConfigDict

from mmseg_vbll.maps import MAPS
from mmseg_vbll.models import Scorer, SecondOpinionEncoderDecoder, blocks, kernel_check, scorers
from mmseg_vbll.models.segmentors import encoder_decoder, fused
from mmseg_vbll.models.windows import NetworkInput, WindowPlan

pytest.importorskip("triton")
from count_device_work import frame_work, meta_model
from device_work import counting
from speed.subjects import set_calibration

SLIDING = ConfigDict(mode="slide", crop_size=(32, 32), stride=(20, 14), blend=True)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    # So that a few pixels are enough to be summarised.
    monkeypatch.setattr(encoder_decoder, "_SMALL_IMAGE", 0)
    monkeypatch.setattr(encoder_decoder, "_PIXELS_PER_CELL", 0)
    with kernels_on(request.param):
        yield request.param


def fitted_model(variant, device, **settings):
    """With every default map, and variances at which some cells take quadrature."""
    torch.manual_seed(0)
    model = tiny_model(variant, head=dict(num_classes=3), **settings)
    for network in model.networks():
        head = network.decode_head
        head.posterior.weights.covariance.log_std.data += 1
        head.fit_novelty(torch.rand(99, sum(head.novelty.widths)), torch.ones(99))
    set_calibration(model)
    model.unknown_scorer.set_state(weights=torch.tensor([1, 0.1, 2, 0, 0, 0]), quantiles=torch.arange(8) / 2 - 2)
    return model.to(device)


def predicted(model, size=(3, 37), keep_logits=False, **plan):
    image = torch.randn(1, 3, 44, 62, generator=torch.Generator().manual_seed(0))
    image = NetworkInput.of_tensor(image.to(model.decode_head.conv_seg.weight.device))
    return list(blocks.predict_blocks(model, image, WindowPlan(size, (41, 59), (44, 62), **plan), keep_logits))


def both_ways(model, **options):
    """Assert that the kernels' blocks are torch's, and return the first one's tensors."""
    results = []
    for uses_kernels in (True, False):
        with mock.patch.object(blocks, "kernels_pass", return_value=uses_kernels) as asked:
            results.append(predicted(model, **options))
        assert asked.called
    for found, expected in zip(*results, strict=True):
        assert (found.rows, found.columns, found.sampled_at) == (
            expected.rows,
            expected.columns,
            expected.sampled_at,
        )
        torch.testing.assert_close(found.tensors, expected.tensors, atol=2e-4, rtol=2e-3)
        torch.testing.assert_close(found.sampled_logits, expected.sampled_logits, atol=2e-4, rtol=2e-3)
    return results[0][0].tensors


def test_overlapping_windows_a_flip_and_blocks_with_every_built_in_map(device, monkeypatch):
    monkeypatch.setattr(blocks, "_SAMPLED_PIXELS", 30)
    monkeypatch.setattr(blocks, "_FUSED_PIXELS", 60)
    monkeypatch.setitem(blocks._BATCH_PIXELS, "cpu", 2**22)
    model = fitted_model("vbll", device, test_cfg=SLIDING, scorers=[dict(type="MaxLogitScorer")])
    tensors = both_ways(model, size=(5, 37), flip="diagonal", offset=(1, 2), block_size=(3, 37))
    assert list(tensors)[-3:] == ["max_logit", "unknown", "labels"] and tensors["unknown"].std() > 0.05


@pytest.mark.parametrize(("variant", "every_pixel"), [("vbll", False), ("t-vbll", True)])
def test_probabilities_and_kept_labels(variant, every_pixel, device):
    model = fitted_model(variant, device, every_pixel=every_pixel, keep_labels=True, raw_posterior=every_pixel)
    assert both_ways(model, size=(1, 37), keep_logits=True)["logits"].shape == (3, 1, 37)


def test_the_patches_of_a_frozen_network_give_the_width_and_unknown(device):
    model = fitted_model("vbll", device, scorers=[dict(type="PatchDistanceScorer")])
    shares = torch.rand(40, 3, device=device).softmax(1)
    with mock.patch.object(scorers, "_PROBE_STEPS", 1):
        model.scorers["PatchDistanceScorer"].fit(torch.randn(40, 64, device=device), shares)
    model.unknown_scorer.set_state(weights=torch.tensor([0, 0, 1, 2, 0.3, 0.5]), quantiles=torch.arange(8.0) - 3)
    model.width.set_state(factor=torch.tensor(0.1))
    tensors = both_ways(model, size=(1, 37))
    assert 0.05 < (tensors["epistemic"] / tensors["total"]).median() < 0.95 and tensors["unknown"].std() > 0


class VarianceScorer(Scorer):
    """Reads all that a scorer may, and replaces a term of `unknown`."""

    def score_pixels(self, logits, prediction, maps):
        variance = logits.variance(logits.noise.mean())
        return dict(
            novelty=(prediction.log_probs.exp() * variance).sum(1) + prediction.epistemic + maps["novelty"]
        )


def test_a_users_scorer(device):
    model = fitted_model("vbll", device, scorers=[dict(type=VarianceScorer)])
    assert set(both_ways(model, size=(2, 37))) - set(MAPS) == {"labels"}


def test_a_second_opinion(device):
    second = camvid_config("vbll")
    second.merge_from_dict(NARROW | {"model.decode_head.num_classes": 3})
    settings = dict(type=SecondOpinionEncoderDecoder, second_opinion=second.model, temperature=1.2)
    both_ways(fitted_model("vbll", device, **settings), size=(2, 37))


def test_by_default_the_kernels_predict_after_one_check(device):
    model = fitted_model("vbll", device)
    with mock.patch.object(model, "pixels", wraps=model.pixels) as by_torch:
        for _ in range(2):
            predicted(model, size=(1, 37))
    assert list(kernel_check.verdicts.values()) == [True] and by_torch.call_count == 1


def too_narrow(summary):
    return replace(summary, log_shrinkage=summary.log_shrinkage - 0.2, excess=0.8 * summary.excess)


def no_compiler(summary):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(("fault", "message"), [(too_narrow, "differ .* epistemic"), (no_compiler, "C compiler")])
def test_wrong_or_failing_kernels_give_way_to_torch_with_one_warning(fault, message, device, monkeypatch):
    model, summarise = fitted_model("vbll", device), fused.summarise
    monkeypatch.setattr(fused, "summarise", lambda logits: fault(summarise(logits)))
    with mock.patch.object(kernel_check, "logger") as logger:
        (first,), (second,) = (predicted(model, size=(1, 37)) for _ in range(2))
    (warning,) = logger.warning.call_args_list
    assert re.search(message, warning.args[0])
    with mock.patch.object(blocks, "kernels_pass", return_value=False):
        (expected,) = predicted(model, size=(1, 37))
    torch.testing.assert_close([first.tensors, second.tensors], [expected.tensors] * 2)


def test_a_cpu_and_monte_carlo_take_torch():
    plan = WindowPlan((44, 62), (44, 62), (44, 62))
    assert tiny_model().kernel_setting(plan) is None
    with kernels_on("cpu"):
        assert tiny_model(estimator=dict(type="MonteCarloEstimator")).kernel_setting(plan) is None


@pytest.mark.parametrize(
    ("classes", "head", "gigabytes"), [(19, "Het-VBLL", 16), (150, "Het-VBLL", 22), (19, "t-VBLL", 16)]
)
def test_the_work_of_a_frame_on_a_gpu(classes, head, gigabytes):
    work = frame_work(meta_model(classes, head), keep_logits=False)
    assert work.operators["kernels/launch.py"] >= 2
    assert work.operators.total() <= 500 and work.bytes.total() <= gigabytes * 1e9
    # The copy of the results to the host, which follows, is one more.
    assert work.waits.total() == 0, work.waits


def test_the_counter_on_work_that_can_be_counted_by_hand():
    values = torch.empty(10, 100, device="meta")
    with counting() as work:
        sums = (values.T + values.new_tensor([1.0] * 10)).sum(0)
        bool(sums.max() > 0), sums.cpu(), sums.to("cpu", non_blocking=True)
    assert work.operators.total() == 5 and work.waits.total() == 3
    assert work.bytes.total() == 4 * (2010 + 1010 + 11 + 1 + 20) + 1
