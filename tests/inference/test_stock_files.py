"""Checkpoints and configs as mmseg's users have them."""

import numpy as np
import pytest
import torch
from helpers import predicted
from mmengine import Config
from mmseg.utils import get_classes

from mmseg_vbll.fitting.bayesian_config import bayesian_config
from mmseg_vbll.inference.class_names import dataset_meta_of
from mmseg_vbll.inference.loading import read_checkpoint, read_config
from mmseg_vbll.inference.model import LoadedModel

NAMES = tuple(f"thing {index}" for index in range(11))
COLOURS = np.arange(33).reshape(11, 3)

LAZY = """
from mmcv.transforms import LoadImageFromFile
from mmseg.datasets import CityscapesDataset, PackSegInputs
from mmseg.evaluation import IoUMetric
from mmseg.models import EncoderDecoder, MixVisionTransformer, SegformerHead
from torch.nn import BatchNorm2d as BN
from torch.optim import AdamW
default_scope = None
"""
SETTINGS = """
model = dict(
    type=<EncoderDecoder>,
    backbone=dict(type=<MixVisionTransformer>),
    decode_head=dict(type=<SegformerHead>, num_classes=19, norm_cfg=dict(type=<BN>)),
)
test_pipeline = [dict(type=<LoadImageFromFile>), dict(type=<PackSegInputs>)]
val_dataloader = dict(dataset=dict(type=<CityscapesDataset>, pipeline=test_pipeline))
val_evaluator = dict(type=<IoUMetric>, iou_metrics=("mIoU",))
optim_wrapper = dict(optimizer=dict(type=<AdamW>, lr=0.1))
"""


def test_an_mmseg_0x_checkpoint_gives_its_names_colours_and_predictions(trained_stock, data_root, tmp_path):
    state = torch.load(trained_stock.checkpoint, weights_only=True)["state_dict"]
    text = "img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)\n"
    meta = dict(CLASSES=NAMES, PALETTE=COLOURS, config=text, hook_msgs=dict(best_score=np.float64(0.7)), iter=9)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1).state_dict()
    saved = dict(meta=meta, state_dict=state, optimizer=optimizer)
    torch.save(saved, tmp_path / "old.pth", _use_new_zipfile_serialization=False)

    old, new = (
        LoadedModel.load(trained_stock.config, p) for p in (tmp_path / "old.pth", trained_stock.checkpoint)
    )
    assert (old.classes, old.dataset_meta["palette"]) == (list(NAMES), COLOURS.tolist())
    assert torch.equal(*(predicted(model, data_root / "test/0.png").tensors["logits"] for model in (old, new)))


@pytest.mark.parametrize(
    ("saved", "dataset", "count", "names"),
    [
        (dict(meta=dict(CLASSES=NAMES, PALETTE=None)), None, 11, NAMES),
        (dict(meta=dict(CLASSES=None, PALETTE=None)), dict(type="PascalVOCDataset"), 21, get_classes("voc")),
        ({}, dict(type="BaseSegDataset", metainfo=dict(classes=NAMES)), 11, NAMES),
        (dict(meta={}), None, 19, [f"class_{index}" for index in range(19)]),
        ({}, dict(type="CityscapesDataset"), 3, ["class_0", "class_1", "class_2"]),
    ],
)
def test_missing_names_and_colours_are_filled_in(saved, dataset, count, names, tmp_path):
    torch.save(saved, tmp_path / "model.pth")
    meta = read_checkpoint(tmp_path / "model.pth")["meta"]
    found = dataset_meta_of(Config(dict(test_dataloader=dict(dataset=dataset))), meta, count, "model.pth")
    assert list(found["classes"]) == list(names) and len({*map(tuple, found["palette"])}) == count


def test_a_pure_python_config_is_fitted_as_its_text_form_is(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY + SETTINGS.replace("<", "").replace(">", ""))
    (tmp_path / "text.py").write_text("default_scope = 'mmseg'" + SETTINGS.replace("<", "'").replace(">", "'"))
    lazy, text = (bayesian_config(read_config(tmp_path / name), "vbll", False) for name in ("lazy.py", "text.py"))
    assert lazy.val_evaluator.type == "UncertaintyMetric" and lazy.to_dict() == text.to_dict()


def test_a_byte_order_mark_is_skipped_in_a_config_and_its_base(tmp_path):
    (tmp_path / "base.py").write_text("name = 'é'\n", encoding="utf-8-sig")
    (tmp_path / "config.py").write_text("_base_ = 'base.py'\nsize = 3\n", encoding="utf-8-sig")
    assert read_config(tmp_path / "config.py").to_dict() == dict(name="é", size=3)
    with pytest.raises(SyntaxError):
        Config.fromfile(tmp_path / "config.py")
