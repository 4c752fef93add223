import json
import sys

import numpy as np
import pytest
import torch
import transformers
from helpers import camvid_config, load_model, run, tiny_config
from mmengine import Config
from mmengine.dataset import Compose
from mmseg.registry import MODELS
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import interpolate

from mmseg_vbll import apis
from mmseg_vbll.apis.conversion import hub_segformer
from mmseg_vbll.cli import main
from mmseg_vbll.datasets import CamVidDataset
from mmseg_vbll.errors import CheckpointError, ConfigError, DataError, InstallError
from mmseg_vbll.inference.loading import build_model, read_checkpoint

TINY = dict(hidden_sizes=[8, 16, 40, 64], depths=[1, 1, 1, 1], decoder_hidden_size=16)
B0 = {}
B2 = dict(hidden_sizes=[64, 128, 320, 512], depths=[3, 4, 6, 3], decoder_hidden_size=768)
CAMVID = list(CamVidDataset.METAINFO["classes"])
# Pillow's, as in transformers 4. The one on torchvision rounds a fifth of the values the other way.
PROCESSOR = getattr(transformers, "SegformerImageProcessorPil", transformers.SegformerImageProcessor)


def save_segformer(folder, names=CAMVID, size=TINY, kind="SegformerForSemanticSegmentation", **processor):
    """Every bias, norm and BatchNorm statistic is random, so that none can be left out unnoticed."""
    network = getattr(transformers, kind)(transformers.SegformerConfig(id2label=dict(enumerate(names)), **size))
    for name, values in network.state_dict().items():
        if values.ndim > 1:
            values.normal_(0, values[0].numel() ** -0.5)
        elif values.ndim == 1:
            values.uniform_(*((0.5, 1.5) if name.endswith(("weight", "running_var")) else (-0.3, 0.3)))
    network.save_pretrained(folder)
    PROCESSOR(**dict(size=dict(height=48, width=64)) | processor).save_pretrained(folder)
    return network.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def converted(result):
    model = build_model(Config.fromfile(result.config))
    model.load_state_dict(read_checkpoint(result.checkpoint)["state_dict"])
    return model


@pytest.fixture
def source(tmp_path):
    save_segformer(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def data(data_root, tmp_path):
    """A Bayesian model's config, which has settings that a plain model cannot use."""
    tiny_config(data_root, tmp_path / "work").dump(tmp_path / "data.py")
    return tmp_path / "data.py"


@pytest.mark.parametrize("size", [B0, pytest.param(B2, marks=pytest.mark.slow)], ids=["B0", "B2"])
@torch.no_grad()
def test_logits_equal_those_of_transformers(tmp_path, size):
    network, images = save_segformer(tmp_path / "source", size=size), torch.randn(2, 3, 67, 90)
    expected = network(images).logits
    assert expected.std((2, 3)).min() > 0.05
    logits = converted(apis.convert(tmp_path / "source", tmp_path / "out"))(images)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "processor",
    [
        {},
        dict(image_mean=[0.1, 0.5, 0.7], image_std=[0.5, 0.3, 0.2], resample=3),
        dict(do_resize=False, do_rescale=False),
        dict(do_normalize=False),
    ],
)
def test_images_are_prepared_as_the_processor_does(tmp_path, processor):
    save_segformer(tmp_path / "source", **processor)
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (150, 110, 3), dtype=np.uint8))
    image.save(tmp_path / "image.png")
    expected = PROCESSOR.from_pretrained(tmp_path / "source")(image, return_tensors="pt")["pixel_values"]

    result = apis.convert(tmp_path / "source", tmp_path / "out")
    packed = Compose(Config.fromfile(result.config).test_pipeline)(dict(img_path=str(tmp_path / "image.png")))
    preprocessor = converted(result).data_preprocessor
    inputs = preprocessor({key: [value] for key, value in packed.items()})["inputs"]
    torch.testing.assert_close(inputs, expected, atol=1e-4, rtol=1e-5)


@torch.no_grad()
def test_a_folder_as_transformers_4_left_it(tmp_path):
    folder, images = tmp_path / "source", torch.randn(1, 3, 64, 64)
    network = save_segformer(folder)
    state = load_file(folder / "model.safetensors")
    assert "segformer.encoder.block.0.0.attention.self.query.weight" in state
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", transformers_version="4.12.0.dev0", downsampling_rates=[1, 4, 8, 16])
    old = dict(feature_extractor_type="SegformerFeatureExtractor", size=128, resample=2, reduce_labels=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(old))

    result = apis.convert(folder, tmp_path / "out")
    torch.testing.assert_close(converted(result)(images), network(images).logits, atol=1e-4, rtol=0)
    assert Config.fromfile(result.config).test_pipeline[1].scale == (128, 128)

    torch.save(state | dict(code=Image.new), folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="more than tensors"):
        apis.convert(folder, tmp_path / "other")


@torch.no_grad()
def test_one_logit_becomes_two_classes_with_the_same_probability(tmp_path):
    network, images = save_segformer(tmp_path / "source", ["crack"]), torch.randn(1, 3, 64, 64)
    result = apis.convert(tmp_path / "source", tmp_path / "out")
    torch.testing.assert_close(converted(result)(images).softmax(1)[:, 1:], network(images).logits.sigmoid())
    assert read_checkpoint(result.checkpoint)["meta"]["dataset_meta"]["classes"] == ["background", "crack"]


def test_names_and_paths_stay_text(tmp_path):
    names = ["it's", '"); raise SystemExit #', "{{ fileDirname }}", "forêt\n"]
    save_segformer(tmp_path / "source", names)
    result = apis.convert(tmp_path / "source", tmp_path / "{{fileDirname}} it's")
    assert Config.fromfile(result.config).load_from == str(result.checkpoint)
    meta = read_checkpoint(result.checkpoint)["meta"]["dataset_meta"]
    assert meta["classes"] == names
    assert len(set(map(tuple, meta["palette"]))) == 4


@pytest.mark.parametrize("kind", ["SegformerModel", "SegformerForImageClassification"])
@torch.no_grad()
def test_an_encoder_becomes_a_backbone(tmp_path, kind):
    network, images = save_segformer(tmp_path / "source", kind=kind), torch.randn(1, 3, 64, 64)
    result = apis.convert(tmp_path / "source", tmp_path / "out")
    model = Config.fromfile(result.config).model
    assert not result.has_decoder
    assert "decode_head" not in model
    assert model.data_preprocessor.mean == pytest.approx([123.675, 116.28, 103.53])
    holder = torch.nn.ModuleDict(dict(backbone=MODELS.build(model.backbone))).eval()
    holder.load_state_dict(read_checkpoint(result.checkpoint)["state_dict"])
    expected = network(images, output_hidden_states=True).hidden_states
    torch.testing.assert_close(holder.backbone(images), list(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kind", ["SegformerForSemanticSegmentation", pytest.param("SegformerModel", marks=pytest.mark.slow)]
)
def test_train_starts_from_the_converted_weights(tmp_path, data, kind):
    save_segformer(tmp_path / "source", kind=kind)
    out, work = tmp_path / "out", tmp_path / "trained"
    assert main(["convert", str(tmp_path / "source"), "--out", str(out), "--data", str(data)]) == 0
    assert main(["train", str(out / "config.py"), "--work-dir", str(work)]) == 0
    before, after = (read_checkpoint(path)["state_dict"] for path in (out / "model.pth", work / "iter_4.pth"))
    name = "backbone.layers.0.0.projection.weight"
    assert 0 < (after[name] - before[name]).abs().max() < 0.01


@pytest.mark.slow
def test_fit_keeps_the_labels_and_the_fast_path(tmp_path, data):
    network, out, fitted = save_segformer(tmp_path / "source"), tmp_path / "out", tmp_path / "fitted"
    # In a new process, where the command itself must register everything.
    run("-m", "mmseg_vbll", "convert", tmp_path / "source", "--out", out, "--data", data)
    flags = ["--keep-labels", "--variant", "vbll"]
    assert main(["fit", f"{out}/config.py", f"{out}/model.pth", "--out", str(fitted), *flags]) == 0
    model, images = load_model(fitted / "config.py", fitted / "model.pth", "cpu"), torch.randn(1, 3, 64, 96)
    assert type(model.decode_head).__name__ == "VBLLSegformerHead"
    expected = interpolate(network(images).logits, (64, 96), mode="bilinear").argmax(1)
    assert len(expected.unique()) > 2
    assert (model.predict(images)[0].pred_sem_seg.data == expected).float().mean() > 0.999


@torch.no_grad()
def test_predict_gives_the_labels_of_transformers(tmp_path, data_root):
    network, image, out = save_segformer(tmp_path / "source"), data_root / "test/0.png", tmp_path / "out"
    edit_json(tmp_path / "source/preprocessor_config.json", size=dict(height=96, width=72))
    inputs = PROCESSOR.from_pretrained(tmp_path / "source")(Image.open(image), return_tensors="pt")
    logits = interpolate(network(**inputs).logits, (96, 72), mode="bilinear")
    expected = interpolate(logits, (48, 64), mode="bilinear").argmax(1)[0].numpy()
    assert len(np.unique(expected)) > 2
    assert main(["convert", str(tmp_path / "source"), "--out", str(out)]) == 0
    assert main(["predict", f"{out}/config.py", f"{out}/model.pth", str(image), "--out", f"{tmp_path}/maps"]) == 0
    assert (np.array(Image.open(tmp_path / "maps/labels/0.png")) == expected).mean() > 0.999


def test_pipelines_resize_as_the_source_does_unless_kept(tmp_path, source):
    cfg, nested = camvid_config(), dict(type="RandomChoice", transforms=[[dict(type="Resize", scale_factor=2.0)]])
    cfg.train_dataloader.dataset.pipeline[2] = nested
    cfg.dump(tmp_path / "data.py")

    def steps(**options):
        cfg = Config.fromfile(apis.convert(source, tmp_path / "out", data=tmp_path / "data.py", **options).config)
        pipelines = (cfg[f"{split}_dataloader"].dataset.pipeline for split in ("train", "val"))
        return cfg.model.data_preprocessor.size, *([step.get("scale", step.type) for step in p] for p in pipelines)

    size, train, val = steps()
    assert size == (48, 64)
    assert train[:4] == ["LoadImageFromFile", "LoadAnnotations", (64, 48), "RandomFlip"]
    assert val == ["LoadImageFromFile", (64, 48), "LoadAnnotations", "PackSegInputs"]
    size, train, val = steps(keep_pipelines=True, overwrite=True)
    assert (size, train[3], val[1]) == ((180, 240), "RandomCrop", (240, 180))


def test_the_classes_must_be_those_of_the_data(tmp_path, source, data):
    def convert(names):
        edit_json(source / "config.json", id2label=dict(enumerate(names)))
        result = apis.convert(source, tmp_path / "out", data=data, overwrite=True)
        return read_checkpoint(result.checkpoint)["meta"]["dataset_meta"]["classes"]

    assert convert([f"{name.upper()} " for name in CAMVID]) == CAMVID
    assert convert([f"LABEL_{index}" for index in range(11)]) == CAMVID
    with pytest.raises(ConfigError, match=f"Class 0 is '{CAMVID[-1]}'"):
        convert(CAMVID[::-1])
    save_segformer(source, "abc")
    with pytest.raises(ConfigError, match=r"has 3 classes.* has 11"):
        convert("abc")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", dict(model_type="vit"), "model_type='vit'"),
        ("config.json", dict(hidden_act="silu"), "hidden_act=silu"),
        ("config.json", dict(num_attention_heads=[1, 1, 1, 1]), "hidden_sizes="),
        ("config.json", dict(decoder_hidden_size=32), "do not fit its config.json"),
        ("config.json", dict(depths=[1, 2, 1, 1]), "entries are missing or extra"),
        ("config.json", dict(id2label=dict(enumerate(CAMVID, 1))), "does not count from 0"),
        ("preprocessor_config.json", dict(size=dict(shortest_edge=64)), "a height and a width"),
    ],
)
def test_a_source_that_cannot_be_converted_is_refused(tmp_path, source, file, changes, message):
    edit_json(source / file, **changes)
    with pytest.raises(CheckpointError, match=message):
        apis.convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_incomplete_weights_are_refused(tmp_path, source):
    weights = source / "model.safetensors"
    state = {name: values.clone() for name, values in load_file(weights).items() if "linear_fuse" not in name}
    save_file(state, weights, dict(format="pt"))
    with pytest.raises(CheckpointError, match="linear_fuse"):
        apis.convert(source, tmp_path / "out")
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match="missing or damaged"):
        apis.convert(source, tmp_path / "out")


def test_a_wrong_translation_is_caught(tmp_path, source, monkeypatch):
    swap = [(r"norm1", "first"), (r"norm2", "norm1"), (r"first", "norm2")]
    monkeypatch.setattr(hub_segformer, "_RENAMES", [*hub_segformer._RENAMES, *swap])
    with pytest.raises(CheckpointError, match="differs from the original"):
        apis.convert(source, tmp_path / "out")


def test_a_hub_name_is_looked_up_in_the_hub_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "cache/models--someone--segformer", "0" * 40
    save_segformer(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert apis.convert("someone/segformer", tmp_path / "out").has_processor
    with pytest.raises(CheckpointError, match="not a folder, and could not be downloaded"):
        apis.convert("someone/else", tmp_path / "other")


def test_a_missing_processor_is_asked_for(tmp_path, source, capsys):
    (tmp_path / "base").mkdir()
    moved = (source / "preprocessor_config.json").rename(tmp_path / "base/preprocessor_config.json")
    command = ["convert", str(source), "--out", str(tmp_path / "out"), "--overwrite"]
    assert main(command) == main([*command, "--preprocessor", str(source / "config.json")]) == 2
    assert capsys.readouterr().err.count("--preprocessor") == 2 and not (tmp_path / "out").exists()
    for answer, size in [("default", (512, 512)), (moved, (64, 48)), (moved.parent, (64, 48))]:
        assert main([*command, "--preprocessor", str(answer)]) == 0
        assert Config.fromfile(tmp_path / "out/config.py").test_pipeline[1].scale == size


def test_only_an_earlier_conversion_is_replaced(tmp_path, source):
    result = apis.convert(source, tmp_path / "out")
    with pytest.raises(DataError, match="--overwrite"):
        apis.convert(source, tmp_path / "out")
    result.config.write_text("mine = 1")
    with pytest.raises(DataError, match="is not from `mmseg-vbll convert`"):
        apis.convert(source, tmp_path / "out", overwrite=True)


def test_without_transformers_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InstallError, match="pip install transformers"):
        apis.convert(tmp_path, tmp_path / "out")
