import pytest
import torch
from helpers import tiny_model
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.last_layer import logit_distribution
from mmseg_vbll.fitting.sampling import sample_pixels
from mmseg_vbll.fitting.trained_network import sample_features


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
    sample, _ = sample_features(model, [packed(predicted, image, **flip)], 1000)
    assert len(sample.labels.unique()) > 2
    assert torch.equal(logit_distribution(model.decode_head, sample.features).mean.argmax(1), sample.labels)


def test_rare_classes_get_more_pixels_and_the_weights_undo_that():
    labels = torch.zeros(40, 50, dtype=torch.long)
    labels[0, :20], labels[20:] = 1, 255
    model = tiny_model()
    for count in (2, 20):
        sample, probes = sample_features(model, [packed(labels)] * count + [packed(labels * 0 + 255)], 1000, 200)
        assert 600 < len(sample) <= 1000 and 120 < len(probes) <= 200
        assert (sample.labels == 1).float().mean() > 0.1
        assert (sample.weights * sample.labels).mean() == pytest.approx(0.02, abs=0.003)


def test_masks_that_would_be_misread_are_refused():
    labels = torch.zeros(40, 50, dtype=torch.long)
    with pytest.raises(DataError, match=r"a.png holds label 26, but the model has 11"):
        sample_features(tiny_model(), [packed(labels + 26, seg_map_path="a.png")], 10)
    with pytest.raises(DataError, match="No mask has a pixel"):
        sample_features(tiny_model(), [packed(labels + 255)], 10)


def test_each_pixel_knows_its_image_though_one_has_no_labels():
    masks = [torch.full((32, 32), label) for label in (0, 255, 2, 3)]
    masks[2][1:] = 255
    for sample in sample_features(tiny_model(), list(map(packed, masks)), 400, 200):
        assert torch.equal(sample.images, sample.labels)
        assert sample[sample.rows_from(torch.tensor([1, 2]))].labels.tolist() == [2] * 32
        assert sample.weights[sample.images == 2].sum() / sample.weights.sum() == pytest.approx(1 / 41)


@pytest.mark.parametrize("flip", [False, True])
def test_a_patch_with_one_void_pixel_is_left_out(flip):
    def read(window):
        shares.append(window.class_shares(torch.Size([2, 4])).view(2, 4, 11)[..., :2])
        return torch.zeros(len(window.indices), 1)

    mask, model, shares = torch.zeros(16, 24, dtype=torch.long), tiny_model(), []
    mask[:8, 12:], mask[15, 0] = 1, 255
    # The network sees the image at twice its size, padded on the right by one patch.
    model.data_preprocessor.test_cfg = dict(size_divisor=32)
    meta = dict(img_shape=(32, 48), scale_factor=(2.0, 2.0), flip=flip, flip_direction="horizontal")
    sample_pixels(model, [packed(mask, torch.rand(3, 32, 48), **meta)], 10, read)
    expected = torch.tensor([[[1, 0], [0.5, 0.5], [0, 1]], [[0, 0], [1, 0], [1, 0]]])
    assert torch.equal(shares[0][:, :3], expected.flip(1) if flip else expected) and not shares[0][:, 3].any()
