"""`fit --second-opinion`, and `fit` on a frozen backbone with no checkpoint."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from dinov2_helpers import short_fits
from folder_helpers import init, train, write_pairs
from graph_helpers import assert_same_as_torch, random_images
from helpers import SHARED, load_model, table_of, tiny_config, unformatted_config
from mmengine import Config
from mmengine.runner import Runner
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.errors import CheckpointError, ConfigError, DataError
from mmseg_vbll.fitting import frozen_network
from mmseg_vbll.inference.loading import build_model
from mmseg_vbll.models import UncertaintyEncoderDecoder


@pytest.fixture(autouse=True)
def _short_fits():
    with short_fits():
        yield


@pytest.fixture(scope="module")
def pooled(learned, tiny_dinov2, tmp_path_factory):
    """Fitted from a stock checkpoint. The folder of the frozen network is gone."""
    folder = tmp_path_factory.mktemp("pooled")
    source = shutil.copytree(tiny_dinov2.folder, folder / "source")
    with short_fits():
        result = apis.fit(learned.config, learned.checkpoint, folder, second_opinion=source)
    shutil.rmtree(source)
    return result


def members(model, images):
    """Each network's own prediction, as a plain UncertaintyEncoderDecoder."""
    first = UncertaintyEncoderDecoder.__new__(UncertaintyEncoderDecoder)
    first.__dict__.update(model.__dict__)
    first.ready_scorers = lambda: [model.scorers["NoveltyScorer"]]
    return first.predict(images)[0], model.second_opinion.predict(images)[0]


def entropy(probs):
    return torch.distributions.Categorical(probs.movedim(0, -1)).entropy()[None]


@pytest.mark.parametrize("slide", [False, True])
def test_the_maps_are_those_of_the_mixture(pooled, slide):
    model, images = load_model(pooled.config, pooled.checkpoint, "cpu"), torch.randn(1, 3, 50, 90)
    if slide:
        model.test_cfg = dict(mode="slide", crop_size=(40, 40), stride=(30, 30))
        model.second_opinion.test_cfg = dict(mode="slide", crop_size=(35, 56), stride=(20, 42))
    model.second_weight, model.temperature, model.raw_posterior = 0.3, 1, True
    (mixture,), (first, second) = model.predict(images), members(model, images)
    probs = 0.7 * first.seg_logits.data.exp() + 0.3 * second.seg_logits.data.exp()
    aleatoric = 0.7 * first.aleatoric_entropy.data + 0.3 * second.aleatoric_entropy.data
    torch.testing.assert_close(mixture.seg_logits.data.exp(), probs)
    torch.testing.assert_close(mixture.aleatoric_entropy.data, aleatoric, atol=1e-4, rtol=0)
    torch.testing.assert_close(mixture.epistemic_entropy.data, entropy(probs) - aleatoric, atol=1e-4, rtol=0)
    assert torch.equal(mixture.novelty.data, first.novelty.data)

    model.temperature = 0.5
    torch.testing.assert_close(model.predict(images)[0].seg_logits.data.exp(), probs**2 / (probs**2).sum(0))
    model.temperature = 1

    assert not torch.equal(mixture.pred_sem_seg.data, first.pred_sem_seg.data)
    model.keep_first_labels = True
    (kept,) = model.predict(images)
    assert torch.equal(kept.pred_sem_seg.data, first.pred_sem_seg.data)
    assert torch.equal(kept.total_entropy.data, mixture.total_entropy.data)


def scores_of(result, tmp_path, tta=False, **options):
    cfg = unformatted_config(result.config)
    cfg.merge_from_dict({"work_dir": str(tmp_path), "visualizer.name": str(tmp_path), **options})
    if tta:
        cfg.test_dataloader.dataset.pipeline = cfg.tta_pipeline
        cfg.model = dict(cfg.tta_model, module=cfg.model)
    return Runner.from_cfg(cfg).test()


def test_the_weight_and_the_scale_of_unknown_hold_on_val(pooled, data_root):
    model = load_model(pooled.config, pooled.checkpoint, "cpu")
    inferencer, paths = apis.Inferencer(pooled.config, pooled.checkpoint), sorted((data_root / "val").iterdir())
    masks = np.stack([Image.open(data_root / "valannot" / path.name) for path in paths])
    maps = inferencer(paths, probs=True)
    assert (np.stack([own["unknown"] for own in maps])[masks != 11] > 1).mean() == pytest.approx(0.1, abs=0.02)
    probs = np.take_along_axis(np.stack([own["probs"] for own in maps]), masks[:, None].clip(max=10), 1)[:, 0]
    assert -np.log(probs[masks != 11]).mean() == pytest.approx(pooled.after.nll, rel=0.05)
    assert pooled.after.nll < pooled.before.nll and model.second_weight == pooled.second_weight != 0.5


@pytest.mark.parametrize("tta", [False, True])
def test_the_runner_tests_it_and_the_hook_writes_its_maps(pooled, tmp_path, tta):
    options = {"default_hooks.uncertainty": dict(out_dir=str(tmp_path / "maps"), test_images=1)}
    metrics = scores_of(pooled, tmp_path, tta, **options)
    assert metrics["mIoU"] > 50 and 0 < metrics["unknown.error_AUROC"] < 1
    assert {*np.load(tmp_path / "maps/test/maps/0.npz")} == {
        "total",
        "aleatoric",
        "epistemic",
        "confidence",
        "novelty",
        "unknown",
    }


def test_predict_takes_it_and_train_does_not(pooled, data_root, tmp_path):
    apis.predict(pooled.config, pooled.checkpoint, data_root / "test", tmp_path, outputs=["maps"], bfloat16=True)
    assert float(table_of(tmp_path)["'0"]["mean_unknown"]) > 0
    with pytest.raises(ConfigError, match="cannot be trained further"):
        load_model(pooled.config, pooled.checkpoint, "cpu").loss(None, None)
    with pytest.raises(ConfigError, match="has two"):
        apis.fit(pooled.config, pooled.checkpoint, tmp_path / "again", second_opinion=True)


def test_its_checkpoint_does_not_load_as_one_network(pooled, tmp_path):
    cfg = unformatted_config(pooled.config)
    cfg.model = {k: v for k, v in cfg.model.items() if not k.startswith(("second_", "keep_first", "temperature"))}
    cfg.model.type = "UncertaintyEncoderDecoder"
    cfg.dump(tmp_path / "one.py")
    with pytest.raises(CheckpointError, match="second_opinion"):
        load_model(tmp_path / "one.py", pooled.checkpoint, "cpu")


def test_a_bayesian_model_with_no_val_keeps_its_labels(trained, tiny_dinov2, data_root, tmp_path, capsys):
    cfg = unformatted_config(trained.config)
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.dump(tmp_path / "no_val.py")
    files, out = [str(tmp_path / "no_val.py"), str(trained.checkpoint)], tmp_path / "out"
    assert (
        main(["fit", *files, "--out", str(out), "--keep-labels", "--second-opinion", str(tiny_dinov2.folder)]) == 0
    )
    printed = capsys.readouterr()
    assert "weight of 0.50" in printed.out and "no `unknown` map" in printed.err
    before, after = (
        apis.Inferencer(*pair)(data_root / "test/0.png")
        for pair in (files, (out / "config.py", out / "model.pth"))
    )
    assert np.array_equal(before["labels"], after["labels"]) and before.keys() - after.keys() == {"unknown"}
    assert after["epistemic"].mean() > 2 * before["epistemic"].mean()


def test_a_second_opinion_that_only_hurts_leaves_the_first_as_good(learned, tiny_dinov2, tmp_path, monkeypatch):
    def learn_wrong_labels(trainings, sample, *arguments):
        train_decoders(trainings, replace(sample, labels=(sample.labels + 1) % 11), *arguments)

    train_decoders = frozen_network.train_decoders
    monkeypatch.setattr(frozen_network, "train_decoders", learn_wrong_labels)
    monkeypatch.setattr(frozen_network, "_REGULARISATIONS", frozen_network._REGULARISATIONS[:1])
    for name in ("trained_network._TRAIN_VALUES", "frozen_network._PIXEL_VALUES"):
        monkeypatch.setattr(f"mmseg_vbll.fitting.{name}", 2**15)
    result = apis.fit(learned.config, learned.checkpoint, tmp_path, second_opinion=tiny_dinov2.folder)
    assert result.after.nll < result.before.nll + 1e-4 and result.after.miou > result.before.miou - 0.1
    assert Config.fromfile(result.config).model.second_weight == result.second_weight < 0.05


def test_fit_gives_a_bayesian_model_unknown_and_changes_nothing_else(trained, data_root, tmp_path):
    saved = torch.load(trained.checkpoint, weights_only=True)
    saved["state_dict"] = {k: v for k, v in saved["state_dict"].items() if not k.startswith("scorers.")}
    torch.save(saved, tmp_path / "older.pth")
    # The checkpoint may come after a flag.
    assert main(["fit", str(trained.config), "--out", str(tmp_path / "out"), str(tmp_path / "older.pth")]) == 0
    pairs = (trained.config, tmp_path / "older.pth"), (tmp_path / "out/config.py", tmp_path / "out/model.pth")
    before, after = (apis.Inferencer(*pair)(data_root / "test/0.png") for pair in pairs)
    assert after.keys() - before.keys() == {"unknown"}
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_a_frozen_backbone_needs_no_checkpoint(tiny_dinov2, tmp_path, capsys):
    masks, config = write_pairs(tmp_path / "data", count=6), str(tmp_path / "few.py")
    assert main(["init", str(tmp_path / "data"), "--out", config, "--backbone", str(tiny_dinov2.folder)]) == 0
    assert "mmseg-vbll fit" in capsys.readouterr().out
    assert main(["fit", config, "--out", str(tmp_path / "out")]) == 0
    assert "cross-validated" in capsys.readouterr().out
    assert str(tiny_dinov2.folder) not in (tmp_path / "out/config.py").read_text()
    maps = apis.Inferencer(tmp_path / "out/config.py", tmp_path / "out/model.pth")(tmp_path / "data/images/n0.png")
    assert maps.keys() == {"labels", "total", "aleatoric", "epistemic", "confidence", "novelty", "unknown"}
    # The blocks are 8 pixels wide and the patches 7, so only the filters can place the edges.
    assert (maps["labels"] == masks["n0"]).mean() > 0.98


def test_a_frozen_backbone_learns_from_thin_strokes_and_prints_no_score(tiny_dinov2, tmp_path, capsys):
    masks = write_pairs(tmp_path / "data")
    for name, mask in masks.items():
        strokes = np.where(np.arange(32)[:, None] % 8 == 4, mask, np.uint8(255))
        Image.fromarray(strokes).save(tmp_path / f"data/masks/{name}.png")
    config = init(tmp_path / "data", backbone=str(tiny_dinov2.folder)).config
    assert main(["fit", str(config), "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert "only strokes" in printed and "mIoU" not in printed
    maps = apis.Inferencer(tmp_path / "out/config.py", tmp_path / "out/model.pth")(tmp_path / "data/images/n0.png")
    assert (maps["labels"] == masks["n0"]).mean() > 0.7


def test_train_loads_the_frozen_weights_and_leaves_them(tiny_dinov2, tmp_path):
    write_pairs(tmp_path / "data")
    network = train(init(tmp_path / "data", backbone=str(tiny_dinov2.folder)).config).model.backbone.network
    assert torch.equal(network.norm.weight, tiny_dinov2.network.layernorm.weight)


def test_what_has_too_little_to_fit_is_refused(trained_stock, tiny_dinov2, tmp_path):
    with pytest.raises(ConfigError, match="needs a checkpoint"):
        apis.fit(trained_stock.config, None, tmp_path / "out")
    write_pairs(tmp_path / "data", count=2)
    config = init(tmp_path / "data", backbone=str(tiny_dinov2.folder)).config
    with pytest.raises(ConfigError, match="--variant is for a stock model"):
        apis.fit(config, None, tmp_path / "out", variant="vbll")
    with pytest.raises(DataError, match="at least two"):
        apis.fit(config, None, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.onnx_export
@pytest.mark.exhaustive
def test_its_graph_gives_the_same_maps(data_root, tiny_dinov2, tmp_path):
    import onnxruntime

    # A first network of one stage, since tracing takes long.
    backbone = dict(type="ResNet", depth=18, stem_channels=4, base_channels=4, num_stages=1, _delete_=True)
    backbone |= dict(out_indices=(0,), strides=(1,), dilations=(1,))
    head = dict(type="FCNHead", in_channels=4, in_index=0, channels=8, num_classes=11, _delete_=True)
    cfg = tiny_config(data_root, tmp_path, None, **{"model.backbone": backbone, "model.decode_head": head})
    cfg.dump(tmp_path / "stock.py")
    torch.save(build_model(cfg).state_dict(), tmp_path / "stock.pth")
    files = tmp_path / "stock.py", tmp_path / "stock.pth"
    pooled = apis.fit(
        *files, tmp_path / "out", second_opinion=tiny_dinov2.folder, variant="vbll", keep_labels=True
    )
    result = apis.export(pooled.config, pooled.checkpoint, tmp_path / "model.onnx")
    assert "unknown" in result.outputs and result.left_out == []
    images = random_images(2, 61, 83)
    found = onnxruntime.InferenceSession(result.path).run(None, dict(image=images.numpy()))
    model = load_model(pooled.config, pooled.checkpoint, "cpu")
    assert_same_as_torch(dict(zip(result.outputs, map(torch.from_numpy, found), strict=True)), model, images)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "nuclei").is_dir(), reason="needs the nuclei images")
def test_the_published_network_learns_nuclei_from_six_images(tmp_path):
    source = SHARED / "nuclei/fluorescence"
    names = sorted(path.name for path in (source / "images").iterdir())
    for kind in ("images", "masks"):
        (tmp_path / "data" / kind).mkdir(parents=True)
        for name in names[:6]:
            shutil.copyfile(source / kind / name, tmp_path / "data" / kind / name)
    with short_fits(decoder_steps=200):
        result = apis.fit(init(tmp_path / "data", backbone="dinov2-small").config, None, tmp_path / "out")
    unseen = [source / "images" / name for name in names[-4:]]
    files = result.config, result.checkpoint
    assert apis.predict(*files, unseen, tmp_path / "run", labels=source / "masks", outputs=[]).metrics["mIoU"] > 80
