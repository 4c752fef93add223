"""Large images: windows by themselves, and pieces that add up to the whole prediction."""

import numpy as np
import pytest
import torch
from helpers import tiny_model
from mmengine import Config

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.inference import model as loading
from mmseg_vbll.inference import pieces
from mmseg_vbll.inference.data import InputImage
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.io.image_format import Raster

META = dict(dataset_meta=dict(classes=list("abcdefghijk")))
SLIDE = dict(mode="slide", crop_size=(48, 64), stride=(36, 48))
IMAGE = InputImage(Raster(np.random.default_rng(0).integers(0, 256, (70, 170, 3), np.uint8)))


def loaded(model, *steps, **options):
    steps = [dict(type="LoadImageFromFile"), *steps, dict(type="PackSegInputs")]
    return LoadedModel(model, Config(dict(model={}, test_pipeline=steps)), META, **options)


def fields(model):
    return {name: field.data for name, field in model.predict(model.pipeline(IMAGE), keep_logits=True).items()}


@pytest.mark.parametrize("variant", ["het-vbll", None])
def test_an_image_far_larger_than_the_crop_slides_unless_it_is_to_be_whole(variant, monkeypatch, capsys):
    model = tiny_model(variant)
    model.data_preprocessor.size = (32, 64)
    whole = fields(loaded(model))
    monkeypatch.setattr(loading, "_WHOLE_PIXELS", 10_000)
    monkeypatch.setattr(loading, "_LEAST_WINDOW", 48)
    torch.testing.assert_close(fields(loaded(model, whole_image=True)), whole)
    assert "far larger" not in capsys.readouterr().err
    found = fields(loaded(model))
    assert "170×70 pixels. Such images are predicted in windows of 64×48" in capsys.readouterr().err
    model.test_cfg = Config(SLIDE)
    torch.testing.assert_close(found, fields(loaded(model)), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found["total_entropy"], whole["total_entropy"], atol=1e-2)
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
    packed = model.pipeline(InputImage(Raster(np.zeros((*size, 3), np.uint8))))
    model.choose_windows(packed["data_samples"], packed["inputs"].shape[1:])
    assert ("windows" in packed["data_samples"]) == slides


@pytest.mark.parametrize(
    ("variant", "steps", "padding", "count"),
    [
        ("het-vbll", [], None, 9),
        (None, [], dict(size=(130, 32)), 9),
        ("het-vbll", [dict(type="Pad", size_divisor=32)], dict(size_divisor=50), 9),
        ("het-vbll", [dict(type="Resize", scale_factor=0.4), dict(type="RandomFlip", prob=1.0)], None, 9),
    ],
)
def test_pieces_add_up_to_the_whole(variant, steps, padding, count, monkeypatch):
    monkeypatch.setattr(pieces, "TILE", 32)
    monkeypatch.setattr(pieces, "_WIDTHS", (64, 64))
    model = loaded(tiny_model(variant, test_cfg=Config(SLIDE)), *steps)
    model.model.data_preprocessor.test_cfg = padding
    whole = fields(model)
    assert pieces.reads_by_window(model) == (not steps)
    if steps:
        found = list(pieces.packed_pieces(model, model.pipeline(IMAGE), True))
    else:
        found = list(pieces.raster_pieces(model, IMAGE.raster, "a.tif", True))
    assert len(found) == count and sum(piece.sample.confidence.data.numel() for piece in found) == 70 * 170
    for piece in found:
        expected = {name: values[:, piece.rows, piece.columns] for name, values in whole.items()}
        own = {name: field.data for name, field in piece.sample.items()}
        sampled = expected["seg_logits"][:, piece.sampled_at[0], piece.sampled_at[1]]
        expected["sampled_log_probs"] = sampled.log_softmax(0)
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)
