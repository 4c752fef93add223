"""A model of each kind from one pool of images. Each is made once, and found again on later runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from epistemic.data_sets import VOID, DataSet, Example, save, spread
from mmseg_vbll import apis
from quality.networks import Network, folder_config, train

TRAINED_IMAGES, _STEPS, _BAYESIAN_STEPS = 60, 300, 200
TRAINED_KINDS = ("`train`", "`fit`", "`fit --second-opinion`")


def frozen(classes: Sequence[str], root: Path) -> Network:
    """`init --backbone dinov2-small` and `fit`, on the images in `root/data`."""
    if not (root / "model/model.pth").exists():
        named = [f"{name}={value}" for value, name in enumerate(classes)]
        apis.init(
            root / "data", root / "config.py", backbone="dinov2-small", classes=named, void=[VOID], overwrite=True
        )
        apis.fit(root / "config.py", None, root / "model", overwrite=True)
    return Network(root / "model/config.py", root / "model/model.pth")


def halved(example: Example) -> Example:
    """Frames wider than 256 pixels are halved, to train in minutes on a CPU."""
    if example.picture.width <= 256:
        return example
    picture = example.picture.reduce(2)
    labels = Image.fromarray(example.labels.astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST)
    return Example(example.scene, example.name, picture, np.asarray(labels))


def trained(kind: str, data_set: DataSet, pool: list[Example], root: Path, seed: int) -> Network:
    """A ResNet-18 with SegFormer's head. The last fifth of each scene's images is for validation."""
    examples = [halved(example) for example in spread(pool, TRAINED_IMAGES)]
    scenes = {example.scene: [e for e in examples if e.scene == example.scene] for example in examples}
    save([e for scene in scenes.values() for e in scene[: len(scene) * 4 // 5]], root / "data/train")
    save([e for scene in scenes.values() for e in scene[len(scene) * 4 // 5 :]], root / "data/val")
    steps, head = (_BAYESIAN_STEPS, "-het-vbll") if kind == "`train`" else (_STEPS, "")
    cfg = folder_config(root / "data", data_set.classes, steps, head)
    cfg.test_dataloader = cfg.val_dataloader
    if kind != "`train`":
        fitted = train(cfg, root / "stock", seed).fitted()
        return fitted if kind == "`fit`" else fitted.fitted("second-opinion", second_opinion=True)
    network = Network(root / "bayesian.py", root / f"bayesian/iter_{steps}.pth")
    if not network.checkpoint.exists():
        cfg.randomness.seed, cfg.default_hooks.uncertainty.val_images = seed, 0
        cfg.dump(network.config)
        apis.train([str(network.config), "--work-dir", str(root / "bayesian"), "--resume"])
    return network
