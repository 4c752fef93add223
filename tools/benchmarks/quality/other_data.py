"""`fit` with the same defaults on nuclei, and on the demo's generated scenes."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from sklearn.metrics import roc_auc_score

from mmseg_vbll.apis.demonstration import demo_config
from mmseg_vbll.datasets.demo_scenes import write_scenes
from quality.networks import Network, base_config, load_image, train

_TRAIN, _VAL = 40, 8


def nuclei_table(data: Path, work: Path, steps: int) -> list[list[Any]]:
    """Train on fluorescence, and tell histology from the other fluorescence images by each map's mean."""
    cfg = base_config(steps)
    cfg.model.decode_head.num_classes, cfg.model.data_preprocessor.size = 2, (128, 128)
    load, masks, pack = (dict(type=name) for name in ("LoadImageFromFile", "LoadAnnotations", "PackSegInputs"))
    augment = [dict(type="RandomCrop", crop_size=(128, 128)), dict(type="RandomFlip", prob=0.5)]
    fluorescence = sorted((data / "fluorescence/images").glob("*.png"))
    parts = dict(
        train=range(_TRAIN), val=range(_TRAIN, _TRAIN + _VAL), test=range(_TRAIN + _VAL, len(fluorescence))
    )
    for split, indices in parts.items():
        cfg[f"{split}_dataloader"].dataset = dict(
            type="BaseSegDataset",
            data_root=str((data / "fluorescence").resolve()),
            data_prefix=dict(img_path="images", seg_map_path="masks"),
            img_suffix=".png",
            indices=list(indices),
            metainfo=dict(classes=["background", "nucleus"]),
            pipeline=[load, masks, *(augment if split == "train" else ()), pack],
        )
    model = train(cfg, work).fitted().load()
    histology = sorted((data / "histology/images").glob("*.png"))
    images = [*fluorescence[_TRAIN + _VAL :], *histology]
    samples = [model.predict(**load_image(model, cfg, image))[0] for image in images]
    fields = {"Total entropy": "total_entropy", "Epistemic entropy": "epistemic_entropy", "`novelty`": "novelty"}
    shifted = [image in histology for image in images]
    means = ([float(sample.get(field).data.mean()) for sample in samples] for field in fields.values())
    return [["Mean of", *fields], ["AUROC", *(f"{roc_auc_score(shifted, values):.3f}" for values in means)]]


def demo_network(work: Path, steps: int) -> tuple[Network, Path]:
    """The demo's network with a stock head, and a scene that holds the unseen animal."""
    rng = np.random.default_rng(0)
    for split, count in dict(train=200, test=12).items():
        write_scenes(work / "data", split, rng, count)
    cfg: Config = demo_config(work / "data", steps)
    cfg.model.type = "EncoderDecoder"
    cfg.model.decode_head.update(type="SegformerHead", loss_decode=dict(type="CrossEntropyLoss"))
    del cfg.model["config_version"], cfg.default_hooks["uncertainty"]
    return train(cfg, work), work / "data/images/test/scene_000.png"
