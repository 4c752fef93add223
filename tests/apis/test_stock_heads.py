"""`fit` on every class of decode head that mmseg registers."""

import re

import numpy as np
import pytest
import torch
from helpers import REPO, tiny_config, unformatted_config
from mmengine import Config
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from mmseg.models.decode_heads import cc_head, psa_head
from mmseg.registry import MODELS
from PIL import Image
from torch import nn

from mmseg_vbll import apis
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting import last_layer
from mmseg_vbll.fitting.bayesian_config import bayesian_config, bayesian_weights

WIDTHS = [8, 16, 40, 64]
ONE = dict(in_channels=16, in_index=1, channels=8, num_classes=11, norm_cfg=dict(type="BN"))
ALL = ONE | dict(in_channels=WIDTHS, in_index=[0, 1, 2, 3])
UPDATOR = dict(type="KernelUpdator", in_channels=8, feat_channels=8)
UPDATE = dict(type="KernelUpdateHead", in_channels=8, out_channels=8, num_heads=1, feedforward_channels=8)
UPDATE |= dict(num_classes=11, kernel_updator_cfg=UPDATOR, feat_transform_cfg=dict(act_cfg=None, kernel_size=1))
# A head that is not listed takes ONE.
SETTINGS = dict(
    ANNHead=ONE | dict(in_channels=[16, 16], in_index=[1, 1], project_channels=4),
    DAHead=ONE | dict(pam_channels=4),
    DepthwiseSeparableASPPHead=ONE | dict(c1_in_channels=8, c1_channels=4),
    DPTHead=ALL
    | dict(in_channels=[8] * 4, embed_dims=8, post_process_channels=[4] * 4, input_transform="multiple_select"),
    EMAHead=ONE | dict(ema_channels=8, num_bases=4, num_stages=2),
    EncHead=ALL | dict(num_codes=4),
    FPNHead=ALL | dict(feature_strides=[4, 8, 16, 32]),
    ISAHead=ONE | dict(isa_channels=4),
    IterativeDecodeHead=dict(
        num_stages=2, kernel_generate_head=ALL | dict(type="UPerHead"), kernel_update_head=[UPDATE] * 2
    ),
    LightHamHead=ALL | dict(ham_channels=8, ham_kwargs=dict(MD_R=4)),
    LRASPPHead=ONE | dict(in_channels=WIDTHS[:3], in_index=[0, 1, 2], input_transform="multiple_select"),
    OCRHead=ONE | dict(ocr_channels=4),
    PointHead=ALL,
    PSAHead=ONE | dict(mask_size=(4, 4), compact=True),
    SegformerHead=ALL,
    SegmenterMaskTransformerHead=ONE | dict(num_layers=1, num_heads=1, embed_dims=8, norm_cfg=dict(type="LN")),
    SETRMLAHead=ONE | dict(in_channels=[16, 16], in_index=[1, 1], mla_channels=4),
    UPerHead=ALL,
)
# Heads that only run in a segmentor of their own.
SEGMENTORS = dict(SideAdapterCLIPHead="MultimodalEncoderDecoder", VPDDepthHead="DepthEstimator")
HEADS = sorted(
    name
    for name, kind in MODELS.module_dict.items()
    # KernelUpdateHead is a part of K-Net's head.
    if kind.__module__.startswith("mmseg.models.decode_heads")
    and name.endswith("Head")
    and kind is not MODELS.get(UPDATE["type"])
)


@MODELS.register_module(force=True)
class GivenLevels(nn.Identity):
    """A backbone whose input is its feature maps."""


def stock_settings(name, **changes):
    head = dict(SETTINGS.get(name, ONE), type=name, **changes)
    if name in ("OCRHead", "PointHead"):
        return dict(type="CascadeEncoderDecoder", num_stages=2, decode_head=[ONE | dict(type="FCNHead"), head])
    return dict(type=SEGMENTORS.get(name, "EncoderDecoder"), decode_head=head)


def levels_for(name):
    if name == "DPTHead":
        return [[torch.randn(2, 8, 4, 4), torch.randn(2, 8)] for _ in range(4)]
    # LRASPPHead pools over 49×49.
    side = 200 if name == "LRASPPHead" else 16
    levels = [torch.randn(2, width, side >> index, side >> index) for index, width in enumerate(WIDTHS)]
    return levels[1] if name in ("DDRHead", "PIDHead") else levels


def convert(name, **changes):
    """The stock model with random weights, and its Bayesian form before fitting."""
    stock_cfg = Config(dict(model=stock_settings(name, **changes) | dict(backbone=dict(type="GivenLevels"))))
    ours = MODELS.build(bayesian_config(stock_cfg, "het-vbll", False).model).eval()
    stock = MODELS.build(stock_cfg.model).eval()
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    state = bayesian_weights(stock.state_dict(), stock_cfg.model.decode_head, ours.decode_head)
    missing, unexpected = ours.load_state_dict(state, strict=False)
    assert not unexpected and all(key.split(".")[1] in ("posterior", "novelty") for key in missing)
    return stock, ours


def manual_table():
    """Each head class in docs/models.md, and whether that says that it works."""
    page = (REPO / "docs/models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*Head`.*?) \| (Yes|No)\b", page, re.M)
    return {name: works == "Yes" for names, works in rows for name in re.findall(r"`(\w+Head)`", names)}


def test_the_manual_lists_every_head():
    assert sorted(manual_table()) == HEADS


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_a_head_keeps_its_logits_or_is_refused_as_the_manual_says(name, monkeypatch):
    # mmcv-lite lacks these two operators. Neither is near the last layer.
    monkeypatch.setattr(cc_head, "CrissCrossAttention", nn.Identity)
    monkeypatch.setattr(psa_head, "PSAMask", nn.Identity)
    if not manual_table()[name]:
        with pytest.raises(ConfigError, match=SEGMENTORS.get(name, name)):
            convert(name)
        return
    (stock, ours), levels, metas = convert(name), levels_for(name), [dict(img_shape=(32, 32))] * 2
    logits = []
    for model in (stock, ours):
        # LightHamHead draws random bases.
        torch.manual_seed(1)
        logits.append(model.encode_decode(levels, metas))
    assert logits[0].std((2, 3)).min() > 0
    torch.testing.assert_close(logits[1], logits[0])
    head = ours.decode_head
    assert [level.shape[1] for level in head.levels(levels)] == head.novelty.widths[1:]


@torch.no_grad()
def test_a_one_channel_cascade_keeps_its_threshold():
    stock, ours = convert("OCRHead", num_classes=2, out_channels=1, threshold=0.4)
    levels = levels_for("OCRHead")
    background, foreground = ours.decode_head(levels).unbind(1)
    torch.testing.assert_close(foreground - background, stock(levels)[:, 0] - torch.tensor(0.4).logit())


def fit_tiny(name, data_root, folder, monkeypatch):
    monkeypatch.setattr(last_layer, "_STEPS", 10)
    monkeypatch.setattr(last_layer, "_BATCH", 256)
    cfg = tiny_config(data_root, folder, None, val_cfg=None, val_dataloader=None, val_evaluator=None)
    del cfg.model["decode_head"]
    cfg.model.update(stock_settings(name))
    cfg.train_dataloader.dataset.indices = 2
    cfg.dump(folder / "stock.py")
    stock = MODELS.build(cfg.model)
    for module in stock.modules():
        module.momentum = 1.0
    stock(torch.randn(4, 3, 48, 64))
    meta = dict(dataset_meta=dict(classes=["a"], palette=[[0, 0, 0]]))
    torch.save(dict(state_dict=stock.state_dict(), meta=meta), folder / "stock.pth")
    return apis.fit(folder / "stock.py", folder / "stock.pth", folder / "fitted", keep_labels=True)


@pytest.mark.parametrize(
    "name", ["OCRHead", "DAHead", "EncHead", "IterativeDecodeHead", "SegmenterMaskTransformerHead"]
)
def test_fit_then_predict_gives_the_stock_labels_and_maps(name, data_root, tmp_path, monkeypatch):
    result, image = fit_tiny(name, data_root, tmp_path, monkeypatch), data_root / "test/0.png"
    apis.predict(result.config, result.checkpoint, image, tmp_path / "run", outputs=["labels", "maps"])
    stock = init_model(str(tmp_path / "stock.py"), str(tmp_path / "stock.pth"), device="cpu")
    expected = inference_model(stock, str(image)).pred_sem_seg.data[0].numpy()
    assert len(np.unique(expected)) > 1
    assert np.array_equal(np.array(Image.open(tmp_path / "run/labels/0.png")), expected)
    with np.load(tmp_path / "run/maps/0.npz") as maps:
        assert maps["epistemic"].min() > 0 and maps["novelty"].std() > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["OCRHead", "IterativeDecodeHead", "SegmenterMaskTransformerHead"])
def test_a_fitted_head_trains_on_unless_its_own_objective_would_be_lost(name, data_root, tmp_path, monkeypatch):
    result = fit_tiny(name, data_root, tmp_path, monkeypatch)

    def train(frozen):
        cfg = unformatted_config(result.config)
        cfg.merge_from_dict({"work_dir": str(tmp_path / f"{frozen}"), "model.freeze_features": frozen})
        return Runner.from_cfg(cfg).train().decode_head.conv_seg.weight.cpu()

    fitted = torch.load(result.checkpoint, weights_only=True)["state_dict"]["decode_head.conv_seg.weight"]
    if name != "SegmenterMaskTransformerHead":
        with pytest.raises(ConfigError, match="objective of its own"):
            train(frozen=False)
    assert 0 < (train(frozen=name != "SegmenterMaskTransformerHead") - fitted).abs().max() < 0.1
