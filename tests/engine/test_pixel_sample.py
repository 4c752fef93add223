import pytest
import torch
from helpers import tiny_model
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting import size_search
from mmseg_vbll.fitting.last_layer import logits_of
from mmseg_vbll.fitting.pixel_sample import sample_pixels


def packed(labels, image=None, **meta):
    sample = SegDataSample(gt_sem_seg=PixelData(data=labels[None]), metainfo=dict(ori_shape=labels.shape, **meta))
    return dict(inputs=255 * torch.rand(3, *labels.shape) if image is None else image, data_samples=sample)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("test_cfg", [dict(mode="whole"), dict(mode="slide", crop_size=(40, 48), stride=(24, 30))])
def test_a_sampled_pixel_has_the_features_that_prediction_gives_it(test_cfg, align_corners):
    model = tiny_model(head=dict(align_corners=align_corners), test_cfg=test_cfg, keep_labels=True)
    model.data_preprocessor.test_cfg = dict(size_divisor=32)
    image, flip = 255 * torch.rand(3, 50, 70), dict(flip=True, flip_direction="horizontal")
    batch = {key: [value] for key, value in packed(torch.zeros(50, 70), image, **flip).items()}
    predicted = model.test_step(batch)[0].pred_sem_seg.data[0]
    sample, _ = sample_pixels(model, [packed(predicted, image, **flip)], 1000)
    assert len(sample.labels.unique()) > 2
    assert torch.equal(logits_of(model.decode_head, sample.features).mean.argmax(1), sample.labels)


def test_rare_classes_get_more_pixels_and_the_weights_undo_that():
    labels = torch.zeros(40, 50, dtype=torch.long)
    labels[0, :20], labels[20:] = 1, 255
    model = tiny_model()
    for count in (2, 20):
        sample, probes = sample_pixels(model, [packed(labels)] * count + [packed(labels * 0 + 255)], 1000, 200)
        assert 600 < len(sample) <= 1000 and 120 < len(probes) <= 200
        assert (sample.labels == 1).float().mean() > 0.1
        assert (sample.weights * sample.labels).mean() == pytest.approx(0.02, abs=0.003)


def test_masks_that_would_be_misread_are_refused():
    labels = torch.zeros(40, 50, dtype=torch.long)
    with pytest.raises(DataError, match=r"a.png holds label 26, but the model has 11"):
        sample_pixels(tiny_model(), [packed(labels + 26, seg_map_path="a.png")], 10)
    with pytest.raises(DataError, match="No mask has a pixel"):
        sample_pixels(tiny_model(), [packed(labels + 255)], 10)


@pytest.mark.parametrize(
    ("nlls", "before", "expected"),
    [
        ({300: 1.2, 1000: 1.1, 3000: 1.01, 10_000: 1.0, 30_000: 1.05}, 2.0, 3000),
        ({300: 1.2, 1000: 1.1, 3000: 1.01, 10_000: 1.0, 30_000: 1.05}, 1.005, 10_000),
        ({30: 1.3, 100: 1.0, 300: 1.1, 1000: 1.2, 3000: 1.3}, 2.0, 100),
    ],
)
def test_the_search_takes_the_strongest_prior_that_loses_nothing(nlls, before, expected):
    search = object.__new__(size_search._Search)
    search.before = size_search.Scores(50, before, 0)
    search.scores = lambda rung, _: size_search.Scores(50, nlls[size_search._LADDER[rung]], 0)
    assert size_search._LADDER[search.stronger_rung(search.lowest_rung(False), False)] == expected
