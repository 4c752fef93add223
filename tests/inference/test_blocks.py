"""Large images: windows by themselves, and blocks that add up to the whole prediction."""

import numpy as np
import pytest
import torch
from helpers import predicted, tiny_model
from mmengine import Config
from mmseg.models import EncoderDecoder, SegDataPreProcessor
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.inference import model as loading
from mmseg_vbll.inference import tiling
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.io.decoded_image import DecodedImage

META = dict(dataset_meta=dict(classes=list("abcdefghijk")))
SLIDE = dict(mode="slide", crop_size=(48, 64), stride=(36, 48))
IMAGE = DecodedImage(np.random.default_rng(0).integers(0, 256, (70, 170, 3), np.uint8))


def loaded(model, *steps, **options):
    steps = [dict(type="LoadImageFromFile"), *steps, dict(type="PackSegInputs")]
    return LoadedModel(model, Config(dict(model={}, test_pipeline=steps)), META, PredictOptions(**options))


def fields(model):
    return predicted(model, IMAGE).tensors


@pytest.mark.parametrize("variant", ["het-vbll", None])
def test_an_image_far_larger_than_the_crop_slides_unless_it_is_to_be_whole(variant, monkeypatch, capsys):
    model = tiny_model(variant)
    model.data_preprocessor.size = (32, 64)
    whole = fields(loaded(model))
    monkeypatch.setattr(tiling, "_WHOLE_PIXELS", 10_000)
    monkeypatch.setattr(tiling, "_LEAST_WINDOW", 48)
    torch.testing.assert_close(fields(loaded(model, whole_image=True)), whole)
    assert "far larger" not in capsys.readouterr().err
    found = fields(loaded(model))
    assert "170×70 pixels. Such images are predicted in windows of 64×48" in capsys.readouterr().err
    model.test_cfg = Config(SLIDE)
    torch.testing.assert_close(found, fields(loaded(model)), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found["total"], whole["total"], atol=1e-2)
    with pytest.raises(ConfigError, match="cannot keep images whole"):
        loaded(model, whole_image=True)


@pytest.mark.parametrize(
    ("crop", "size", "steps", "slides"),
    [
        ((512, 512), (1024, 2048), [], False),
        ((1024, 1024), (1024, 2048), [], False),
        ((1024, 1024), (3000, 4000), [], True),
        ((2048, 2048), (3000, 4000), [], False),
        ((512, 512), (3000, 4000), [dict(type="Resize", scale=(2048, 1024), keep_ratio=True)], False),
        ((512, 512), (1024, 2048), [dict(type="Resize", scale_factor=2.0)], True),
    ],
)
def test_which_images_slide(crop, size, steps, slides):
    model = tiny_model(None)
    model.data_preprocessor.size = crop
    model = loaded(model, *steps)
    _, plan = model.prepare(model.open_image(DecodedImage(np.zeros((*size, 3), np.uint8))))
    assert plan.for_network(model.model).slides == slides


@pytest.mark.parametrize(
    ("variant", "steps", "padding", "count"),
    [
        ("het-vbll", [], None, 9),
        (None, [], dict(size=(130, 32)), 9),
        ("het-vbll", [dict(type="Pad", size_divisor=32)], dict(size_divisor=50), 9),
        ("het-vbll", [dict(type="Resize", scale_factor=0.4), dict(type="RandomFlip", prob=1.0)], None, 9),
    ],
)
def test_blocks_add_up_to_the_whole(variant, steps, padding, count, monkeypatch):
    model = loaded(tiny_model(variant, test_cfg=Config(SLIDE)), *steps)
    model.model.data_preprocessor.test_cfg = padding
    whole = fields(model)
    monkeypatch.setattr(loading, "_LARGE_PIXELS", 5000)
    monkeypatch.setattr(tiling, "TILE", 32)
    monkeypatch.setattr(tiling, "_MOST_WIDTH", 64)
    source = model.open_image(IMAGE)
    blocks = list(model.predict_blocks(source, *model.prepare(source, in_blocks=True), keep_logits=True))
    # Only a pipeline that runs on each window needs the image's values any longer.
    assert (source.raster is not None) == (not steps)
    assert len(blocks) == count and sum(block.tensors["confidence"].numel() for block in blocks) == 70 * 170
    for block in blocks:
        expected = {name: values[:, block.rows, block.columns] for name, values in whole.items()}
        torch.testing.assert_close(block.tensors, expected, atol=1e-4, rtol=1e-4)
        sampled = expected["logits"][:, block.sampled_at[0], block.sampled_at[1]]
        torch.testing.assert_close(block.sampled_logits, sampled, atol=1e-4, rtol=1e-4)


class Doubling(EncoderDecoder):
    def inference(self, inputs, batch_img_metas):
        return 2 * super().inference(inputs, batch_img_metas)


class Halving(SegDataPreProcessor):
    def forward(self, data, training=False):
        batch = super().forward(data, training)
        return batch | dict(inputs=batch["inputs"] / 2)


@pytest.mark.parametrize("kind", [EncoderDecoder, Doubling])
@pytest.mark.parametrize("preprocessor", [SegDataPreProcessor, Halving])
@pytest.mark.parametrize(
    "head", [{}, dict(num_classes=2, out_channels=1, threshold=0.3)], ids=["softmax", "sigmoid"]
)
def test_a_plain_model_gives_what_mmseg_gives_with_its_own_code(kind, preprocessor, head):
    model = tiny_model(None, head)
    model.__class__, model.data_preprocessor.__class__ = kind, preprocessor
    inputs = torch.from_numpy(IMAGE.values[..., ::-1].copy()).permute(2, 0, 1)
    sample = SegDataSample(metainfo=dict(ori_shape=(70, 170), img_shape=(70, 170)))
    with torch.no_grad():
        (expected,) = model.test_step(dict(inputs=[inputs], data_samples=[sample]))
    steps = [dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]
    found = fields(LoadedModel(model, Config(dict(model={}, test_pipeline=steps)), {}))
    torch.testing.assert_close(found["logits"], expected.seg_logits.data, atol=1e-4, rtol=1e-4)
    assert (found["labels"] == expected.pred_sem_seg.data).float().mean() > 0.999
    probs = torch.cat([1 - found["logits"], found["logits"]]) if head else found["logits"].softmax(0)
    torch.testing.assert_close(found["total"][0], torch.special.entr(probs).sum(0), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(found["confidence"], probs.gather(0, found["labels"]))
