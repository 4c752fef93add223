"""Geometric steps in a test pipeline are undone or refused."""

import numpy as np
import pytest
import torch
from helpers import predicted, save_image, tiny_model
from mmengine import Config
from mmengine.dataset import Compose
from mmseg.structures import SegDataSample

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.options import PredictOptions
from mmseg_vbll.inference.pipeline import ImagePipeline

PAD, FLIP = dict(type="Pad", size_divisor=32), dict(type="RandomFlip", prob=1.0)
HALVE = dict(type="Resize", scale_factor=0.5, keep_ratio=True)
STRETCH, CROP = dict(type="ResizeToMultiple", size_divisor=32), dict(type="CenterCrop", crop_size=(64, 64))
META = dict(dataset_meta=dict(classes=list("abcdefghijk")))


def config(*steps):
    return Config(
        dict(model={}, test_pipeline=[dict(type="LoadImageFromFile"), *steps, dict(type="PackSegInputs")])
    )


@pytest.fixture
def image(tmp_path):
    save_image(np.random.default_rng(0).integers(0, 256, (70, 130, 3), np.uint8), tmp_path / "a.png")
    return tmp_path / "a.png"


def as_in_a_test_run(model, image, *steps):
    packed = Compose(config(*steps).test_pipeline)(dict(img_path=str(image)))
    with torch.no_grad():
        return model.test_step({key: [value] for key, value in packed.items()})[0]


def as_in_predict(model, image, *steps):
    return predicted(LoadedModel(model, config(*steps), META), image).to_sample(SegDataSample())


@pytest.mark.parametrize(
    ("variant", "run", "preprocessor"),
    [
        ("vbll", as_in_a_test_run, None),
        ("vbll", as_in_a_test_run, dict(size_divisor=64)),
        ("vbll", as_in_predict, dict(size_divisor=64)),
        (None, as_in_predict, None),
    ],
)
@pytest.mark.parametrize("before", [[], [HALVE, FLIP]])
def test_pad_gives_what_the_preprocessors_own_padding_gives(variant, run, preprocessor, before, image):
    model = tiny_model(variant)
    # Black is then 0 after normalisation, which is what the preprocessor pads with.
    model.data_preprocessor.mean.zero_()
    model.data_preprocessor.test_cfg = preprocessor or dict(size_divisor=32)
    expected = as_in_a_test_run(model, image, *before).seg_logits.data
    model.data_preprocessor.test_cfg = preprocessor
    assert expected.shape[1:] == (70, 130) and expected[0].std() > 0.01
    torch.testing.assert_close(run(model, image, *before, PAD).seg_logits.data, expected)


def test_resizing_to_a_multiple_is_not_taken_for_padding(image):
    model = tiny_model("vbll")
    same_size = dict(type="Resize", scale=(160, 96), keep_ratio=False)
    expected = as_in_a_test_run(model, image, same_size).seg_logits.data
    for run in (as_in_a_test_run, as_in_predict):
        torch.testing.assert_close(run(model, image, STRETCH).seg_logits.data, expected)


@pytest.mark.parametrize("steps", [[CROP], [PAD, FLIP]])
def test_what_cannot_be_undone_is_refused_by_the_model_and_before_predicting(steps, image):
    for run in (as_in_a_test_run, as_in_predict):
        with pytest.raises(ConfigError, match="would misalign the maps"):
            run(tiny_model("vbll"), image, *steps)


def test_a_nested_rotation_is_refused():
    with pytest.raises(ConfigError, match="has RandomRotate"):
        ImagePipeline(config(dict(type="RandomApply", transforms=[dict(type="RandomRotate", prob=1, degree=9)])))


def test_the_metric_refuses_a_plain_models_stretched_labels(image):
    sample = as_in_a_test_run(tiny_model(None), image, PAD).to_dict()
    metric = UncertaintyMetric()
    metric.dataset_meta = META["dataset_meta"]
    with pytest.raises(ConfigError, match="does not undo"):
        metric.process({}, [sample | dict(gt_sem_seg=sample["pred_sem_seg"])])


def test_native_size_keeps_resize_to_multiple(image):
    loaded = LoadedModel(tiny_model(None), config(HALVE, STRETCH), META, PredictOptions(native_size=True))
    assert loaded.prepare(loaded.open_image(image))[0].size == (96, 160)
