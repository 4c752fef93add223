"""Does Σ learn where labels are noisy? Of the darker half of the buildings, 40% of training labels are random."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch.nn.functional import interpolate

from quality.networks import (
    CLASSES,
    THIN,
    Network,
    cached,
    camvid_config,
    camvid_files,
    load_image,
    thinned,
    train,
)

_CLASS, _SHARE = CLASSES.index("building"), 0.4
# Brightness is a mean over this many pixels a side: the features cannot resolve single ones.
_BOX = 15


def _brightness(frame: Path) -> np.ndarray:
    return cv2.blur(np.asarray(Image.open(frame).convert("L"), np.float32), (_BOX, _BOX))


def _write_noisy_masks(data: Path, folder: Path) -> float:
    """Returns the brightness that parts the halves."""
    files, rng = camvid_files(data, "train"), np.random.default_rng(0)
    pairs = [(_brightness(frame), np.array(Image.open(mask))) for frame, mask in files]
    median = float(np.median(np.concatenate([light[labels == _CLASS] for light, labels in pairs])))
    folder.mkdir(parents=True, exist_ok=True)
    for (_, mask), (light, labels) in zip(files, pairs, strict=True):
        changed = (labels == _CLASS) & (light < median) & (rng.random(labels.shape) < _SHARE)
        labels[changed] = rng.integers(len(CLASSES), size=changed.sum())
        Image.fromarray(labels).save(folder / mask.name)
    return median


@torch.no_grad()
def separation(network: Network, data: Path, split: str, median: float) -> dict[str, float]:
    """The AUROC with which each map finds the darker half among that split's buildings."""
    model, cfg = network.load(), Config.fromfile(network.config)
    found: dict[str, list[np.ndarray]] = {}
    for frame, mask in camvid_files(data, split):
        batch, labels = thinned(load_image(model, cfg, frame)), np.asarray(Image.open(mask))[THIN]
        probs = model.predict(**batch)[0].seg_logits.data.softmax(0)
        maps = dict(darker=_brightness(frame)[THIN] < median, entropy=torch.special.entr(probs).sum(0).numpy())
        if hasattr(head := model.decode_head, "posterior"):
            noise = head.distribution(head.features(model.extract_feat(batch["inputs"]))).noise.mean()
            maps["Σ"] = interpolate(noise.log(), labels.shape, mode="bilinear")[0, _CLASS].numpy()
        for name, values in maps.items():
            found.setdefault(name, []).append(values[labels == _CLASS])
    darker = np.concatenate(found.pop("darker"))
    return {name: float(roc_auc_score(darker, np.concatenate(values))) for name, values in found.items()}


def noisy_network(data: Path, work: Path, steps: int, name: str) -> tuple[Network, float]:
    median = cached(work / "median.json", lambda: _write_noisy_masks(data, work / "masks"))
    cfg = camvid_config(data, (), steps, "" if name == "softmax" else "-het-vbll")
    dataset = cfg.train_dataloader.dataset
    dataset.data_prefix.seg_map_path = str((work / "masks").resolve())
    # It would scramble the one cue to the noise.
    dataset.pipeline = [step for step in dataset.pipeline if step["type"] != "PhotoMetricDistortion"]
    if name != "softmax":
        cfg.model.decode_head.noise_prior_scale = 10.0
    if name == "marginal":
        cfg.model.decode_head.loss_decode = dict(type="MarginalBoundLoss")
    return train(cfg, work / name), median


def label_noise_table(data: Path, work: Path, steps: int) -> list[list[Any]]:
    titles = dict(softmax="Softmax", paper="Het-VBLL, Knowles–Minka bound", marginal="Het-VBLL, marginal bound")
    table: list[list[Any]] = [["AUROC for the noisy half", "Σ of that class", "Total entropy"]]
    for name, title in titles.items():
        network, median = noisy_network(data, work, steps, name)
        scores = separation(network, data, "test", median)
        table.append([title, *(f"{scores[key]:.3f}" if key in scores else "–" for key in ("Σ", "entropy"))])
    return table
