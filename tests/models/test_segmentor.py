import pytest
import torch
from helpers import MAPS, VARIANTS, tiny_model
from mmengine import ConfigDict
from mmseg.structures import SegDataSample
from tensor_sizes import largest_tensor
from torch.nn.functional import interpolate

from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.functional import MonteCarloEstimator, predict
from mmseg_vbll.models import UncertaintyTTAModel, blocks
from mmseg_vbll.models.windows import NetworkInput, WindowPlan

WHOLE, SLIDE = ConfigDict(mode="whole"), ConfigDict(mode="slide", crop_size=(40, 48), stride=(24, 30))
METAS = {
    "plain": {},
    "enlarged": dict(ori_shape=(101, 150)),
    "shrunk": dict(ori_shape=(23, 31)),
    "mirrored": dict(flip=True, flip_direction="horizontal"),
    "all at once": dict(img_padding_size=(1, 9, 2, 5), flip=True, flip_direction="vertical", ori_shape=(80, 70)),
}


@pytest.fixture(autouse=True)
def _many_tiles(monkeypatch):
    monkeypatch.setitem(blocks._TILE_LOGITS, "cpu", 11 * 90 * 3)


def samples(count=1, **meta):
    meta = dict(img_shape=(64, 90), ori_shape=(64, 90)) | meta
    return [SegDataSample(metainfo=meta) for _ in range(count)]


def assert_consistent(sample):
    probs = sample.seg_logits.data.softmax(0)
    total, aleatoric, epistemic, confidence = (sample.get(name).data[0] for name in MAPS)
    assert torch.equal(sample.pred_sem_seg.data[0], sample.seg_logits.data.argmax(0))
    torch.testing.assert_close(total, torch.special.entr(probs).sum(0))
    torch.testing.assert_close(total, aleatoric + epistemic)
    torch.testing.assert_close(confidence, probs.amax(0))
    assert epistemic.min() >= 0 and epistemic.max() > 0


@pytest.mark.parametrize("test_cfg", [WHOLE, SLIDE], ids=["whole", "slide"])
@pytest.mark.parametrize("meta", METAS.values(), ids=METAS)
@pytest.mark.parametrize("align_corners", [False, True])
def test_maps_are_those_of_moments_moved_by_stock_mmseg(test_cfg, meta, align_corners):
    """Each moment is sent through a stock segmentor, as if it were its logits."""
    head = dict(align_corners=align_corners)
    ours, stock = tiny_model(head=head, test_cfg=test_cfg), tiny_model(None, head, test_cfg=test_cfg)
    images = torch.randn(2, 3, 64, 90)

    def distribution(view):
        return ours.decode_head.distribution(ours.decode_head.features(ours.extract_feat(view)))

    moments = []
    stock.extract_feat = lambda view: view
    with torch.no_grad():
        for index in range(4):
            stock.decode_head.forward = lambda view, index=index: distribution(view).moments()[index]
            moved = stock.predict(images, samples(2, **meta))
            moments.append(torch.stack([sample.seg_logits.data for sample in moved]))
        expected = predict(distribution(images).with_moments(moments))

    for index, sample in enumerate(ours.predict(images, samples(2, **meta))):
        assert_consistent(sample)
        torch.testing.assert_close(sample.seg_logits.data, expected.log_probs[index], atol=1e-3, rtol=0)
        torch.testing.assert_close(
            sample.epistemic_entropy.data[0], expected.epistemic[index], atol=1e-6, rtol=5e-3
        )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_gives_what_its_images_give_alone(variant, device):
    model, images = tiny_model(variant, test_cfg=SLIDE), torch.randn(2, 3, 40, 60)
    alone = model.predict(images[1:])[0]
    together = model.to(device).predict(images.to(device))[1]
    assert_consistent(together)
    tolerance = 1e-4 if device == "cpu" else 2e-2
    for name in MAPS:
        torch.testing.assert_close(together.get(name).data.cpu(), alone.get(name).data, atol=tolerance, rtol=0)


def test_without_logits_no_array_has_a_value_for_each_class_and_pixel():
    model, images = tiny_model("vbll"), torch.randn(1, 3, 64, 90)
    full = 11 * 384 * 540
    assert largest_tensor(model.predict, images, samples(ori_shape=(384, 540)), keep_logits=False) < full / 4
    assert largest_tensor(model.predict, images, samples(ori_shape=(384, 540))) >= full


@pytest.mark.parametrize("block_rows", [None, 50])
def test_the_sampled_probabilities_are_those_of_every_third_row_and_column(block_rows):
    model, images = tiny_model("vbll"), torch.randn(1, 3, 64, 90)
    whole = model.predict(images, samples(ori_shape=(385, 541)))[0].seg_logits.data
    plan = WindowPlan((385, 541), (64, 90), (64, 90), block_size=block_rows and (block_rows, 541))
    found = blocks.predict_blocks(model, NetworkInput.of_tensor(images), plan)
    sampled = torch.cat([block.sampled_logits for block in found], 1)
    torch.testing.assert_close(sampled, whole[:, ::3, ::3])


def test_the_reference_estimator_can_be_chosen():
    model = tiny_model(estimator=dict(type="MonteCarloEstimator", outer_samples=4, inner_samples=2))
    images = torch.randn(1, 3, 32, 32)
    logits = model.decode_head.distribution(model.decode_head.features(model.extract_feat(images)))
    full = logits.map(lambda moment: interpolate(moment, (32, 32), mode="bilinear"))
    expected = predict(full, MonteCarloEstimator(4, 2)).epistemic
    torch.testing.assert_close(model.predict(images)[0].epistemic_entropy.data, expected, atol=1e-4, rtol=0)


def test_tta_mixes_flipped_and_scaled_views():
    model, image = tiny_model("vbll"), 255 * torch.rand(3, 64, 90)
    model.decode_head.fit_novelty(torch.rand(500, sum(model.decode_head.novelty.widths)), torch.ones(500))
    views = [
        (image, {}),
        (image.flip(2), dict(flip=True, flip_direction="horizontal")),
        (interpolate(image[None], scale_factor=1.5)[0], {}),
    ]
    batches = [dict(inputs=[view], data_samples=samples(**meta)) for view, meta in views]
    singles = [model.test_step(batch)[0].clone() for batch in batches]
    (merged,) = UncertaintyTTAModel(model).test_step(
        {key: [batch[key] for batch in batches] for key in batches[0]}
    )

    assert_consistent(merged)
    probs = torch.stack([view.seg_logits.data.softmax(0) for view in singles]).mean(0)
    torch.testing.assert_close(merged.seg_logits.data.softmax(0), probs)
    for name in ("aleatoric_entropy", "novelty"):
        mean = torch.stack([view.get(name).data for view in singles]).mean(0)
        torch.testing.assert_close(merged.get(name).data, mean)


@pytest.mark.parametrize(
    ("variant", "head", "message"),
    [
        (None, {}, "has no posterior"),
        ("vbll", {}, "does not fit"),
        ("het-vbll", dict(covariance="dense"), "does not fit"),
    ],
)
def test_prediction_refuses_a_checkpoint_that_does_not_fit(variant, head, message):
    model, images = tiny_model(), torch.randn(1, 3, 32, 32)
    model.load_state_dict(tiny_model(variant, head).state_dict(), strict=False)
    with pytest.raises(CheckpointError, match=message):
        model.predict(images)
    model.load_state_dict(tiny_model().state_dict())
    assert_consistent(model.predict(images)[0])


def test_newer_formats_are_refused():
    state = tiny_model().state_dict()
    state["decode_head.posterior.format_version"] = torch.tensor(2)
    with pytest.raises(CheckpointError, match="Upgrade"):
        tiny_model().load_state_dict(state)
    with pytest.raises(ConfigError, match="Upgrade"):
        tiny_model(config_version=99)


def test_parts_that_do_not_belong_together_are_refused():
    with pytest.raises(ConfigError, match="needs a Bayesian decode head"):
        tiny_model(None, type="UncertaintyEncoderDecoder")
    with pytest.raises(ConfigError, match="no maps to merge"):
        UncertaintyTTAModel(tiny_model(None))
    with pytest.raises(ConfigError, match="estimator type 'exact'"):
        tiny_model(estimator=dict(type="exact"))
    with pytest.raises(ConfigError, match="skips pixels"):
        tiny_model(test_cfg=dict(SLIDE, stride=(50, 30))).predict(torch.randn(1, 3, 100, 90))
