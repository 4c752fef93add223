"""Small models and generated data that the tests share."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from PIL import Image

from mmseg_vbll.inference.model import LoadedModel

REPO = Path(__file__).parents[1]
SHARED = REPO.parent / "shared/data"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
VARIANTS = ("vbll", "t-vbll", "het-vbll")
MAPS = ("total_entropy", "aleatoric_entropy", "epistemic_entropy", "confidence")
SPLITS = dict(train=6, val=3, test=3)
NO_VAL = dict(val_cfg=None, val_dataloader=None, val_evaluator=None)
NARROW = {
    "model.backbone.embed_dims": 8,
    "model.backbone.num_layers": [1, 1, 1, 1],
    "model.decode_head.in_channels": [8, 16, 40, 64],
    "model.decode_head.channels": 16,
}
_HEAD = dict(channels=8, num_classes=11, norm_cfg=dict(type="BN"))
STOCK_HEADS = {
    "FCNHead": dict(_HEAD, in_channels=8, in_index=0),
    "UPerHead": dict(_HEAD, in_channels=[8, 16, 40, 64], in_index=[0, 1, 2, 3]),
    "DepthwiseSeparableASPPHead": dict(_HEAD, in_channels=64, in_index=3, c1_in_channels=8, c1_channels=4),
}


def unformatted_config(path):
    """A config whose text skips yapf, which is slow."""
    return Config(Config.fromfile(path).to_dict(), filename=str(path), format_python_code=False)


def camvid_config(variant=None, steps="3k"):
    name = f"segformer_mit-b0{f'-{variant}' if variant else ''}_1xb4-{steps}_camvid-180x240.py"
    return unformatted_config(REPO / "configs/segformer" / name)


def tiny_config(data_root, work_dir, variant="het-vbll", steps="3k", **options):
    """A shipped CamVid config, with a narrow network, small crops and four steps."""
    cfg = camvid_config(variant, steps)
    cfg.merge_from_dict(NARROW)
    cfg.model.data_preprocessor.size = (48, 64)
    for split in SPLITS:
        cfg[f"{split}_dataloader"].dataset.data_root = str(data_root)
        cfg[f"{split}_dataloader"].dataset.pipeline[1:-1] = [dict(type="LoadAnnotations")]
    cfg.test_pipeline = cfg.test_dataloader.dataset.pipeline
    cfg.tta_pipeline[1].transforms[0] = [dict(type="Resize", scale_factor=f, keep_ratio=True) for f in (1.0, 1.5)]
    cfg.merge_from_dict(
        {
            "work_dir": str(work_dir),
            # mmengine keeps one visualiser for each name, and it would write to the first run's folder.
            "visualizer.name": str(work_dir),
            "train_dataloader.batch_size": 2,
            "train_cfg.max_iters": 4,
            "default_hooks.checkpoint.interval": 2,
            "default_hooks.logger.interval": 1,
            "param_scheduler": None,
        }
    )
    if variant:
        cfg.default_hooks.uncertainty.val_images = 0
        del cfg.model.decode_head["effective_pixels"]
    cfg.merge_from_dict(options)
    return cfg


def as_first_release(cfg):
    """Take our hooks and loop out of a config, as they were absent from those of the first release."""
    del cfg.default_hooks["vbll"]
    cfg.default_hooks.checkpoint.type, cfg.train_cfg.type = "CheckpointHook", "IterBasedTrainLoop"
    return cfg


def with_stock_datasets(cfg):
    """Read a `tiny_config`'s files with mmseg's own dataset class. Their void, 11, stays 11."""
    classes = [str(label) for label in range(11)]
    for split in SPLITS:
        if loader := cfg[f"{split}_dataloader"]:
            loader.dataset.update(type="BaseSegDataset", img_suffix=".png", metainfo=dict(classes=classes))
        if split != "train" and cfg[f"{split}_evaluator"]:
            cfg[f"{split}_evaluator"].ignore_index = 11
    cfg.model.decode_head.ignore_index = 11
    return cfg


def tiny_model(variant="het-vbll", head=None, **settings):
    """A narrow segmentor with random weights, whose outputs vary from pixel to pixel."""
    cfg = camvid_config(variant)
    cfg.merge_from_dict(NARROW)
    cfg.model.update(settings)
    cfg.model.decode_head.update(head or {})
    if variant:
        cfg.model.decode_head.setdefault("dataset_size", 1000)
    model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
    with torch.no_grad():
        model.decode_head.fusion_conv.conv.weight *= 0.3
        model.decode_head.conv_seg.weight.normal_(0, 1)
        if variant == "het-vbll":
            model.decode_head.posterior.noise.mean.normal_(-0.2, 0.15)
    return model


def labelled_samples(labels):
    return [SegDataSample(gt_sem_seg=PixelData(data=image_labels[None])) for image_labels in labels]


def perturb(module, scale=0.3):
    """Move a layer away from its start, where many wrong formulas agree with the right one."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += scale * torch.randn_like(parameter)
    return module


def blocky_pair(rng, ids, size=(48, 64)):
    """A mask of 8×8 blocks with the given ids, and an image whose colours give them away."""
    mask = rng.choice(ids, (size[0] // 8, size[1] // 8)).repeat(8, 0).repeat(8, 1).astype(np.uint8)
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), dtype=np.uint8)
    return colours[mask], mask


def save_image(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)


def table_of(folder):
    """The rows of an output folder's scores.csv, by name."""
    with (folder / "scores.csv").open(encoding="utf-8-sig", newline="") as table:
        return {row["name"]: row for row in csv.DictReader(table)}


def run(*command, **options):
    """Run a Python script, or a shell script with this Python first on the path. Returns what it printed."""
    program = "bash" if str(command[0]).endswith(".sh") else sys.executable
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": "", **options.pop("env", {})}
    result = subprocess.run(
        [program, *map(str, command)], env=env, text=True, capture_output=True, timeout=280, **options
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def predicted(loaded, image):
    """A LoadedModel's one block, with its logits, for a path or for decoded values."""
    source = loaded.open_image(image)
    (block,) = loaded.predict_blocks(source, *loaded.prepare(source), keep_logits=True)
    return block


def load_model(config, checkpoint, device):
    return LoadedModel.load(config, checkpoint, device).model
