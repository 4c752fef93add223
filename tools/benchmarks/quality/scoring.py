"""Score methods with UncertaintyMetric, and time them."""

import copy
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from mmseg_vbll.evaluation import UncertaintyMetric
from quality.baselines import Frame, Method
from quality.networks import load_image, thinned

#: A header, and then the rows.
Table = list[list[str]]
#: Each image, and its mask.
Files = Sequence[tuple[Path, Path]]


def folder_files(folder: Path) -> Files:
    return list(zip(*(sorted((folder / kind).iterdir()) for kind in ("images", "masks")), strict=True))


def load_frames(model: Any, cfg: Config, files: Files, thin: bool = False) -> list[Frame]:
    """With `thin`, only the middle pixel of each 3×3 block is predicted and scored."""
    frames = []
    for image, mask in files:
        batch, labels = load_image(model, cfg, image), torch.tensor(np.array(Image.open(mask)))
        if thin:
            size = thinned(batch)["data_samples"][0].ori_shape
            labels = interpolate(labels[None, None], size, mode="nearest-exact")[0, 0]
        frames.append((batch, labels))
    return frames


def predicted_by(model: Any) -> Method:
    def method(batch: dict[str, Any]) -> dict[str, Tensor]:
        return {name: field.data for name, field in model.predict(**copy.deepcopy(batch))[0].items()}

    return method


@torch.no_grad()
def score(method: Method, frames: Sequence[Frame], classes: Sequence[str], **settings: Any) -> dict[str, float]:
    """The metric's scores, the images' mean Dice of class 1, and the mean epistemic entropy."""
    metric, dice, epistemic = UncertaintyMetric(**settings), [], []
    metric.dataset_meta = dict(classes=classes)
    for batch, mask in frames:
        fields = method(batch) | dict(gt_sem_seg=mask[None])
        metric.process({}, [{field: dict(data=values) for field, values in fields.items()}])
        found, true = fields["pred_sem_seg"][0] == 1, mask == 1
        dice.append(float(2 * (found & true).sum() / (found.sum() + true.sum())))
        epistemic.append(float(fields.get("epistemic_entropy", torch.zeros(1)).mean()))
    scores = {name: float(value) for name, value in metric.evaluate(len(frames)).items()}
    return scores | dict(Dice=float(np.nanmean(dice)), epistemic=float(np.mean(epistemic)))


@torch.no_grad()
def milliseconds(methods: Mapping[str, Method], batches: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Each method's median time for an image, with the methods taking turns."""
    times: dict[str, list[float]] = {name: [] for name in methods}
    for batch in batches:
        for name, method in methods.items():
            start = time.perf_counter()
            method(batch)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * float(np.median(values)) for name, values in times.items()}
