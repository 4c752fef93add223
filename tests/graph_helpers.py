"""Models with wide posteriors, and the comparison of a graph's maps with torch's."""

import torch
from mmengine import Config
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample

from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.models.blocks import TensorBlock

_HEADS = {"vbll": "VBLLSegformerHead", "t-vbll": "TVBLLSegformerHead", "het-vbll": "HetVBLLSegformerHead"}


def random_images(count, height, width):
    return torch.randint(256, (count, height, width, 3), dtype=torch.uint8)


@torch.no_grad()
def uncertain_model(variant, wrapped=False, preprocessor=None, **settings):
    """It has novelty, and variances that are too wide for the series on some pixels but not all."""
    backbone = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4, num_stages=2)
    backbone |= dict(out_indices=(0, 1), strides=(1, 2), dilations=(1, 1))
    head = dict(type=_HEADS[variant], in_channels=[4, 8], in_index=[0, 1], channels=8, num_classes=5)
    if wrapped:
        head |= dict(type="VBLLWrapperHead", head_type="UPerHead", variant=variant, pool_scales=(1, 3))
        head |= dict(align_corners=True, covariance="lowrank")
    colours = dict(type="SegDataPreProcessor", mean=[90, 120, 150], std=[50, 60, 70], bgr_to_rgb=True)
    parts = dict(backbone=backbone, decode_head=head, data_preprocessor=colours | (preprocessor or {}))
    model = MODELS.build(dict(type="UncertaintyEncoderDecoder", **parts, **settings)).eval()
    head = model.decode_head
    batch = model.data_preprocessor(dict(inputs=random_images(1, 45, 19).movedim(3, 1), data_samples=[]))
    features = head.features(model.extract_feat(batch["inputs"]))
    size = features.square().sum(1).median().sqrt()
    head.conv_seg.weight.normal_(0, 4 / size)
    head.posterior.weights.covariance.log_std[:, :-1] = -size.log()
    head.posterior.weights.covariance.log_std[:, -1] = -3
    if variant == "t-vbll":
        head.posterior.noise.log_excess_shape += 3
        head.posterior.noise.log_mean.uniform_(-1.6, -1.2)
    if variant == "het-vbll":
        head.posterior.noise.mean[:, -1] = -1.5
    head.fit_novelty(torch.rand(256, sum(head.novelty.widths)), torch.ones(256))
    return model


def loaded(model, *steps, loader=None, **options):
    steps = [dict(type="LoadImageFromFile", **loader or {}), *steps, dict(type="PackSegInputs")]
    meta = dict(dataset_meta=dict(classes=list("abcde")))
    return LoadedModel(model, Config(dict(model={}, test_pipeline=steps)), meta, PredictOptions(**options))


def assert_same_as_torch(found, model, images):
    inputs = list(images.permute(0, 3, 1, 2).flip(1))
    batch = model.data_preprocessor(dict(inputs=inputs, data_samples=[SegDataSample() for _ in inputs]))
    assert_same_as_samples(found, model.predict(**batch))


def assert_same_as_samples(found, samples):
    each = [dict(labels=sample.pred_sem_seg.data) | TensorBlock.of_sample(sample).maps for sample in samples]
    expected = {name: torch.cat([maps[name] for maps in each]) for name in each[0]}
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert found[name].shape == values.shape
        close = torch.isclose(found[name].double(), values.double(), rtol=2e-3, atol=2e-5)
        assert close.double().mean() > 0.999, name
