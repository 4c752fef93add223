import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import NO_VAL, STOCK_HEADS, blocky_pair, save_image, table_of, tiny_config, unformatted_config
from mmengine import Config
from mmengine.runner import Runner
from mmseg.apis import inference_model, init_model
from mmseg.registry import MODELS, TRANSFORMS
from PIL import Image
from torch.nn.functional import binary_cross_entropy

from mmseg_vbll.apis import Inferencer, fit, predict
from mmseg_vbll.cli import main
from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.fitting import last_layer, trained_network
from mmseg_vbll.fitting.initial_model import FitOptions, load_initial_model
from mmseg_vbll.inference.loading import build_model, remove_downloads
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.scorers import held_out_of

TIMM = dict(_delete_=True, type="TIMMBackbone", model_name="resnet10t", pretrained=True, out_indices=(1, 2, 3, 4))


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(last_layer, "_STEPS", 10)
    monkeypatch.setattr(last_layer, "_BATCH", 512)
    monkeypatch.setattr(trained_network, "_VAL_VALUES", 16 * 1500)


@pytest.fixture
def stock(data_root, tmp_path):
    """Makes a stock config, and a checkpoint of random weights whose labels vary."""

    def make(**options):
        cfg = tiny_config(data_root, tmp_path, None, **options)
        cfg.dump(tmp_path / "stock.py")
        model = build_model(cfg).train()
        model.decode_head.conv_seg.weight.data.normal_(0, 1)
        for module in model.modules():
            module.momentum = 1.0
        model(torch.randn(2, 3, 48, 64))
        meta = dict(dataset_meta=dict(classes=["a"], palette=[[0, 0, 0]]))
        torch.save(dict(state_dict=model.state_dict(), meta=meta), tmp_path / "stock.pth")
        return tmp_path / "stock.py", tmp_path / "stock.pth"

    return make


def infer(config, checkpoint, image):
    cfg = unformatted_config(config)
    remove_downloads(cfg.model)
    return inference_model(init_model(cfg, str(checkpoint), device="cpu"), str(image))


@pytest.mark.parametrize("name", ["SegformerHead", *STOCK_HEADS, "timm"])
def test_any_head_keeps_its_labels_and_gains_maps(name, stock, data_root, tmp_path):
    options = {"model.auxiliary_head": dict(STOCK_HEADS["FCNHead"], type="FCNHead"), **NO_VAL}
    if name == "timm":
        options = {"model.backbone": TIMM, "model.decode_head.in_channels": [64, 128, 256, 512], **NO_VAL}
    elif name in STOCK_HEADS:
        options["model.decode_head"] = dict(STOCK_HEADS[name], type=name, _delete_=True)
    files = stock(**options)
    result = fit(*files, tmp_path / "out", keep_labels=True)
    before, after = (
        infer(*pair, data_root / "test/0.png") for pair in (files, (result.config, result.checkpoint))
    )
    assert len(before.pred_sem_seg.data.unique()) > 1
    assert torch.equal(before.pred_sem_seg.data, after.pred_sem_seg.data)
    assert after.epistemic_entropy.data.min() > 0 and after.novelty.data.std() > 0
    assert (result.split, result.effective_pixels) == ("train", 1000) and "unknown" not in after


def test_a_one_channel_head_keeps_its_threshold(stock, tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for kind, values in zip(("", "annot"), blocky_pair(rng, range(2)), strict=True):
            save_image(values, tmp_path / f"two/{split}{kind}/0.png")
    dataset = dict(data_root=str(tmp_path / "two"), metainfo=dict(classes=["sky", "building"]))
    head = dict(num_classes=2, out_channels=1, threshold=0.4)
    files = stock(**{"model.decode_head": head, "train_dataloader.dataset": dataset}, **NO_VAL)
    saved = torch.load(files[1])
    logits = infer(*files, tmp_path / "two/test/0.png").seg_logits.data.logit()
    saved["state_dict"]["decode_head.conv_seg.bias"] -= logits.median()
    torch.save(saved, files[1])
    result = fit(*files, tmp_path / "out", keep_labels=True)
    before, after = (
        infer(*pair, tmp_path / "two/test/0.png") for pair in (files, (result.config, result.checkpoint))
    )
    assert 0.52 < before.pred_sem_seg.data.mean() < 0.99
    assert torch.equal(before.pred_sem_seg.data.long(), after.pred_sem_seg.data)
    probs = infer(*files, tmp_path / "two/train/0.png").seg_logits.data[0]
    labels = torch.tensor(np.array(Image.open(tmp_path / "two/trainannot/0.png"))).float()
    assert result.before.nll == pytest.approx(float(binary_cross_entropy(probs, labels)), rel=0.01)


def test_a_configs_own_steps_and_settings_carry_over(stock, data_root, tmp_path):
    @TRANSFORMS.register_module(force=True)
    class Relabel:
        def __call__(self, results):
            results["gt_seg_map"][results["gt_seg_map"] == 3] = 77
            return results

    steps = [dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "Relabel", "PackSegInputs")]
    options = {"test_dataloader.dataset.pipeline": steps, "default_scope": None, **NO_VAL}
    files = stock(**options)
    with pytest.raises(DataError, match="holds label 77"):
        fit(*files, tmp_path / "out")
    with files[0].open("a") as config:
        config.write("\nval_evaluator = dict(type='UncertaintyMetric', unknown_ids=[77])\n")
        config.write("test_evaluator = [dict(type='mmseg.IoUMetric')]\nlimit = float('inf')\n")
    cfg = Config.fromfile(fit(*files, tmp_path / "out").config)
    assert (cfg.test_evaluator[0].type, cfg.limit) == ("UncertaintyMetric", math.inf)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fit_calibrates_and_its_printed_scores_are_those_of_a_real_test(
    learned, data_root, tmp_path, monkeypatch, device
):
    monkeypatch.setattr(last_layer, "_STEPS", 60)
    monkeypatch.setattr(trained_network, "_VAL_VALUES", 2**26)
    saved = torch.load(learned.checkpoint)
    for name in ("weight", "bias"):
        saved["state_dict"][f"decode_head.conv_seg.{name}"] *= 4
    torch.save(saved["state_dict"], tmp_path / "overconfident.pth")
    result = fit(learned.config, tmp_path / "overconfident.pth", tmp_path / "out", device=device)
    assert result.after.nll < 0.8 * result.before.nll and result.after.ece < result.before.ece
    assert result.after.miou > result.before.miou - 0.3

    cfg = unformatted_config(result.config)
    cfg.merge_from_dict({"work_dir": str(tmp_path), "visualizer.name": str(tmp_path)})
    cfg.default_hooks.uncertainty.val_images = 0
    metrics = Runner.from_cfg(cfg).val()
    assert metrics["mIoU"] == pytest.approx(result.after.miou, abs=1)
    assert (metrics["NLL"], metrics["ECE"]) == pytest.approx((result.after.nll, result.after.ece), abs=0.02)

    # Stripes are in no training image.
    image = np.array(Image.open(cfg.test_dataloader.dataset.data_root + "/test/0.png"))
    image[:, 32:] = 255 * (np.arange(32) % 2)[:, None]
    save_image(image, tmp_path / "striped.png")
    predict(result.config, result.checkpoint, tmp_path / "striped.png", tmp_path / "maps", outputs=["maps"])
    novelty = np.load(tmp_path / "maps/maps/striped.npz")["novelty"]
    assert novelty[:, 40:].mean() > novelty[:, :24].mean() + 1

    held_out = held_out_of(LoadedModel.load(result.config, result.checkpoint).model)
    lacking = sum(~np.isin(range(11), Image.open(path)) for path in (data_root / "valannot").iterdir())
    assert held_out.absent == pytest.approx((lacking + 0.5) / 4)
    assert not predict(result.config, result.checkpoint, data_root / "val", tmp_path / "val", outputs=[]).warnings
    rows = table_of(tmp_path / "val").values()
    assert {row["unfamiliar"] for row in rows} == {"false"}
    assert sorted(float(row["unfamiliarity"]) for row in rows) == pytest.approx(
        sorted(held_out.unfamiliarity), abs=0.03
    )


@pytest.mark.parametrize("scale_only", [True, False])
def test_the_mean_is_free_only_where_that_beats_rescaling(scale_only, learned, tmp_path, monkeypatch):
    saved = torch.load(learned.checkpoint)
    if scale_only:
        # The free mean learns from scrambled labels.
        def fit_layer(head, sample, size, only_scale):
            sample = sample if only_scale else replace(sample, labels=sample.labels.flip(0))
            last_layer.fit_last_layer(head, sample, size, only_scale)

        monkeypatch.setattr("mmseg_vbll.fitting.model_selection.fit_last_layer", fit_layer)
    else:
        saved["state_dict"]["decode_head.conv_seg.bias"][0] += 4
    torch.save(saved["state_dict"], tmp_path / "stock.pth")
    result = fit(learned.config, tmp_path / "stock.pth", tmp_path / "out")
    assert result.scale_only == scale_only
    assert (result.after.miou > result.before.miou + 1) != scale_only


@pytest.mark.parametrize("flags", [["--variant", "vbll"], ["--variant", "t-vbll"], ["--marginal"]])
def test_the_command_reports_scores_that_are_no_worse(flags, learned, data_root, tmp_path, monkeypatch, capsys):
    def ruin(head, *_):
        head.conv_seg.weight.data.normal_()

    monkeypatch.setattr(trained_network, "_TRAIN_VALUES", 16 * 600)
    monkeypatch.setattr(trained_network, "_VAL_VALUES", 16 * 600)
    if ruined := flags == ["--marginal"]:
        monkeypatch.setattr("mmseg_vbll.fitting.model_selection.fit_last_layer", ruin)
    assert main(["fit", str(learned.config), str(learned.checkpoint), "--out", str(tmp_path), *flags]) == 0
    printed = capsys.readouterr().out
    miou, nll = ([float(value) for value in printed.split(name)[1].split()[:2]] for name in ("mIoU", "NLL"))
    assert nll[1] <= nll[0] and miou[1] >= miou[0] - 0.1
    assert ("MarginalBoundLoss" in (tmp_path / "config.py").read_text()) == ruined
    if ruined:
        pairs = (learned.config, learned.checkpoint), (tmp_path / "config.py", tmp_path / "model.pth")
        before, after = (Inferencer(*pair)(data_root / "test/0.png")["labels"] for pair in pairs)
        assert np.array_equal(before, after)


def test_copies_of_training_images_do_not_scale_unknown(trained, data_root, tmp_path):
    root = shutil.copytree(data_root, tmp_path / "data")
    for kind in ("", "annot"):
        shutil.copytree(root / f"train{kind}", root / f"val{kind}", dirs_exist_ok=True)
    cfg = tiny_config(root, tmp_path / "work", **{"train_cfg.max_iters": 1})
    cfg.dump(tmp_path / "leaky.py")
    result = fit(tmp_path / "leaky.py", trained.checkpoint, tmp_path / "out")
    Runner.from_cfg(cfg).train()
    for checkpoint in (trained.checkpoint, result.checkpoint, tmp_path / "work/iter_1.pth"):
        maps = Inferencer(trained.config, checkpoint)(root / "test/0.png")
        assert ("unknown" in maps) == (checkpoint == trained.checkpoint)


@pytest.mark.parametrize("strokes", [True, False])
def test_strokes_give_no_scores_and_the_false_alarm_rate_of_whole_images(strokes, trained, data_root, tmp_path):
    """Otherwise the masks are whole on a third of each image, as beside a region with no data."""
    root, kept = shutil.copytree(data_root, tmp_path / "data"), np.zeros((48, 64), bool)
    kept[np.s_[4:16:8, 4::8] if strokes else np.s_[:16]] = True
    for path in root.glob("*annot/*"):
        save_image(np.where(kept, Image.open(path), np.uint8(11)), path)
    metainfo = {"train_dataloader.dataset.metainfo": dict(background=3)}
    tiny_config(root, tmp_path, **metainfo).dump(tmp_path / "mine.py")
    result = fit(tmp_path / "mine.py", trained.checkpoint, tmp_path / "out")
    assert (result.before is None, result.after is None) == (strokes, strokes)
    saved = torch.load(result.checkpoint, weights_only=True)
    assert saved["meta"]["dataset_meta"]["background"] == 3
    assert (saved["state_dict"]["scorers.FamiliarityScorer.absent"] == 0.5).all() == strokes
    if strokes:
        maps = Inferencer(result.config, result.checkpoint)(sorted((root / "val").iterdir()))
        assert np.mean([own["unknown"] > 1 for own in maps]) == pytest.approx(0.1, abs=0.02)


def test_a_subclass_or_a_scoped_name_is_recognised_as_bayesian(trained, tmp_path):
    MODELS.register_module("Mine", force=True, module=type("Mine", (UncertaintyEncoderDecoder,), {}))
    for name in ("Mine", "mmseg.UncertaintyEncoderDecoder"):
        cfg = unformatted_config(trained.config)
        cfg.model.type = name
        cfg.dump(tmp_path / "mine.py")
        initial = load_initial_model(
            tmp_path / "mine.py", trained.checkpoint, FitOptions("het-vbll", False, False, None)
        )
        assert initial.stock_head is None and isinstance(initial.model, UncertaintyEncoderDecoder)


def test_nothing_is_replaced_unasked_or_by_a_second_fit_at_once(stock, tmp_path, monkeypatch):
    files, out = stock(**NO_VAL), tmp_path / "out"
    out.mkdir()
    (out / "config.py").write_text("mine")
    with pytest.raises(DataError, match="is not from"):
        fit(*files, out, overwrite=True)
    (out / "config.py").unlink()
    save = torch.save

    def start_another(*arguments):
        with pytest.raises(DataError, match="Another run is writing"):
            fit(*files, out, overwrite=True)
        save(*arguments)

    monkeypatch.setattr(torch, "save", start_another)
    fit(*files, out)
    with pytest.raises(DataError, match="--overwrite"):
        fit(*files, out)


def test_what_cannot_be_fitted_is_refused(trained, trained_stock, data_root, tmp_path):
    with pytest.raises(CheckpointError, match="Bayesian already"):
        fit(trained_stock.config, trained.checkpoint, tmp_path)
    for options, error, message in [
        ({"model.type": "CascadeEncoderDecoder"}, ConfigError, "model.type='EncoderDecoder'"),
        ({"model.decode_head.channels": 8}, CheckpointError, "does not fit the config"),
        ({"train_dataloader": None}, ConfigError, "no train_dataloader"),
        ({"val_dataloader.dataset.data_root": "absent"}, DataError, "absent.* does not exist"),
        ({"train_dataloader.dataset.metainfo": dict(classes=["sky"])}, ConfigError, "1 classes and its model 11"),
        ({"train_dataloader.dataset.data_prefix.seg_map_path": "valannot"}, DataError, r"3\.png has no mask"),
    ]:
        tiny_config(data_root, tmp_path, None, **options).dump(tmp_path / "changed.py")
        with pytest.raises(error, match=message):
            fit(tmp_path / "changed.py", trained_stock.checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()
