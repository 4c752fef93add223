"""Folders of images and masks, and quick runs of the configs that `init` writes for them."""

import numpy as np
from helpers import NARROW, blocky_pair, save_image, unformatted_config
from mmengine.runner import Runner

from mmseg_vbll import apis


def write_pairs(root, images="images/{}.png", masks="masks/{}.png", values=(0, 1, 2), count=4, deep=False):
    """`values` has each label's number or colour in the masks. Returns the labels by name."""
    rng, values, written = np.random.default_rng(0), np.array(values), {}
    for name in (f"n{index}" for index in range(count)):
        image, written[name] = blocky_pair(rng, range(len(values)), (32, 48))
        save_image(image[..., 0] * np.uint16(16) if deep else image, root / images.format(name))
        save_image(
            values.astype(np.uint8 if values.max() < 256 else np.uint16)[written[name]], root / masks.format(name)
        )
    return written


def init(root, **options):
    return apis.init(root, root.parent / "mine.py", **dict(backbone="none", steps=2, overwrite=True) | options)


def quick_config(config, **options):
    cfg = unformatted_config(config)
    work_dir = str(config.parent / "work")
    narrow = NARROW if cfg.model.backbone.type == "MixVisionTransformer" else {}
    cfg.merge_from_dict(narrow | dict(work_dir=work_dir, visualizer=dict(type="Visualizer", name=work_dir)))
    cfg.default_hooks.uncertainty.update(val_images=0, test_images=0)
    cfg.train_cfg.val_interval = cfg.default_hooks.checkpoint.interval = 1000
    cfg.merge_from_dict(options)
    return cfg


def train(config, **options):
    runner = Runner.from_cfg(quick_config(config, **options))
    runner.train()
    return runner
